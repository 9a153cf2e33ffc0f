"""The search on a GPU: fixed buffers and no host wait, so that its step replays as a graph."""

import torch
from torch import Tensor

from recombo.models.graphs import Replayed, graphs_for
from recombo.search.descent import Descent
from recombo.search.kernels import Kernel
from recombo.search.objective import FIRST_STOP, SearchSpec, has_converged

_DESCENTS_KEPT = 4
# The host looks this often whether every row has stopped.
_STEPS_UNSEEN = 10


class StaticDescent(Descent):
    """A row that has converged stays in the batch, and is masked."""

    def __init__(
        self, kernel: Kernel, start: Tensor, inputs: Tensor, spec: SearchSpec, replayed: Replayed
    ) -> None:
        super().__init__(kernel, torch.empty_like(start), torch.empty_like(inputs), spec)
        self.replayed = replayed
        self._start, self._iterate = torch.empty_like(start), torch.empty_like(start)
        self._count, self._before = start.new_zeros(()), start.new_zeros(len(start))
        self._steps = start.new_zeros(len(start), dtype=torch.long)
        self._is_active = start.new_ones(len(start), dtype=torch.bool)

    def restart(self, start: Tensor, inputs: Tensor) -> None:
        self.step = 0
        self._inputs.copy_(inputs)
        self._is_active.fill_(True)
        for own in (self.slots, self._start, self._iterate):
            own.copy_(start)
        for own in (self._mean, self._square, self._count, self._steps):
            own.zero_()

    def advance(self) -> Tensor:
        self.step += 1
        return self.replayed(self._take_step)

    def until_converged(self) -> tuple[Tensor, Tensor]:
        """Each row's last iterate, and its number of steps."""
        while self.step < self._spec.steps:
            if self.step and self.step % _STEPS_UNSEEN == 0 and not self._is_active.any():
                break
            self.advance()
        return self._iterate.clone(), self._steps.clone()

    def _take_step(self) -> Tensor:
        errors, gradient = self._kernel.gradient(self.slots, self._inputs, self._spec)
        self._count += 1
        self.slots.sub_(self._move(gradient, self._count), alpha=self._spec.learning_rate)
        if self._spec.stops_early:
            self._stop_rows(errors)
        return errors

    def _stop_rows(self, errors: Tensor) -> None:
        spec, is_first = self._spec, self._count < FIRST_STOP
        self._is_active &= ~(is_first & (errors < spec.skip_below))
        self._iterate.copy_(self.slots.where(self._is_active[:, None, None], self._iterate))
        self._steps += self._is_active
        confidence = torch.zeros_like(errors)
        if spec.confidence is not None:
            shortened = self._start.lerp(self.slots, spec.stride)
            confidence = self._kernel.model.answer(shortened)[1].amin(1)
        self._is_active &= is_first | ~has_converged(spec, self._before, errors, confidence)
        self._before.copy_(errors)


class StaticDescents:
    """Keeps the latest few, so that the next chunk of the same size finds its graph."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._graphs = kernel, graphs_for(kernel.model)
        self.kept: dict[tuple[int, SearchSpec], StaticDescent] = {}

    def descent(self, start: Tensor, inputs: Tensor, spec: SearchSpec) -> StaticDescent:
        key = len(start), spec
        self.kept[key] = descent = self.kept.pop(key, None) or StaticDescent(
            self._kernel, start, inputs, spec, Replayed(self._graphs)
        )
        if len(self.kept) > _DESCENTS_KEPT:
            del self.kept[next(iter(self.kept))]
        descent.restart(start, inputs)
        return descent


def static_descents_for(kernel: Kernel) -> StaticDescents | None:
    """A CPU does better to drop the rows that have converged."""
    return None if kernel.model.device.type == "cpu" else StaticDescents(kernel)
