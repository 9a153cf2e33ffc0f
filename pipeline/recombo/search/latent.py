"""Latent search: start at H = g(X), and move H until h(H) explains X."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from recombo.models.precision import without_tf32
from recombo.search.descent import Descent
from recombo.search.kernels import Kernel
from recombo.search.objective import FIRST_STOP, SearchSpec, has_converged
from recombo.search.static import StaticDescents


@dataclass(frozen=True)
class Ending:
    slots: Tensor
    # The search's own last iterate, before the stride shortens it.
    iterate: Tensor
    steps: Tensor


@without_tf32()
def latent_search(
    kernel: Kernel,
    inputs: Tensor,
    specs: Sequence[SearchSpec],
    static: StaticDescents | None = None,
) -> list[Ending]:
    """Where each spec ends. Fixed searches that differ only in steps and stride share a path."""
    start = kernel.model.g(inputs)
    ends, paths = {}, defaultdict(list)
    for spec in specs:
        if not spec.stops_early:
            paths[replace(spec, steps=0, stride=1.0)].append(spec)
        elif static:
            iterate, steps = static.descent(start, inputs, spec).until_converged()
            ends[spec] = Ending(start.lerp(iterate, spec.stride), iterate, steps)
        else:
            ends[spec] = _search_until_converged(kernel, start, inputs, spec)
    for shared, own in paths.items():
        descent = (static.descent if static else partial(Descent, kernel))(start, inputs, shared)
        for spec in sorted(own, key=lambda spec: spec.steps):
            while descent.step < spec.steps:
                descent.advance()
            iterate = descent.slots.clone()
            steps = torch.full([len(start)], spec.steps, device=start.device)
            ends[spec] = Ending(start.lerp(iterate, spec.stride), iterate, steps)
    return [ends[spec] for spec in specs]


def _search_until_converged(
    kernel: Kernel, start: Tensor, inputs: Tensor, spec: SearchSpec
) -> Ending:
    """Appendix C: a familiar row needs little search or none, and leaves the batch."""
    descent = Descent(kernel, start, inputs, spec)
    active = torch.arange(len(start), device=start.device)
    iterate, steps, before = start.clone(), torch.zeros_like(active), None
    while len(active) and descent.step < spec.steps:
        errors = descent.advance()
        if descent.step < FIRST_STOP:
            is_done = errors < spec.skip_below
            iterate[~is_done], steps[~is_done] = descent.slots[~is_done], descent.step
        else:
            iterate[active], steps[active] = descent.slots, descent.step
            confidence = torch.zeros_like(errors)
            if spec.confidence is not None:
                shortened = start[active].lerp(descent.slots, spec.stride)
                confidence = kernel.model.answer(shortened)[1].amin(1)
            is_done = has_converged(spec, before, errors, confidence)
        before = errors
        if is_done.any():
            staying = (~is_done).nonzero()[:, 0]
            descent.keep(staying)
            active, before = active[staying], errors[staying]
    return Ending(start.lerp(iterate, spec.stride), iterate, steps)
