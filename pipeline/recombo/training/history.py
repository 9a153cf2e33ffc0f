"""Accumulates training losses on the device, so that no step has to wait for the host."""

from collections import defaultdict

import torch
from torch import Tensor

from recombo.core.errors import RecomboError

# A loss can blow up for good and still stay finite, so it is compared with the first loss.
_MAX_LOSS_GROWTH = 1e6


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
