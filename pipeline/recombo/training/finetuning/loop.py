"""The fine-tuning loop. It has the interface of `Trainer`, and the same drivers."""

import hashlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from warnings import warn

import numpy as np
import torch
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.core.precision import wants_bf16, without_tf32
from recombo.core.serialization import Storable
from recombo.data.grid import count_combinations
from recombo.data.pretrained.weights import EncoderSpec
from recombo.training.architectures import Weights
from recombo.training.batches import BatchStream, Examples
from recombo.training.config import TrainConfig
from recombo.training.finetuning.backbones import load_backbone
from recombo.training.finetuning.features import (
    BackboneRunner,
    ReadRows,
    RowFile,
    explain_out_of_memory,
    split_among_workers,
)
from recombo.training.loop import Resumable, seeded_cpu
from recombo.training.losses import TrainingLoss
from recombo.training.networks import SlotNetwork
from recombo.training.optimizer import AdamW, one_cycle

_LOSS_CHECK_INTERVAL = 20
_SCORING_CHUNK_ROWS = 64
# The steps from which compiling repays its start-up. On a CPU, compiled steps are no faster.
COMPILE_STEPS = {"cpu": math.inf, "cuda": 2000}
_ENCODER_PREFIX = "encoder."
_HEAD_PREFIX = "head."


@dataclass(frozen=True)
class FinetuneConfig(Storable):
    """The hyperparameters of one fine-tuning run."""

    encoder: EncoderSpec
    # The number of top layers that are trained, and their peak learning rate.
    layers: int
    learning_rate: float
    # The slots, h and f on top of the encoder. It also has the seed, steps, batch and precision.
    head: TrainConfig

    @property
    def steps(self) -> int:
        return self.head.steps


@dataclass(frozen=True, repr=False)
class LabelledRows:
    """Some rows of a `RowFile`, with their labels. Its repr identifies its contents."""

    file: RowFile
    # Whether the file holds the frozen layers' output instead of the inputs.
    is_cached: bool
    indices: np.ndarray
    # (rows, factors)
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        digest = hashlib.sha256(self.indices.tobytes() + self.labels.tobytes()).hexdigest()
        return f"LabelledRows({self.file!r}, {self.is_cached}, {digest})"


class _Loss(nn.Module):
    """The encoder and the head's loss as one module, for DDP."""

    def __init__(self, runner: BackboneRunner, head_loss: TrainingLoss, augment: bool) -> None:
        super().__init__()
        self.backbone = runner.backbone
        self.head_loss = head_loss
        self._runner = runner
        self._augment = augment

    def forward(self, *batch: Tensor) -> dict[str, Tensor]:
        """Returns each term of the loss, for a micro-batch from `FinetuneTrainer._load`."""
        device = self._runner.device
        values, mask, labels, noise, uniform = (t.to(device, non_blocking=True) for t in batch)
        if self._augment:
            values = self.backbone.augment(values, mask, uniform)
        return self.head_loss(self._runner.forward(values, mask), labels, noise, None)


class FinetuneTrainer(Resumable):
    """Trains an encoder's top layers and a head.

    A step depends only on the seed and its number. A thread reads the next batch meanwhile.
    """

    def __init__(
        self,
        plan: FinetuneConfig,
        rows: LabelledRows,
        device: torch.device | str = "cpu",
        rank: int = 0,
        workers: int = 1,
        micro_batch_size: int | None = None,
    ) -> None:
        head, advice = plan.head, f"Lower finetune.learning_rate (now {plan.learning_rate:g})"
        super().__init__(head, device, workers, advice)
        self.plan = plan
        self._rows = rows
        self._rank = rank
        if head.batch_size < workers:
            raise RecomboError(
                f"finetune.batch_size is {head.batch_size}, which is too few rows for {workers} "
                "workers. Raise it."
            )
        examples = Examples(rows.indices, rows.labels)
        self._stream = BatchStream(examples, "labels", head.seed, head.batch_size)
        with seeded_cpu(head.seed), explain_out_of_memory(micro_batch_size or head.batch_size):
            backbone = load_backbone(plan.encoder, plan.layers, str(device))
            self.head = _build_head(plan).to(device)
            self._optimizers = [
                (AdamW([weight.requires_grad_() for weight in weights], head.weight_decay), rate)
                for weights, rate in (
                    (backbone.trainable.values(), plan.learning_rate),
                    (self.head.parameters(), head.learning_rate),
                )
            ]
        bf16 = wants_bf16(head.precision, self._device)
        self.runner = BackboneRunner(backbone, bf16, rows.is_cached, micro_batch_size)
        head_loss = TrainingLoss(self.head, head.loss, count_combinations([rows.labels]))
        self._loss = _Loss(self.runner, head_loss.to(device), head.augment)
        self.is_compiled = plan.steps >= COMPILE_STEPS[self._device.type] and self._compile()
        if workers > 1:
            # A pretrained network may have parts that its features do not use, such as a pooler.
            self._loss = nn.parallel.DistributedDataParallel(
                self._loss,
                broadcast_buffers=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )

    def _compile(self) -> bool:
        """Compiles layer by layer, so that identical layers share the work, and tries one pass."""
        layers = self.runner.backbone.layers
        for layer in layers:
            layer.forward = torch.compile(layer.forward)
        try:
            with self._rows.file.open() as read, without_tf32():
                terms = self._loss(*self._load(0, read)[0])
                torch.stack([*terms.values()]).sum().backward()
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            warn(f"Fine-tuning runs eagerly, since torch.compile failed. {reason}", stacklevel=2)
            for layer in layers:
                del layer.forward
            return False
        return True

    def steps_until(self, step: int) -> Iterator[None]:
        if self.step >= step:
            return
        with self._rows.file.open() as read, ThreadPoolExecutor(1) as loader:
            upcoming = loader.submit(self._load, self.step, read)
            while self.step < step:
                batches = upcoming.result()
                if self.step + 1 < step:
                    upcoming = loader.submit(self._load, self.step + 1, read)
                with explain_out_of_memory(max(len(batch[0]) for batch in batches)), without_tf32():
                    terms = self._update(batches, one_cycle(self.step, self.plan.steps))
                self._end_step(terms, _LOSS_CHECK_INTERVAL)
                yield

    def _load(self, step: int, read: ReadRows) -> list[tuple[Tensor, ...]]:
        """This worker's share of the global batch of `step`, as micro-batches.

        Each has the padded rows, their mask, labels and noise, and two random numbers for each row,
        which decide its augmentation.
        """
        head = self.plan.head
        examples = self._stream.batch(step, slice(None))
        rng = np.random.default_rng([head.seed, 0, step])
        noise = rng.standard_normal((len(examples), *head.model.noise_shape), np.float32)
        uniform = rng.random((len(examples), 2), np.float32)
        lengths = self._rows.file.lengths[examples.inputs]
        share = split_among_workers(lengths, self._workers)[self._rank]
        batches = []
        for group in self.runner.micro_batches(lengths[share]):
            rows = share[group]
            values, mask = self.runner.pad(read(examples.inputs[rows]))
            others = (torch.from_numpy(array[rows]) for array in (examples.targets, noise, uniform))
            batches.append((values, mask, *others))
        return batches

    def level_logits(self, rows: LabelledRows) -> np.ndarray:
        """The logits of all factors, concatenated. The shape is (rows, total levels)."""
        chunks = np.array_split(rows.indices, math.ceil(len(rows) / _SCORING_CHUNK_ROWS))
        with rows.file.open() as read, torch.no_grad():
            features = np.concatenate([self.runner.features(read(chunk)) for chunk in chunks])
            logits = self.head.f(self.head.g(self.head.preprocess(features)))
        return torch.cat(logits, 1).cpu().numpy()

    def _weight_tensors(self) -> dict[str, Tensor]:
        encoder = self.runner.backbone.trainable
        return {
            **{_ENCODER_PREFIX + name: weight.detach() for name, weight in encoder.items()},
            **{_HEAD_PREFIX + name: value for name, value in self.head.state_dict().items()},
        }

    def weights(self) -> Weights:
        """The trained weights of the encoder and the head. `split_weights` separates them."""
        return {name: value.cpu().numpy().copy() for name, value in self._weight_tensors().items()}


def _build_head(plan: FinetuneConfig) -> SlotNetwork:
    """f starts at zero, so that no gradient of a random classifier disturbs the encoder."""
    head = SlotNetwork(plan.head.model)
    for weight in head.f.parameters():
        nn.init.zeros_(weight)
    return head


def split_weights(weights: Weights) -> tuple[Weights, Weights]:
    """The encoder's weights and the head's, from the result of `FinetuneTrainer.weights`."""
    encoder, head = (
        {name.removeprefix(prefix): a for name, a in weights.items() if name.startswith(prefix)}
        for prefix in (_ENCODER_PREFIX, _HEAD_PREFIX)
    )
    return encoder, head
