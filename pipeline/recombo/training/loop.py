"""The training loop. Tune, Ray Train and the baselines all drive this one class."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from recombo.core.precision import wants_bf16, without_tf32
from recombo.data.shards import Shards
from recombo.models.build import Model, build_model, frozen
from recombo.models.graphs import GraphedStep, graphs_for
from recombo.models.network import Weights
from recombo.models.optimizer import AdamW
from recombo.models.slot_model import SlotModel
from recombo.models.warm_start import warm_start
from recombo.training.augment import augment_frames
from recombo.training.examples import BatchStream, Examples
from recombo.training.feeds import Batch, build_feed
from recombo.training.history import DivergedError as DivergedError
from recombo.training.history import LossHistory
from recombo.training.losses import TrainingLoss
from recombo.training.plan import FitPlan
from recombo.training.random_state import StepRandomState, seeded_cpu
from recombo.training.sequence_losses import SequenceLoss

# The fraction of training after which the replay loss is added.
REPLAY_START = 0.3
# Losses are read from the device at least this often, so that a diverged fit soon ends.
_LOSS_CHECK_INTERVAL = 200
# How many fits may share a GPU. PyTorch has only 32 streams per device, and reuses them in turn.
MAX_FITS_PER_GPU = 16


class Fit:
    """Trains one model. With several workers, the caller sets up the process group.

    No step waits for the device. On a GPU, a single-worker fit has its own CUDA stream, on which
    it replays the training step as a CUDA graph.
    """

    def __init__(
        self,
        plan: FitPlan,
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
            self.model = build_model(plan.model)
        self._loss = self._build_loss().to(device)
        if workers > 1:
            self._loss = nn.parallel.DistributedDataParallel(self._loss, broadcast_buffers=False)
        self._trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = AdamW(self._trainable, plan.weight_decay)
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
        if not isinstance(self.model, SlotModel):
            return SequenceLoss(self.model, plan.loss, self._data.sample)
        self.model.prepare(self._data.sample.inputs, self._data.sample.targets)
        if plan.warm_start:
            warm_start(self.model, self._data.sample.inputs, self._data.sample.targets)
        counts = self._data.label_counts() if plan.loss.seen_softmax else {}
        return TrainingLoss(self.model, plan.loss, counts, wants_bf16(plan.precision, self._device))

    def _use_cuda_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._cuda_stream is None else torch.cuda.stream(self._cuda_stream)

    def run_until(self, step: int) -> dict[str, float]:
        """Trains up to `step`, and returns `losses()`."""
        run_interleaved([self.steps_until(step)])
        return self.losses()

    def steps_until(self, step: int) -> Iterator[None]:
        """Trains up to `step`, yielding after each launch. Call `losses` before using the model."""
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
        """Each loss term's mean per row since the last call, over all workers. Blocks the host."""
        with self._use_cuda_stream():
            return self._history.pop_means()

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
        self._optimizer.step(batch.learning_rate)
        return tuple(terms), stacked.detach()

    def _loss_terms(self, batch: Batch, use_replay_loss: bool) -> dict[str, Tensor]:
        if not isinstance(self.model, SlotModel):
            return self._loss(batch.inputs.long(), batch.targets.long(), batch.noise, batch.spans)
        inputs = self.model.scaler(batch.inputs)
        if self.plan.augment:
            inputs = augment_frames(inputs, batch.jitter)
        donors = batch.donors if use_replay_loss else None
        return self._loss(inputs, batch.targets, batch.noise, donors)

    @without_tf32()
    def snapshot(self) -> Model:
        """A frozen copy of the model. Its memory holds the slots of `plan.memory` random rows."""
        model = frozen(self.plan.model, self.model.weights()).to(self._device)
        if isinstance(model, SlotModel):
            inputs = self._data.sample.inputs
            rng = np.random.default_rng([self.plan.seed, 2])
            order = rng.permutation(len(inputs))
            if model.target.uses_labels:
                order = _with_every_level(order, self._data.sample.targets)
            model.remember(inputs[np.sort(order[: self.plan.memory])])
        return model

    def weights(self) -> Weights:
        """The weights of `snapshot()`."""
        return self.snapshot().weights()

    def state(self) -> Weights:
        """A checkpoint: all that a resumed fit needs, as a flat dict of arrays."""
        state = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        state |= self._optimizer.state()
        state["step"] = torch.tensor(self.step)
        state["first_loss"] = torch.tensor(self._history.first_loss)
        return {name: value.cpu().numpy() for name, value in state.items()}

    def restore(self, state: Weights) -> None:
        """Loads a checkpoint made by `state`."""
        self.model.load_state_dict(
            {name: torch.tensor(state[f"model.{name}"]) for name in self.model.state_dict()}
        )
        for name, value in self._optimizer.state().items():
            value.copy_(torch.tensor(state[name]))
        self.step = int(state["step"])
        self._history.first_loss = float(state["first_loss"])


def _with_every_level(order: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Moves each level's first row to the front, so that a short prefix lacks no rare level."""
    firsts = np.concatenate([np.unique(c, return_index=True)[1] for c in labels[order].T])
    is_first = np.isin(np.arange(len(order)), firsts)
    return order[np.argsort(~is_first, kind="stable")]


def run_interleaved(fits: Iterable[Iterator[None]]) -> None:
    """Runs `Fit.steps_until` iterators round-robin. On a GPU, their streams run concurrently."""
    for _ in zip_longest(*fits):
        pass


def fit_model(plan: FitPlan, rows: Examples | Shards, device: str = "cpu") -> Model:
    """Trains a model from start to finish, and returns it frozen."""
    fit = Fit(plan, rows, device)
    fit.run_until(plan.steps)
    return fit.snapshot()
