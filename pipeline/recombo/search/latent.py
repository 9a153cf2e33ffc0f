"""Latent search: start at H = g(X), and optimize H until h(H) reconstructs X."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recombo.core.precision import without_tf32
from recombo.models.graphs import GraphedStep, graphs_for
from recombo.search.kernels import Kernel
from recombo.search.objective import MIN_CONVERGENCE_STEPS, SearchSpec, has_converged

_MAX_CACHED_DESCENTS = 4
# The number of steps between checks, which block the host, of whether every row has stopped.
_STOP_CHECK_INTERVAL = 10
# The learning rates that tuning tries for each optimizer. The first is the default.
LEARNING_RATES = {"adam": (0.2, 0.4), "newton": (1.0, 0.5)}
_NEWTON_MOMENTUM = 0.5


class Descent:
    """Minimises the search objective over `slots` (rows, slots, slot size), from `start`."""

    def __init__(self, kernel: Kernel, start: Tensor, inputs: Tensor, spec: SearchSpec) -> None:
        self._kernel = kernel
        self._spec = spec
        self._inputs = inputs
        self.slots = start
        self.step = 0
        # Adam's moments. Gauss-Newton uses the first as its momentum buffer.
        self._exp_avg = torch.zeros_like(start)
        self._exp_avg_sq = torch.zeros_like(start)

    def advance(self) -> Tensor:
        """Takes a step, and returns each row's reconstruction error from before it."""
        errors, gradient = self._kernel.gradient(self.slots, self._inputs, self._spec)
        self.step += 1
        update = self._update(gradient, self.step)
        self.slots = self.slots.sub(update, alpha=self._spec.learning_rate)
        return errors

    def _update(self, gradient: Tensor, step: int | Tensor) -> Tensor:
        """What to subtract from the slots, before it is scaled by the learning rate."""
        if self._spec.optimizer == "newton":
            return self._newton_update(gradient)
        return self._adam_update(gradient, step)

    def _adam_update(self, gradient: Tensor, step: int | Tensor) -> Tensor:
        """Adam with betas (0.9, 0.999), by hand: importing torch.optim costs an actor seconds."""
        self._exp_avg.lerp_(gradient, 0.1)
        self._exp_avg_sq.lerp_(gradient.square_(), 0.001)
        denominator = (self._exp_avg_sq / (1 - 0.999**step)).sqrt_().add_(1e-8)
        return self._exp_avg / denominator.mul_(1 - 0.9**step)

    def _newton_update(self, gradient: Tensor) -> Tensor:
        """Gauss-Newton with one curvature for all rows, so a step costs no more than Adam's."""
        inverse_curvature = self._kernel.inverse_curvature(self._spec)
        update = (gradient.flatten(1) @ inverse_curvature).view_as(gradient)
        # Clip the norm, or a row of far higher curvature than the mean would diverge.
        norms = update.norm(dim=2, keepdim=True)
        update *= (self._kernel.rms_slot_distance / (norms + 1e-9)).clamp_(max=1)
        return self._exp_avg.mul_(_NEWTON_MOMENTUM).add_(update)

    def keep_rows(self, indices: Tensor) -> None:
        """Drops all other rows from the batch."""
        self.slots = self.slots.index_select(0, indices)
        self._inputs = self._inputs.index_select(0, indices)
        self._exp_avg = self._exp_avg.index_select(0, indices)
        self._exp_avg_sq = self._exp_avg_sq.index_select(0, indices)


class StaticDescent(Descent):
    """A `Descent` with fixed shapes, which masks converged rows. Call `restart` before use."""

    def __init__(
        self, kernel: Kernel, start: Tensor, inputs: Tensor, spec: SearchSpec, step: GraphedStep
    ) -> None:
        super().__init__(kernel, torch.empty_like(start), torch.empty_like(inputs), spec)
        self.graphed_step = step
        self._start = torch.empty_like(start)
        # Follows `slots` for each row until that row stops.
        self._iterate = torch.empty_like(start)
        # A copy of `step` on the device, where a CUDA graph can read it.
        self._device_step = start.new_zeros(())
        self._previous_errors = start.new_zeros(len(start))
        self._row_steps = start.new_zeros(len(start), dtype=torch.long)
        self._is_active = start.new_ones(len(start), dtype=torch.bool)

    def restart(self, start: Tensor, inputs: Tensor) -> None:
        """Resets the buffers in place for a new chunk of the same size."""
        self.step = 0
        self._inputs.copy_(inputs)
        self._is_active.fill_(True)
        for buffer in (self.slots, self._start, self._iterate):
            buffer.copy_(start)
        for buffer in (self._exp_avg, self._exp_avg_sq, self._device_step, self._row_steps):
            buffer.zero_()

    def advance(self) -> Tensor:
        self.step += 1
        return self.graphed_step(self._search_step)

    def until_converged(self) -> tuple[Tensor, Tensor]:
        """Runs the search, and returns each row's last iterate and number of steps."""
        while self.step < self._spec.steps:
            if self.step and self.step % _STOP_CHECK_INTERVAL == 0 and not self._is_active.any():
                break
            self.advance()
        return self._iterate.clone(), self._row_steps.clone()

    def _search_step(self) -> Tensor:
        errors, gradient = self._kernel.gradient(self.slots, self._inputs, self._spec)
        self._device_step += 1
        update = self._update(gradient, self._device_step)
        self.slots.sub_(update, alpha=self._spec.learning_rate)
        if self._spec.stops_early:
            self._stop_rows(errors)
        return errors

    def _stop_rows(self, errors: Tensor) -> None:
        spec = self._spec
        is_first_step = self._device_step < MIN_CONVERGENCE_STEPS
        self._is_active &= ~(is_first_step & (errors < spec.skip_below))
        self._iterate.copy_(self.slots.where(self._is_active[:, None, None], self._iterate))
        self._row_steps += self._is_active
        confidence = torch.zeros_like(errors)
        if spec.confidence is not None:
            slots = self._start.lerp(self.slots, spec.stride)
            confidence = self._kernel.model.predict(slots)[1].amin(1)
        is_converged = has_converged(spec, self._previous_errors, errors, confidence)
        self._is_active &= is_first_step | ~is_converged
        self._previous_errors.copy_(errors)


class StaticDescents:
    """An LRU cache of descents, so that the next chunk of the same size reuses a CUDA graph."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._graphs = graphs_for(kernel.model)
        self.cache: dict[tuple[int, SearchSpec], StaticDescent] = {}

    def descent(self, start: Tensor, inputs: Tensor, spec: SearchSpec) -> StaticDescent:
        """A descent for this spec and number of rows, reset to `start`."""
        key = (len(start), spec)
        descent = self.cache.pop(key, None)
        if descent is None:
            descent = StaticDescent(self._kernel, start, inputs, spec, GraphedStep(self._graphs))
        self.cache[key] = descent
        if len(self.cache) > _MAX_CACHED_DESCENTS:
            del self.cache[next(iter(self.cache))]
        descent.restart(start, inputs)
        return descent


def static_descents_for(kernel: Kernel) -> StaticDescents | None:
    """A cache for the model's GPU. None on a CPU, where dropping converged rows is faster."""
    return None if kernel.model.device.type == "cpu" else StaticDescents(kernel)


@dataclass(frozen=True)
class SearchResult:
    """Where one search ended. `slots` and `iterate` are (rows, slots, slot size)."""

    # The point at the fraction `spec.stride` of the way from g(X) to `iterate`.
    slots: Tensor
    # The optimizer's last iterate.
    iterate: Tensor
    # The number of steps that each row took.
    steps: Tensor


@without_tf32()
def latent_search(
    kernel: Kernel,
    inputs: Tensor,
    specs: Sequence[SearchSpec],
    static: StaticDescents | None = None,
) -> list[SearchResult]:
    """Searches the scaled `inputs` once for each spec. `static` is given on a GPU.

    Specs without early stopping that differ only in steps and stride share one optimizer run.
    """
    start = kernel.model.g(inputs)
    results = {}
    shared_runs = defaultdict(list)
    for spec in specs:
        if not spec.stops_early:
            shared_runs[replace(spec, steps=0, stride=1.0)].append(spec)
            continue
        if static:
            iterate, steps = static.descent(start, inputs, spec).until_converged()
        else:
            iterate, steps = _search_until_converged(kernel, start, inputs, spec)
        results[spec] = SearchResult(start.lerp(iterate, spec.stride), iterate, steps)
    for shared_spec, run_specs in shared_runs.items():
        descent: Descent
        if static:
            descent = static.descent(start, inputs, shared_spec)
        else:
            descent = Descent(kernel, start, inputs, shared_spec)
        for spec in sorted(run_specs, key=lambda spec: spec.steps):
            while descent.step < spec.steps:
                descent.advance()
            iterate = descent.slots.clone()
            steps = torch.full([len(start)], spec.steps, device=start.device)
            results[spec] = SearchResult(start.lerp(iterate, spec.stride), iterate, steps)
    return [results[spec] for spec in specs]


def _search_until_converged(
    kernel: Kernel, start: Tensor, inputs: Tensor, spec: SearchSpec
) -> tuple[Tensor, Tensor]:
    """Returns each row's last iterate and number of steps. Converged rows leave the batch.

    This is the paper's Appendix C: a familiar input needs little search, or none.
    """
    descent = Descent(kernel, start, inputs, spec)
    active = torch.arange(len(start), device=start.device)
    iterate = start.clone()
    steps = torch.zeros_like(active)
    previous_errors = None
    while len(active) and descent.step < spec.steps:
        errors = descent.advance()
        if descent.step < MIN_CONVERGENCE_STEPS:
            # These are the errors at g(X). Rows that skip the search discard this first step.
            is_done = errors < spec.skip_below
            iterate[~is_done] = descent.slots[~is_done]
            steps[~is_done] = descent.step
        else:
            iterate[active] = descent.slots
            steps[active] = descent.step
            confidence = torch.zeros_like(errors)
            if spec.confidence is not None:
                slots = start[active].lerp(descent.slots, spec.stride)
                confidence = kernel.model.predict(slots)[1].amin(1)
            is_done = has_converged(spec, previous_errors, errors, confidence)
        previous_errors = errors
        if is_done.any():
            remaining = (~is_done).nonzero()[:, 0]
            descent.keep_rows(remaining)
            active = active[remaining]
            previous_errors = errors[remaining]
    return iterate, steps
