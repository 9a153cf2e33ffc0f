"""Names the holes of a set of rows, estimates the accuracy on each, and ranks them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recombo.core.record import Progress
from recombo.data.grid import trained_combinations
from recombo.data.holes import holes_of
from recombo.data.splitting.folds import folds_of
from recombo.evaluation.forecast import LEAST_TRIED, Tried, collection_order, forecast
from recombo.experiment.backend import Backend, Call
from recombo.experiment.contest import Choice, Entry, validated
from recombo.experiment.hole_trials import try_fold, try_holes
from recombo.methods import method_named
from recombo.methods.base import Training

# More folds than the choice has, so that each lacks little more than the real holes.
_FOLDS_A_FOLD = 3


def assess_holes(
    training: Training,
    entries: Mapping[str, Entry],
    choice: Choice,
    folds: int,
    seed: int,
    backend: Backend,
    progress: Progress,
) -> dict[str, Any]:
    """`training` has all the rows. Nothing is chosen by what this finds."""
    schema = training.rows.schema.scored
    width = len(schema.factors)
    present = trained_combinations((own[:, :width] for own in training.rows.label_blocks()), width)
    holes = holes_of(present, schema.level_counts)
    found: dict[str, Any] = {"count": holes.count, "expected": None, "low": None, "high": None}
    if not holes.count:
        return {"count": 0, "holes": []}
    named, is_reachable = holes.named, holes.is_reachable
    each, confusions = np.full((len(named), 3), np.nan), np.zeros((len(named),) * 2)
    tried = None
    if choice.name in choice.calibrations and is_reachable.any():
        tried, imitated = _evidence(
            training, entries, choice, named, folds, seed, backend, progress
        )
        confusions = confusions if imitated is None else imitated
    if tried is not None and len(tried.held) >= LEAST_TRIED:
        own = forecast(tried, named[is_reachable], confusions.diagonal()[is_reachable])
        each[is_reachable] = own.each
        found |= dict(zip(("expected", "low", "high"), own.overall.tolist(), strict=True))
    weakness = 1 - np.nan_to_num(each[:, 0])
    order = collection_order(present, named, schema.level_counts, weakness, confusions)
    found |= {
        "tried": 0 if tried is None else len(tried.held),
        "unreachable": int((~is_reachable).sum()),
    }
    found["holes"] = [
        {
            "levels": named[at].tolist(),
            "names": schema.names_of(named[at]),
            **{
                key: None if np.isnan(v) else v
                for key, v in zip(("expected", "low", "high"), each[at].tolist(), strict=True)
            },
            "collect_rank": rank,
            "reachable": bool(is_reachable[at]),
        }
        for rank, at in enumerate(order, 1)
    ]
    return found


def _evidence(
    training: Training,
    entries: Mapping[str, Entry],
    choice: Choice,
    holes: np.ndarray,
    folds: int,
    seed: int,
    backend: Backend,
    progress: Progress,
) -> tuple[Tried | None, np.ndarray | None]:
    """Where `joined` won, its quick members stand in for it."""
    schema, answering = training.rows.schema, choice.calibrations[choice.name]
    quick = [name for name in answering.members if not method_named(name).is_network]
    if quick and quick != answering.members:
        answering = validated(schema, quick, [entries[name].folds for name in quick])[0]
    imitating = None if schema.nuisance else choice.calibrations.get("mixed_effects")
    names = [*answering.members, *["mixed_effects"] * bool(imitating)]
    options = {name: entries[name].options for name in names}
    calls = [
        Call(try_fold, (options, answering, imitating, fold, training.projection), not quick)
        for fold in folds_of(training.rows, folds * (_FOLDS_A_FOLD if quick else 1), seed)
        if fold.held
    ]
    if not calls:
        return None, None
    calls += [Call(try_holes, (imitating, training, holes.tolist()), False)] * bool(imitating)
    found = backend.run(calls, progress)
    confusions = found.pop().arrays["confusions"] if imitating else None
    columns = {key: np.concatenate([own.arrays[key] for own in found]) for key in found[0].arrays}
    return Tried(**columns), confusions
