"""The training loop. Tune, Ray Train and the baselines all drive this one class."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from recombo.data.shards import Shards
from recombo.models.build import Model, build_model, frozen
from recombo.models.graphs import Replayed, graphs_for
from recombo.models.network import Weights
from recombo.models.optimizer import AdamW
from recombo.models.precision import wants_bf16, without_tf32
from recombo.models.slot_model import SlotModel
from recombo.training.augment import augment_frames
from recombo.training.examples import Examples, Stream
from recombo.training.feeds import Batch, feed_for
from recombo.training.history import DivergedError as DivergedError
from recombo.training.history import LossHistory
from recombo.training.losses import TrainingLoss
from recombo.training.plan import FitPlan
from recombo.training.sequence_losses import SequenceLoss

REPLAY_START = 0.3
# At the latest after so many steps the losses are read, so that a diverged fit soon ends.
_STEPS_UNREAD = 200
# PyTorch has 32 streams a device, and hands them out in turn.
FITS_TOGETHER = 16


class Fit:
    """One model in training. With several workers, the caller sets up the process group.

    No step waits for the device. A fit of one worker has a CUDA stream of its own, on which it
    replays its step as a graph.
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
        self._device, self._workers = torch.device(device), workers
        self._stream = Stream(rows, plan.model.target, plan.seed, plan.batch_size)
        torch.manual_seed(plan.seed)
        self.model = build_model(plan.model)
        self._loss = self._build_loss().to(device)
        if workers > 1:
            self._loss = nn.parallel.DistributedDataParallel(self._loss, broadcast_buffers=False)
        self._trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = AdamW(self._trained, plan.weight_decay)
        self._feed = feed_for(plan, self._stream, rank, workers, self._device)
        self._history = LossHistory(plan, workers)
        has_stream = self._device.type == "cuda" and workers == 1
        self._cuda_stream = torch.cuda.Stream(self._device) if has_stream else None
        with self._on_own_stream():
            graphs = graphs_for(self.model) if workers == 1 else None
        # The step before replay starts, and the step after.
        self.replayed = [Replayed[tuple[tuple[str, ...], Tensor]](graphs) for _ in range(2)]

    def _build_loss(self) -> nn.Module:
        plan = self.plan
        if not isinstance(self.model, SlotModel):
            return SequenceLoss(self.model, plan.loss, self._stream.sample)
        self.model.prepare(self._stream.sample.inputs, self._stream.sample.targets)
        counts = self._stream.label_counts() if plan.loss.seen_softmax else {}
        return TrainingLoss(self.model, plan.loss, counts, wants_bf16(plan.precision, self._device))

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._cuda_stream is None else torch.cuda.stream(self._cuda_stream)

    def run_until(self, step: int) -> dict[str, float]:
        """Trains up to `step`, and returns each loss term's mean a row on the way."""
        take_turns([self.steps_until(step)])
        return self.losses()

    def steps_until(self, step: int) -> Iterator[None]:
        """Yields after it launches each step. Call `losses` before using the model."""
        self.model.train()
        if self._cuda_stream is not None:
            self._cuda_stream.wait_stream(torch.cuda.current_stream(self._device))
        while self.step < step:
            progress = (self.step + 0.5) / self.plan.steps
            replaying = self.plan.loss.replay and progress >= REPLAY_START
            with self._on_own_stream():
                self._feed.prepare(self.step)
                terms = self.replayed[replaying](partial(self._take_step, replaying))
                self._history.add(self.step, *terms)
                self.step += 1
                if self.step % _STEPS_UNREAD == 0:
                    self._history.read()
            yield

    def losses(self) -> dict[str, float]:
        """Waits for the steps so far. Each term's mean a row, over all workers."""
        with self._on_own_stream():
            return self._history.take_means()

    @without_tf32()
    def _take_step(self, replaying: bool) -> tuple[tuple[str, ...], Tensor]:
        plan, batch = self.plan, self._feed.batch()
        terms = self._terms(batch, replaying)
        for weight in self._trained:
            weight.grad = None
        stacked = torch.stack([*terms.values()])
        # DDP averages over workers; this makes it the mean over the global batch.
        (stacked.sum() * self._workers / plan.batch_size).backward()
        if plan.clip:
            nn.utils.clip_grad_norm_(self._trained, plan.clip, foreach=True)
        self._optimizer.step(batch.learning_rate)
        return tuple(terms), stacked.detach()

    def _terms(self, batch: Batch, replaying: bool) -> dict[str, Tensor]:
        if not isinstance(self.model, SlotModel):
            return self._loss(batch.inputs.long(), batch.targets.long(), batch.noise, batch.spans)
        inputs = self.model.scaler(batch.inputs)
        if self.plan.augment:
            inputs = augment_frames(inputs, batch.jitter)
        return self._loss(inputs, batch.targets, batch.noise, batch.donors if replaying else None)

    @without_tf32()
    def snapshot(self) -> Model:
        """A frozen copy of the model so far, with the slots of M training rows as its memory."""
        model = frozen(self.plan.model, self.model.weights()).to(self._device)
        if isinstance(model, SlotModel):
            inputs = self._stream.sample.inputs
            random = np.random.default_rng([self.plan.seed, 2])
            rows = np.sort(random.permutation(len(inputs))[: self.plan.memory])
            chunks = np.array_split(rows, -(-len(rows) // 256))
            model.memory = torch.cat([model.g(model.scaled(inputs[chunk])) for chunk in chunks])
        return model

    def state(self) -> Weights:
        """All that a resumed fit needs, as a flat map of arrays."""
        state = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        state |= self._optimizer.state()
        state["step"] = torch.tensor(self.step)
        state["first_loss"] = torch.tensor(self._history.first_loss)
        state["random"] = torch.get_rng_state()
        return {name: value.cpu().numpy() for name, value in state.items()}

    def restore(self, state: Weights) -> None:
        self.model.load_state_dict(
            {name: torch.tensor(state[f"model.{name}"]) for name in self.model.state_dict()}
        )
        for name, value in self._optimizer.state().items():
            value.copy_(torch.tensor(state[name]))
        self.step = int(state["step"])
        self._history.first_loss = float(state["first_loss"])
        torch.set_rng_state(torch.tensor(state["random"]))


def take_turns(fits: Iterable[Iterator[None]]) -> None:
    """Launches a step of each in turn. On a GPU their streams then run side by side."""
    deque(zip_longest(*fits), maxlen=0)


def fit_model(plan: FitPlan, rows: Examples | Shards, device: str = "cpu") -> Model:
    fit = Fit(plan, rows, device)
    fit.run_until(plan.steps)
    return fit.snapshot()
