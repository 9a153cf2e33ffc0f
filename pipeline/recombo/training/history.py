"""A fit's losses, which stay on the device until a report reads them all at once."""

from collections import defaultdict

import torch
from torch import Tensor

from recombo.core.errors import RecomboError
from recombo.training.plan import FitPlan


class DivergedError(RecomboError):
    pass


class LossHistory:
    def __init__(self, plan: FitPlan, workers: int) -> None:
        self._plan, self._workers = plan, workers
        self.first_loss = 0.0
        self._unread: list[tuple[int, tuple[str, ...], Tensor]] = []
        self._totals: dict[str, float] = defaultdict(float)
        self._steps = 0

    def add(self, step: int, names: tuple[str, ...], terms: Tensor) -> None:
        self._unread.append((step, names, terms.clone()))

    def read(self) -> None:
        """Waits for the device, and for the other workers, whose rows count too."""
        if not self._unread:
            return
        unread, self._unread = self._unread, []
        joined = torch.cat([terms for _, _, terms in unread])
        if self._workers > 1:
            torch.distributed.all_reduce(joined)
        values = iter(joined.tolist())
        for step, names, _ in unread:
            terms = {name: next(values) for name in names}
            self._refuse_divergence(step, sum(terms.values()))
            for name, term in terms.items():
                self._totals[name] += term
        self._steps += len(unread)

    def take_means(self) -> dict[str, float]:
        """Each term's mean a row, since the last time."""
        self.read()
        rows = self._steps * self._plan.batch_size
        means = {name: total / rows for name, total in self._totals.items()}
        self._totals, self._steps = defaultdict(float), 0
        return {"loss": sum(means.values()), **means}

    def _refuse_divergence(self, step: int, loss: float) -> None:
        if step == 0:
            self.first_loss = abs(loss)
        # A loss can blow up for good and still stay finite.
        if not abs(loss) <= 1e6 * (self.first_loss + 1):
            raise DivergedError(
                f"Training diverged at step {step + 1}: the loss is {loss:.3g}. Lower "
                f"train.learning_rate (now {self._plan.learning_rate:g}), or lower model.alpha, "
                "model.lambda or model.reconstruction_weight."
            )
