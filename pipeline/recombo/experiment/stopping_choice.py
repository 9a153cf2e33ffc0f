"""Chooses when a row leaves the search (the paper's Appendix C), on validation rows."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from recombo.search.answers import Searcher
from recombo.search.objective import FIRST_STOP, SearchSpec, has_converged
from recombo.training.examples import Examples

# Stopping early may cost this much validation accuracy, as a mean over seen and unseen rows.
# Neither kind may lose more than twice as much.
ALLOWED_LOSS = 0.0025
_SKIPPED_SHARES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9)
_TOLERANCES = (None, -0.02, 0.0, 0.01, 0.03)
_CONFIDENCES = (None, 0.999, 0.99, 0.95, 0.9, 0.8, 0.7)


@dataclass(frozen=True)
class Stopping:
    spec: SearchSpec
    # The share of familiar rows that skip the search. It carries over to another model, whose
    # errors have another scale.
    skipped_share: float = 0.0

    def spec_for(self, search: Searcher, familiar: np.ndarray) -> SearchSpec:
        if not self.skipped_share:
            return self.spec
        errors = search(familiar, with_errors=True).errors[0]
        return replace(self.spec, skip_below=float(np.quantile(errors, self.skipped_share)))


def choose_stopping(
    search: Searcher, spec: SearchSpec, unseen: Examples, seen: Examples
) -> tuple[Stopping, list[dict[str, float]]]:
    """The rule that takes the fewest steps and keeps the accuracy, and the accuracy at each step.

    Rows are independent, so one whole search shows what every rule would have done.
    """
    path = [replace(spec, steps=steps) for steps in range(spec.steps + 1)]
    found = search(np.concatenate([unseen.inputs, seen.inputs]), path, with_errors=True)
    is_right = (found.outputs == np.concatenate([unseen.targets, seen.targets])).all(2)
    rows = np.arange(is_right.shape[1])
    sides = {"unseen": rows[: len(unseen)], "seen": rows[len(unseen) :]}
    sides = {name: own for name, own in sides.items() if len(own)}
    curve = [
        {"steps": steps, **{name: float(right[own].mean()) for name, own in sides.items()}}
        for steps, right in enumerate(is_right)
    ]
    best, fewest = Stopping(spec), float(spec.steps)
    errors, confidence = found.errors, found.confidence.min(2)
    shares = _SKIPPED_SHARES if len(seen) else (0.0,)
    for share, tolerance, sure in product(shares, _TOLERANCES, _CONFIDENCES):
        rule = replace(spec, tolerance=tolerance, confidence=sure)
        stops = np.zeros(is_right.shape, bool)
        if share:
            stops[0] = errors[0] < np.quantile(errors[0, sides["seen"]], share)
        stops[FIRST_STOP:] = has_converged(rule, errors[:-2], errors[1:-1], confidence[FIRST_STOP:])
        stops[-1] = True
        first_stop = stops.argmax(0)
        for limit in range(spec.steps, 0, -1):
            used = np.minimum(first_stop, limit)
            right = is_right[used, rows]
            losses = [curve[-1][name] - right[own].mean() for name, own in sides.items()]
            if np.mean(losses) > ALLOWED_LOSS or max(losses) > 2 * ALLOWED_LOSS:
                break
            # A skipped row still pays for one look at its error.
            if (cost := float(np.maximum(used, 1).mean())) < fewest:
                best, fewest = Stopping(replace(rule, steps=limit), share), cost
    return best, curve
