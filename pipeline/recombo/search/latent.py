"""Latent search: start at H = g(X), and optimize H until h(H) reconstructs X."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recombo.core.precision import without_tf32
from recombo.search.descent import Descent
from recombo.search.kernels import Kernel
from recombo.search.objective import MIN_CONVERGENCE_STEPS, SearchSpec, has_converged
from recombo.search.static import StaticDescents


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
