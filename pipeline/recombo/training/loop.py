"""The training loop. Tune, Ray Train and the baselines all drive this one class."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.core.precision import wants_bf16, without_tf32
from recombo.data.shards import Shards
from recombo.training.architectures import Weights
from recombo.training.batches import (
    BatchStream,
    Examples,
    TrainingBatch,
    augment_frames,
    build_feed,
)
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


class DivergedError(RecomboError):
    """The training loss became NaN or grew without bound."""


class LossHistory:
    """Running totals of each loss term, with a check for divergence."""

    def __init__(self, batch_size: int, workers: int, advice: str) -> None:
        """`advice` says which setting to change if the loss diverges."""
        self._batch_size = batch_size
        self._advice = advice
        self._workers = workers
        self.first_loss = 0.0
        self._pending: list[tuple[int, tuple[str, ...], Tensor]] = []
        self._totals: dict[str, float] = defaultdict(float)
        self._steps = 0

    def add(self, step: int, names: tuple[str, ...], terms: Tensor) -> None:
        """Queues one step's loss terms, a value for each name, without reading them."""
        self._pending.append((step, names, terms.clone()))

    def flush(self) -> None:
        """Adds the queued losses of all workers to the totals. This waits for the device."""
        if not self._pending:
            return
        pending, self._pending = self._pending, []
        all_terms = torch.cat([terms for _, _, terms in pending])
        if self._workers > 1:
            torch.distributed.all_reduce(all_terms)
        values = iter(all_terms.tolist())
        for step, names, _ in pending:
            terms = {name: next(values) for name in names}
            self._check_divergence(step, sum(terms.values()))
            for name, term in terms.items():
                self._totals[name] += term
        self._steps += len(pending)

    def pop_means(self) -> dict[str, float]:
        """Returns each term's mean per row since the last call, and their sum as `loss`."""
        self.flush()
        rows = self._steps * self._batch_size
        means = {name: total / rows for name, total in self._totals.items()}
        self._totals.clear()
        self._steps = 0
        return {"loss": sum(means.values()), **means}

    def _check_divergence(self, step: int, loss: float) -> None:
        if step == 0:
            self.first_loss = abs(loss)
        if not abs(loss) <= _MAX_LOSS_GROWTH * (self.first_loss + 1):  # Also true of NaN.
            raise DivergedError(
                f"Training diverged at step {step + 1}: the loss is {loss:.3g}. {self._advice}."
            )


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
    """A training loop that can stop and resume at any step."""

    step: int
    _history: LossHistory

    def steps_until(self, step: int) -> Iterator[None]:
        """Trains up to `step`, yielding after each one. Call `losses` before using the model."""
        raise NotImplementedError

    def weights(self) -> Weights:
        """What a finished fit keeps."""
        raise NotImplementedError

    def _state_tensors(self) -> dict[str, Tensor]:
        """The weights and the optimizer's state. They are not copies."""
        raise NotImplementedError

    def losses(self) -> dict[str, float]:
        """Each loss term's mean per row since the last call, over all workers. Blocks the host."""
        return self._history.pop_means()

    def state(self) -> Weights:
        """A checkpoint: all that a resumed fit needs, as a flat dict of arrays."""
        state = {name: value.cpu().numpy() for name, value in self._state_tensors().items()}
        return state | {"step": np.array(self.step), "first": np.array(self._history.first_loss)}

    def restore(self, state: Weights) -> None:
        """Loads a checkpoint made by `state`."""
        for name, value in self._state_tensors().items():
            value.copy_(torch.tensor(state[name]))
        self.step = int(state["step"])
        self._history.first_loss = float(state["first"])


class Trainer(Resumable):
    """Trains one model. With several workers, the caller sets up the process group.

    No step waits for the device. On a GPU, a single-worker fit has its own CUDA stream, on which
    it replays the training step as a CUDA graph.
    """

    def __init__(
        self,
        plan: TrainConfig,
        rows: Examples | Shards,
        device: torch.device | str = "cpu",
        rank: int = 0,
        workers: int = 1,
    ) -> None:
        self.plan = plan
        self.step = 0
        self._device = torch.device(device)
        self._workers = workers
        self._data = BatchStream(rows, plan.model.target, plan.seed, plan.batch_size)
        with seeded_cpu(plan.seed):
            self.model = build_from_spec(plan.model)
        self._loss = self._build_loss().to(device)
        if workers > 1:
            self._loss = nn.parallel.DistributedDataParallel(self._loss, broadcast_buffers=False)
        self._trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizers = self._build_optimizers()
        self._feed = build_feed(plan, self._data, rank, workers, self._device)
        advice = (
            f"Lower train.learning_rate (now {plan.learning_rate:g}), or lower model.alpha, "
            "model.lambda or model.reconstruction_weight"
        )
        self._history = LossHistory(plan.batch_size, workers, advice)
        self._random_state = StepRandomState(plan.seed, rank, self._device)
        needs_stream = self._device.type == "cuda" and workers == 1
        self._cuda_stream = torch.cuda.Stream(self._device) if needs_stream else None
        with self._use_cuda_stream():
            graphs = graphs_for(self.model) if workers == 1 else None
        # Two CUDA graphs: the step without the replay loss, and the step with it.
        self.graphed_steps = [GraphedStep[tuple[tuple[str, ...], Tensor]](graphs) for _ in range(2)]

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
        """Each with its share of the learning rate. A product term never starts warm."""
        plan, named = self.plan, self.model.named_parameters()
        cold = [weight for name, weight in named if name.startswith("h.product.")]
        others = [weight for weight in self._trainable if weight not in set(cold)]
        optimizers = [(AdamW(others, plan.weight_decay), _WARM_RATE if plan.warm_start else 1.0)]
        return optimizers + [(AdamW(cold, plan.weight_decay, "product"), 1.0)] * bool(cold)

    def _use_cuda_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._cuda_stream is None else torch.cuda.stream(self._cuda_stream)

    def run_until(self, step: int) -> dict[str, float]:
        """Trains up to `step`, and returns `losses()`."""
        run_interleaved([self.steps_until(step)])
        return self.losses()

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
                names, terms = graph(partial(self._train_step, use_replay_loss))
                self._history.add(self.step, names, terms)
                self.step += 1
                if self.step % _LOSS_CHECK_INTERVAL == 0:
                    self._history.flush()
            yield

    def losses(self) -> dict[str, float]:
        with self._use_cuda_stream():
            return super().losses()

    @without_tf32()
    def _train_step(self, use_replay_loss: bool) -> tuple[tuple[str, ...], Tensor]:
        """Takes one optimizer step, and returns the names and values of the loss terms."""
        batch = self._feed.batch()
        terms = self._loss_terms(batch, use_replay_loss)
        for weight in self._trainable:
            weight.grad = None
        stacked = torch.stack([*terms.values()])
        # DDP averages over workers; this makes it the mean over the global batch.
        (stacked.sum() * self._workers / self.plan.batch_size).backward()
        if self.plan.clip:
            nn.utils.clip_grad_norm_(self._trainable, self.plan.clip, foreach=True)
        for optimizer, share in self._optimizers:
            optimizer.step(share * batch.learning_rate)
        return tuple(terms), stacked.detach()

    def _loss_terms(self, batch: TrainingBatch, use_replay_loss: bool) -> dict[str, Tensor]:
        if not isinstance(self.model, SlotNetwork):
            return self._loss(batch.inputs.long(), batch.targets.long(), batch.noise, batch.spans)
        inputs = self.model.scaler(batch.inputs)
        if self.plan.augment:
            inputs = augment_frames(inputs, batch.jitter)
        donors = batch.donors if use_replay_loss else None
        return self._loss(inputs, batch.targets, batch.noise, donors)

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

    def _state_tensors(self) -> dict[str, Tensor]:
        state = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        for optimizer, _ in self._optimizers:
            state |= optimizer.state()
        return state


def _with_every_level(order: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Moves each level's first row to the front, so that a short prefix lacks no rare level."""
    firsts = np.concatenate([np.unique(c, return_index=True)[1] for c in labels[order].T])
    is_first = np.isin(np.arange(len(order)), firsts)
    return order[np.argsort(~is_first, kind="stable")]


def run_interleaved(fits: Iterable[Iterator[None]]) -> None:
    """Runs `Trainer.steps_until` iterators in turns. On a GPU, their streams run concurrently."""
    for _ in zip_longest(*fits):
        pass


def train_network(plan: TrainConfig, rows: Examples | Shards, device: str = "cpu") -> AnyNetwork:
    """Trains a model from start to finish, and returns it frozen."""
    fit = Trainer(plan, rows, device)
    fit.run_until(plan.steps)
    return fit.snapshot()
