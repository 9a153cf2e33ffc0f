"""The training loop. Tune, Ray Train and the baselines all drive this one class."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.core.precision import wants_bf16, without_tf32
from recombo.data.splitting.folds import Rows
from recombo.training.architectures import Weights
from recombo.training.batches import BatchStream, DeviceFeed, Examples, Feed, augment_frames
from recombo.training.config import TrainConfig
from recombo.training.cuda_graphs import GraphedStep, graphs_for
from recombo.training.losses import SequenceLoss, TrainingLoss
from recombo.training.networks import AnyNetwork, SlotNetwork, build_from_spec, frozen
from recombo.training.optimizer import AdamW
from recombo.training.warm_start import warm_start

# A loss can blow up for good and still stay finite, so it is compared with the first loss.
_MAX_LOSS_GROWTH = 1e6
# The fraction of training after which the replay loss is added.
REPLAY_START = 0.3
# A warm start is close to its optimum, and at the full learning rate it would only overfit.
_WARM_RATE = 0.0125
# Losses are read from the device at least this often, so that a diverged fit soon ends.
_LOSS_CHECK_INTERVAL = 200
# How many fits may share a GPU. PyTorch has only 32 streams per device, and reuses them in turn.
MAX_FITS_PER_GPU = 16
# The names of one step's loss terms, and their sums over the rows.
Terms = tuple[tuple[str, ...], Tensor]


class DivergedError(RecomboError):
    """The training loss became NaN or grew without bound."""


@contextmanager
def seeded_cpu(seed: int) -> Iterator[None]:
    """Seeds the CPU's default generator for the block, then restores the caller's state."""
    generator = torch.default_generator
    caller_state = generator.get_state()
    # Not `torch.manual_seed`, which also reseeds every GPU.
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(caller_state)


class StepRandomState:
    """Makes a step's random numbers depend only on the seed, the step and the worker's rank.

    Fits can then take turns, or resume from a checkpoint, and end as they would have alone.
    """

    def __init__(self, seed: int, rank: int, device: torch.device) -> None:
        self._first_seed = int(np.random.default_rng([seed, 8, rank]).integers(1 << 62))
        self._cuda_generator = None
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            self._cuda_generator = torch.Generator(torch.device("cuda", index))

    @contextmanager
    def at_step(self, step: int) -> Iterator[None]:
        """Within the block, PyTorch's default generators give this step's random numbers."""
        with seeded_cpu(self._first_seed + step), self._seeded_gpu(self._first_seed + step):
            yield

    @contextmanager
    def _seeded_gpu(self, seed: int) -> Iterator[None]:
        if self._cuda_generator is None:
            yield
            return
        default = torch.cuda.default_generators[self._cuda_generator.device.index]
        caller_state = default.graphsafe_get_state()
        # A CUDA graph keeps the generator state that it was captured with, so each fit swaps in
        # its own. Graphs on different streams would race for a shared one.
        default.graphsafe_set_state(self._cuda_generator.manual_seed(seed))
        try:
            yield
        finally:
            default.graphsafe_set_state(caller_state)


class Resumable:
    """The base of the training loops: the optimizer step, the losses and the checkpoints.

    A subclass sets `_loss`, a module that returns each term's sum over a batch, and `_optimizers`,
    each with its peak learning rate. With several workers, the caller sets up the process group.
    """

    _loss: nn.Module
    _optimizers: list[tuple[AdamW, float]]

    def __init__(
        self, config: TrainConfig, device: torch.device | str, workers: int, advice: str
    ) -> None:
        """`advice` says which setting to change if the loss diverges."""
        self.step = 0
        self._config = config
        self._device = torch.device(device)
        self._workers = workers
        self._advice = advice
        self._first_loss = 0.0
        # The losses that are still on the device, and the totals of those that have been read.
        self._unread: list[Terms] = []
        self._totals: dict[str, float] = defaultdict(float)
        self._rows_in_totals = 0

    def steps_until(self, step: int) -> Iterator[None]:
        """Trains up to `step`, yielding after each one. Call `losses` before using the model."""
        raise NotImplementedError

    def weights(self) -> Weights:
        """What a finished fit keeps."""
        raise NotImplementedError

    def _weight_tensors(self) -> dict[str, Tensor]:
        """The tensors that training changes. They are not copies."""
        raise NotImplementedError

    def run_until(self, step: int) -> dict[str, float]:
        """Trains up to `step`, and returns `losses()`."""
        run_interleaved([self.steps_until(step)])
        return self.losses()

    def _update(self, batches: Sequence[Sequence[Any]], rate_factor: float | Tensor) -> Terms:
        """Takes one optimizer step. Each micro-batch in `batches` is the arguments of `_loss`."""
        trainable = [weight for optimizer, _ in self._optimizers for weight in optimizer.parameters]
        for weight in trainable:
            weight.grad = None
        totals = []
        for batch in batches:
            # DDP averages the accumulated gradients once, in the last backward pass.
            defers = self._workers > 1 and batch is not batches[-1]
            with self._loss.no_sync() if defers else nullcontext():  # type: ignore[operator]
                terms = self._loss(*batch)
                stacked = torch.stack([*terms.values()])
                # DDP averages gradients over workers, so this scaling gives the global batch mean.
                (stacked.sum() * self._workers / self._config.batch_size).backward()
            totals.append(stacked.detach())
        if self._config.clip:
            nn.utils.clip_grad_norm_(trainable, self._config.clip, foreach=True)
        for optimizer, rate in self._optimizers:
            optimizer.step(rate * rate_factor)
        return tuple(terms), torch.stack(totals).sum(0)

    def _end_step(self, terms: Terms, check_interval: int) -> None:
        """Queues a copy of the step's losses, and reads the queue every `check_interval` steps."""
        self._unread.append((terms[0], terms[1].clone()))
        self.step += 1
        if self.step % check_interval == 0:
            self._read_losses()

    def _read_losses(self) -> None:
        """Adds all workers' losses to the totals, or raises if they diverged. Blocks the host."""
        if not self._unread:
            return
        unread, self._unread = self._unread, []
        all_terms = torch.cat([terms for _, terms in unread])
        if self._workers > 1:
            torch.distributed.all_reduce(all_terms)
        values = iter(all_terms.tolist())
        for step, (names, _) in enumerate(unread, self.step - len(unread)):
            terms = {name: next(values) for name in names}
            loss = sum(terms.values())
            if step == 0:
                self._first_loss = abs(loss)
            if not abs(loss) <= _MAX_LOSS_GROWTH * (self._first_loss + 1):  # Also true of NaN.
                raise DivergedError(
                    f"Training diverged at step {step + 1}: the loss is {loss:.3g}. {self._advice}."
                )
            for name, term in terms.items():
                self._totals[name] += term
        self._rows_in_totals += len(unread) * self._config.batch_size

    def losses(self) -> dict[str, float]:
        """Each term's mean per row since the last call, and their sum `loss`. Blocks the host."""
        self._read_losses()
        means = {name: total / self._rows_in_totals for name, total in self._totals.items()}
        self._totals.clear()
        self._rows_in_totals = 0
        return {"loss": sum(means.values()), **means}

    def _state_tensors(self) -> dict[str, Tensor]:
        tensors = self._weight_tensors()
        for number, (optimizer, _) in enumerate(self._optimizers):
            tensors |= {f"{number}.{name}": value for name, value in optimizer.state().items()}
        return tensors

    def state(self) -> Weights:
        """A checkpoint: all that a resumed fit needs, as a flat dict of arrays."""
        state = {name: value.cpu().numpy() for name, value in self._state_tensors().items()}
        return state | {"step": np.array(self.step), "first": np.array(self._first_loss)}

    def restore(self, state: Weights) -> None:
        """Loads a checkpoint made by `state`."""
        for name, value in self._state_tensors().items():
            value.copy_(torch.tensor(state[name]))
        self.step = int(state["step"])
        self._first_loss = float(state["first"])


class Trainer(Resumable):
    """Trains g, h and f, a plain network or a sequence model.

    No step waits for the device. On a GPU, a single-worker fit has its own CUDA stream, on which
    it replays the training step as a CUDA graph.
    """

    def __init__(
        self,
        plan: TrainConfig,
        rows: Examples | Rows,
        device: torch.device | str = "cpu",
        rank: int = 0,
        workers: int = 1,
    ) -> None:
        advice = (
            f"Lower train.learning_rate (now {plan.learning_rate:g}), or lower model.alpha, "
            "model.lambda or model.reconstruction_weight"
        )
        super().__init__(plan, device, workers, advice)
        self.plan = plan
        self._data = BatchStream(rows, plan.model.target, plan.seed, plan.batch_size)
        with seeded_cpu(plan.seed):
            self.model = build_from_spec(plan.model)
        self._loss = self._build_loss().to(device)
        if workers > 1:
            self._loss = nn.parallel.DistributedDataParallel(self._loss, broadcast_buffers=False)
        self._optimizers = self._build_optimizers()
        feed = Feed if self._device.type == "cpu" else DeviceFeed
        self._feed = feed(plan, self._data, rank, workers, self._device)
        self._random_state = StepRandomState(plan.seed, rank, self._device)
        needs_stream = self._device.type == "cuda" and workers == 1
        self._cuda_stream = torch.cuda.Stream(self._device) if needs_stream else None
        with self._use_cuda_stream():
            graphs = graphs_for(self.model) if workers == 1 else None
        # Two CUDA graphs: the step without the replay loss, and the step with it.
        self.graphed_steps = [GraphedStep[Terms](graphs) for _ in range(2)]

    def _build_loss(self) -> nn.Module:
        plan = self.plan
        if not isinstance(self.model, SlotNetwork):
            return SequenceLoss(self.model, plan.loss, self._data.sample)
        self.model.prepare(self._data.sample.inputs, self._data.sample.targets)
        if plan.warm_start:
            warm_start(self.model, self._data.sample)
        counts = self._data.label_counts() if plan.loss.seen_softmax else {}
        return TrainingLoss(self.model, plan.loss, counts, wants_bf16(plan.precision, self._device))

    def _build_optimizers(self) -> list[tuple[AdamW, float]]:
        """One AdamW per learning rate. Warm-started weights get a lower rate than the others."""
        plan, groups = self.plan, defaultdict(list)
        for name, weight in self.model.named_parameters():
            is_warm = plan.warm_start and not name.startswith("h.product.")
            if weight.requires_grad:
                groups[plan.learning_rate * (_WARM_RATE if is_warm else 1)].append(weight)
        return [(AdamW(weights, plan.weight_decay), rate) for rate, weights in groups.items()]

    def _use_cuda_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._cuda_stream is None else torch.cuda.stream(self._cuda_stream)

    def steps_until(self, step: int) -> Iterator[None]:
        self.model.train()
        if self._cuda_stream is not None:
            self._cuda_stream.wait_stream(torch.cuda.current_stream(self._device))
        while self.step < step:
            progress = (self.step + 0.5) / self.plan.steps
            use_replay_loss = self.plan.loss.replay and progress >= REPLAY_START
            with self._use_cuda_stream(), self._random_state.at_step(self.step):
                self._feed.prepare(self.step)
                graph = self.graphed_steps[1 if use_replay_loss else 0]
                terms = graph(partial(self._train_step, use_replay_loss))
                self._end_step(terms, _LOSS_CHECK_INTERVAL)
            yield

    def losses(self) -> dict[str, float]:
        with self._use_cuda_stream():
            return super().losses()

    @without_tf32()
    def _train_step(self, use_replay_loss: bool) -> Terms:
        batch = self._feed.batch()
        arguments: tuple[Any, ...]
        if isinstance(self.model, SlotNetwork):
            inputs = self.model.scaler(batch.inputs)
            if self.plan.augment:
                inputs = augment_frames(inputs, batch.jitter)
            arguments = (
                inputs,
                batch.targets,
                batch.noise,
                batch.donors if use_replay_loss else None,
            )
        else:
            arguments = batch.inputs.long(), batch.targets.long(), batch.noise, batch.spans
        return self._update([arguments], batch.rate_factor)

    @without_tf32()
    def snapshot(self) -> AnyNetwork:
        """A frozen copy of the model. Its memory holds the slots of `plan.memory` random rows."""
        model = frozen(self.plan.model, self.model.weights()).to(self._device)
        if isinstance(model, SlotNetwork):
            inputs = self._data.sample.inputs
            rng = np.random.default_rng([self.plan.seed, 2])
            order = rng.permutation(len(inputs))
            if model.target.uses_labels:
                order = _with_every_level(order, self._data.sample.targets)
            model.fill_memory(inputs[np.sort(order[: self.plan.memory])])
        return model

    def weights(self) -> Weights:
        """The weights of `snapshot()`."""
        return self.snapshot().weights()

    def _weight_tensors(self) -> dict[str, Tensor]:
        return self.model.state_dict()


def _with_every_level(order: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Moves each level's first row to the front, so that a short prefix lacks no rare level."""
    firsts = np.concatenate([np.unique(c, return_index=True)[1] for c in labels[order].T])
    is_first = np.isin(np.arange(len(order)), firsts)
    return order[np.argsort(~is_first, kind="stable")]


def run_interleaved(fits: Iterable[Iterator[None]]) -> None:
    """Runs `Trainer.steps_until` iterators in turns. On a GPU, their streams run concurrently."""
    for _ in zip_longest(*fits):
        pass


def train_network(plan: TrainConfig, rows: Examples | Rows, device: str = "cpu") -> AnyNetwork:
    """Trains a model from start to finish, and returns it frozen."""
    fit = Trainer(plan, rows, device)
    fit.run_until(plan.steps)
    return fit.snapshot()
