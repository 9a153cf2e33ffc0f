"""The training loop. Tune, Ray Train and the baselines all drive this one class."""

from collections import defaultdict

import numpy as np
import torch
from torch import nn

from recombo.errors import RecomboError
from recombo.models.slot_model import SlotModel
from recombo.training.augment import augment_frames
from recombo.training.batches import Batches
from recombo.training.losses import TrainingLoss
from recombo.training.optimizer import AdamW, one_cycle
from recombo.training.plan import FitPlan

REPLAY_START = 0.3


class DivergedError(RecomboError):
    pass


class Fit:
    """One model in training. With several workers, the caller sets up the process group."""

    def __init__(
        self,
        plan: FitPlan,
        inputs: np.ndarray,
        labels: np.ndarray,
        device: torch.device | str = "cpu",
        rank: int = 0,
        workers: int = 1,
    ) -> None:
        self.plan = plan
        self.step = 0
        self._inputs, self._labels = inputs, labels
        self._device, self._workers = device, workers
        self._batches = Batches(plan, len(inputs), rank, workers)
        torch.manual_seed(plan.seed)
        self.model = SlotModel(plan.model)
        self.model.scaler.fit(inputs)
        self._loss: nn.Module = TrainingLoss(self.model, plan.loss, torch.tensor(labels)).to(device)
        if workers > 1:
            self._loss = nn.parallel.DistributedDataParallel(self._loss, broadcast_buffers=False)
        self._optimizer = AdamW(list(self.model.parameters()), plan.weight_decay)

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
        plan, draw = self.plan, self._batches.draw(self.step)
        progress = (self.step + 0.5) / plan.steps
        replaying = plan.loss.replay and progress >= REPLAY_START
        inputs = self.model.scaled(self._inputs[draw.rows])
        if plan.augment:
            inputs = augment_frames(inputs, torch.from_numpy(draw.jitter).to(self._device))
        terms = self._loss(
            inputs,
            torch.from_numpy(self._labels[draw.rows]).to(self._device),
            torch.from_numpy(draw.noise).to(self._device),
            torch.from_numpy(draw.donors).to(self._device) if replaying else None,
        )
        self.model.zero_grad()
        # DDP averages over workers; this makes it the mean over the global batch.
        (torch.stack([*terms.values()]).sum() * self._workers / plan.batch_size).backward()
        values = {name: term.item() for name, term in terms.items()}
        self._refuse_divergence(sum(values.values()))
        self._optimizer.step(plan.learning_rate * one_cycle(progress))
        self.step += 1
        return len(draw.rows), values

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

    def snapshot(self) -> SlotModel:
        """A frozen copy of the model so far, with the slots of M training rows as its memory."""
        model = SlotModel.frozen(self.plan.model, self.model.weights()).to(self._device)
        random = np.random.default_rng([self.plan.seed, 2])
        rows = np.sort(random.permutation(len(self._inputs))[: self.plan.memory])
        chunks = np.array_split(rows, -(-len(rows) // 256))
        model.memory = torch.cat([model.g(model.scaled(self._inputs[chunk])) for chunk in chunks])
        return model

    def state(self) -> dict[str, torch.Tensor]:
        """All that a resumed fit needs, as a flat map of tensors."""
        state = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        state |= self._optimizer.state()
        state["step"] = torch.tensor(self.step)
        state["first_loss"] = torch.tensor(self._first_loss)
        state["random"] = torch.get_rng_state()
        return {name: value.cpu().contiguous() for name, value in state.items()}

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        self.model.load_state_dict(
            {name: state[f"model.{name}"] for name in self.model.state_dict()}
        )
        for name, value in self._optimizer.state().items():
            value.copy_(state[name])
        self.step = int(state["step"])
        self._first_loss = float(state["first_loss"])
        torch.set_rng_state(state["random"])


def fit_model(
    plan: FitPlan, inputs: np.ndarray, labels: np.ndarray, device: str = "cpu"
) -> SlotModel:
    fit = Fit(plan, inputs, labels, device)
    fit.run_until(plan.steps)
    return fit.snapshot()
