"""The training loop. Tune, Ray Train and the baselines all drive this one class."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.data.shards import Shards
from recombo.models.build import Model, build_model, frozen
from recombo.models.network import Weights
from recombo.models.optimizer import AdamW, one_cycle
from recombo.models.precision import wants_bf16
from recombo.models.slot_model import SlotModel
from recombo.training.augment import augment_frames
from recombo.training.batches import draw
from recombo.training.examples import Examples, Stream
from recombo.training.losses import TrainingLoss
from recombo.training.plan import FitPlan
from recombo.training.sequence_losses import SequenceLoss

REPLAY_START = 0.3


class DivergedError(RecomboError):
    pass


class Fit:
    """One model in training. With several workers, the caller sets up the process group."""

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
        self._device, self._rank, self._workers = torch.device(device), rank, workers
        self._stream = Stream(rows, plan.model.target, plan.seed, plan.batch_size)
        torch.manual_seed(plan.seed)
        self.model = build_model(plan.model)
        self._loss = self._build_loss().to(device)
        if workers > 1:
            self._loss = nn.parallel.DistributedDataParallel(self._loss, broadcast_buffers=False)
        self._trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = AdamW(self._trained, plan.weight_decay)

    def _build_loss(self) -> nn.Module:
        plan = self.plan
        if not isinstance(self.model, SlotModel):
            return SequenceLoss(self.model, plan.loss, self._stream.sample)
        self.model.prepare(self._stream.sample.inputs, self._stream.sample.targets)
        counts = self._stream.label_counts() if plan.loss.seen_softmax else {}
        return TrainingLoss(self.model, plan.loss, counts, wants_bf16(plan.precision, self._device))

    def run_until(self, step: int) -> dict[str, float]:
        """Trains up to `step`, and returns each loss term's mean a row on the way."""
        totals: dict[str, float] = defaultdict(float)
        rows = 0
        self.model.train()
        while self.step < step:
            count, terms = self._take_step()
            rows += count
            for name, term in terms.items():
                totals[name] += term
        means = {name: total / rows for name, total in totals.items()}
        return {"loss": sum(means.values()), **means}

    def _take_step(self) -> tuple[int, dict[str, float]]:
        plan = self.plan
        batch = draw(plan, self._stream, self.step, self._rank, self._workers)
        progress = (self.step + 0.5) / plan.steps
        replaying = plan.loss.replay and progress >= REPLAY_START
        inputs = self.model.scaled(batch.examples.inputs)
        if plan.augment:
            inputs = augment_frames(inputs, self._tensor(batch.jitter))
        terms = self._loss(
            inputs,
            self._tensor(batch.examples.targets),
            self._tensor(batch.noise),
            self._tensor(batch.donors) if replaying else None,
        )
        for weight in self._trained:
            weight.grad = None
        stacked = torch.stack([*terms.values()])
        # DDP averages over workers; this makes it the mean over the global batch.
        (stacked.sum() * self._workers / plan.batch_size).backward()
        values = dict(zip(terms, stacked.tolist(), strict=True))
        self._refuse_divergence(sum(values.values()))
        if plan.clip:
            nn.utils.clip_grad_norm_(self._trained, plan.clip, foreach=True)
        self._optimizer.step(plan.learning_rate * one_cycle(progress))
        self.step += 1
        return len(batch.examples), values

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _refuse_divergence(self, loss: float) -> None:
        if self.step == 0:
            self._first_loss = abs(loss)
        # A loss can blow up for good and still stay finite.
        if not abs(loss) <= 1e6 * (self._first_loss + 1):
            raise DivergedError(
                f"Training diverged at step {self.step + 1}: the loss is {loss:.3g}. Lower "
                f"train.learning_rate (now {self.plan.learning_rate:g}), or lower model.alpha, "
                "model.lambda or model.reconstruction_weight."
            )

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
        state["first_loss"] = torch.tensor(self._first_loss)
        state["random"] = torch.get_rng_state()
        return {name: value.cpu().numpy() for name, value in state.items()}

    def restore(self, state: Weights) -> None:
        self.model.load_state_dict(
            {name: torch.tensor(state[f"model.{name}"]) for name in self.model.state_dict()}
        )
        for name, value in self._optimizer.state().items():
            value.copy_(torch.tensor(state[name]))
        self.step = int(state["step"])
        self._first_loss = float(state["first_loss"])
        torch.set_rng_state(torch.tensor(state["random"]))


def fit_model(plan: FitPlan, rows: Examples | Shards, device: str = "cpu") -> Model:
    fit = Fit(plan, rows, device)
    fit.run_until(plan.steps)
    return fit.snapshot()
