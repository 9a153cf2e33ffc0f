"""Every method predicts the test inputs, a shard at a time on the actors.

No label is used but those of `data.known`.

A split's predictions are arrays named `<method>/<key>`, with a row for each test row:

- `predicted`: level indices, or else the output image or sequence
- `confidence`
- `best_seen`, `best_hole` and `margin` (see `Distribution.best_seen_and_hole`) over the whole grid,
  and the same with `closed_` before them over the combinations that are listed
- `search_steps`, for the networks
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from recombo.bundle import Bundle
from recombo.calibration import Calibration
from recombo.core.journal import Arrays, Result, digest_of, pack_results
from recombo.core.record import Progress
from recombo.data.possible import Possible
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import Projection
from recombo.data.schema import TESTS
from recombo.data.shards import InputShard
from recombo.decision.distribution import Distribution
from recombo.decision.hole_prior import HolePrior, Plausibility
from recombo.decision.known import keep_factors
from recombo.execution.backend import Backend, Call
from recombo.finetuning.features import FEATURE_LAYER
from recombo.methods.ensemble import Ensemble, FittedMethod
from recombo.methods.grid import Grid
from recombo.methods.scores import with_shortlist
from recombo.serving.adapting import (
    EARLY_PASS_ROWS,
    adapt_to_holes,
    adaptations_of,
    apply_changes,
    make_sums_function,
)
from recombo.serving.inference import Batch, Inference
from recombo.steps.infer.selection import SelectedRepeat, tested_model
from recombo.steps.study_data import finetuned_features, load_possible, network_rows
from recombo.study import Study

TestShards = Mapping[str, list[InputShard]]


@dataclass(frozen=True)
class Assumptions:
    """What a method is told about the test rows, beside that half are of holes."""

    # The combinations of the closed world, or None if that is the whole grid.
    listed: Possible | None
    # Whether the predictions are restricted to those, and not only the closed world's scores.
    is_told: bool
    plausibility: Plausibility | None = None

    def digest(self) -> tuple[Any, ...]:
        parts = [part and digest_of(part.stored()) for part in (self.listed, self.plausibility)]
        return self.is_told, *parts


def study_assumptions(study: Study, selected: SelectedRepeat, grid: Grid) -> Assumptions:
    possible, plausibility = load_possible(study), selected.selection.plausibility
    if possible:
        return Assumptions(possible.including(grid.trained), True, plausibility)
    cells = [cell["levels"] for cell in study.splits.facts()[selected.repeat].get("cells", [])]
    listed = None
    if cells and len(cells) < grid.unordered.grid_size(grid.crossed.levels):
        listed = Possible(tuple(range(len(cells[0]))), np.array(cells)).including(grid.trained)
    return Assumptions(listed, False, plausibility)


def prediction_arrays(
    name: str, evidence: list[Distribution], prior: HolePrior, assumed: Assumptions
) -> Arrays:
    """The first of `evidence` is for the open world, and the last for the closed one."""
    open_world = closed_world = prior.apply(evidence[0])
    if assumed.listed:
        closed_world = prior.apply(evidence[-1], assumed.listed)
    distribution = closed_world if assumed.is_told else open_world
    prediction = distribution.predict()
    arrays = {"predicted": prediction.levels, "confidence": prediction.confidence}
    if distribution.grid.crossed.hole_count:
        for prefix, world in (("", open_world), ("closed_", closed_world)):
            keys = [prefix + key for key in ("best_seen", "best_hole", "margin")]
            arrays |= zip(keys, world.best_seen_and_hole(), strict=True)
    return {f"{name}/{key}": array for key, array in arrays.items()}


def predict_tests(
    study: Study, selected: SelectedRepeat, backend: Backend, progress: Progress
) -> tuple[dict[str, Result], dict[str, Any] | None]:
    """Each test split's predictions, and what adapting to the test inputs found, if it was done."""
    rows = {split: network_rows(study, selected.repeat, [split]) for split in TESTS}
    shards = {split: rows[split].input_shards() for split in TESTS}
    precision = study.settings.infer.precision
    grid = Grid.of(selected.context.training.rows)
    load = partial(_as_batch, finetuned_features(study, selected.repeat), grid.known_factors)
    assumed = study_assumptions(study, selected, grid)
    results = _predict_all_methods(selected, shards, load, precision, assumed, backend, progress)
    if selected.selection.adaptation is None or study.settings.split.holdout == "none":
        return results, None

    pooled = [shard for split in TESTS for shard in shards[split]]
    row_count = sum(map(len, rows.values()))
    early = pooled[:: max(1, -(-row_count // EARLY_PASS_ROWS))]
    model = tested_model(study, selected)
    change = adapt_to_holes(
        model,
        read_batch=lambda is_last: map(load, pooled if is_last else early),
        map_sums=partial(backend.map, Call(make_sums_function, (model, precision))),
    )
    model = apply_changes(model, [change], {"input": "the test inputs", "rows": row_count})
    build = Call(_make_adapted_predictor, (model, assumed, precision))
    adapted = backend.map(build, map(load, pooled))
    for split in TESTS:
        arrays = _concatenate(list(islice(adapted, len(shards[split])))).arrays
        results[split] = Result(results[split].arrays | arrays)
    return results, adaptations_of(model)[-1]


def _as_batch(
    store: FeatureStore | None, known_factors: tuple[int, ...], shard: InputShard
) -> Batch:
    finetuned = np.asarray(store.rows(shard.read_ids(), [FEATURE_LAYER])) if store else None
    known = keep_factors(shard.read_labels(), known_factors) if known_factors else None
    return Batch(shard, finetuned, known)


def _predict_all_methods(
    selected: SelectedRepeat,
    shards: TestShards,
    load: Callable[[InputShard], Batch],
    precision: str,
    assumed: Assumptions,
    backend: Backend,
    progress: Progress,
) -> dict[str, Result]:
    selection, training = selected.selection, selected.context.training
    fits: dict[str, FittedMethod] = {}
    for name, candidate in selection.candidates.items():
        fits |= candidate.fitted.with_variants(name)
    fits |= selected.ablations
    calibrations = {}
    if selected.context.planner.target.predicts_levels:
        calibrations = {name: Calibration.identity(name) for name in fits} | selection.calibrations
        # An ablation has no folds of its own, and is calibrated as the whole method is.
        for name, fit in selected.ablations.items():
            calibrations[name] = replace(calibrations[fit.method], members=[name])
    grid = Grid.of(training.rows)
    # Methods without a gate stand for ordinary practice, which knows of no prior over the holes.
    ordinary = replace(assumed, plausibility=None)
    # The plausibility was fitted to the selected model, and suits the others if that has a gate.
    gated = assumed if selection.calibration and selection.calibration.gate else ordinary
    assumptions = {name: gated if c.gate else ordinary for name, c in calibrations.items()}
    assumptions[selection.name] = assumed
    arguments = (fits, calibrations, assumptions, grid, training.projection, precision)
    build = Call(_make_predictor, arguments)

    # Each shard's result goes into the journal, so that a stopped run does not repeat it.
    digest = digest_of(pack_results({name: fit.result for name, fit in fits.items()}))
    key = (digest, calibrations, assumed.digest(), selection.name, training.projection)
    items = [(split, shard) for split in TESTS for shard in shards[split]]
    results = {item: result for item in items if (result := backend.recall("shard", (key, item)))}
    missing = [item for item in items if item not in results]
    for number, result in enumerate(backend.map(build, (load(shard) for _, shard in missing))):
        item = missing[number]
        results[item] = backend.once("shard", (key, item), partial(replace, result))
        progress(number + 1, len(missing))
    return {split: _concatenate([results[split, s] for s in shards[split]]) for split in TESTS}


def _make_predictor(
    fits: dict[str, FittedMethod],
    calibrations: dict[str, Calibration],
    assumptions: dict[str, Assumptions],
    grid: Grid,
    projection: Projection | None,
    precision: str,
    device: str,
) -> Callable[[Batch], Result]:
    """Without calibrations, each fit's scores are its output: an image or a sequence."""
    ensemble = Ensemble(fits, grid, projection, device, precision)
    priors = {
        name: HolePrior(grid, assumptions[name].plausibility, calibration.gate is not None)
        for name, calibration in calibrations.items()
    }
    listed = next(iter(assumptions.values())).listed

    def predict(chunk: Batch) -> Arrays:
        scores, arrays = ensemble.scores(chunk.inputs, chunk.finetuned), {}
        for name, method_scores in scores.items():
            if not calibrations:
                arrays[f"{name}/predicted"] = method_scores.values
            if method_scores.search_steps is not None:
                arrays[f"{name}/search_steps"] = method_scores.search_steps
        if not calibrations:
            return arrays
        # The open world's shortlists must not gain from the list.
        scores = {name: with_shortlist(s, grid, chunk.known) for name, s in scores.items()}
        extended = {
            name: with_shortlist(s, grid, chunk.known, listed) for name, s in scores.items()
        }
        for name, calibration in calibrations.items():
            evidence = [
                calibration.distribution(by_method, grid).given(chunk.known)
                for by_method in (scores, extended)[: 2 if listed else 1]
            ]
            arrays |= prediction_arrays(name, evidence, priors[name], assumptions[name])
        return arrays

    return partial(_predict_shard, predict)


def _make_adapted_predictor(
    model: Bundle, assumed: Assumptions, precision: str, device: str
) -> Callable[[Batch], Result]:
    inference = Inference(model, device, precision)

    def predict(chunk: Batch) -> Arrays:
        return prediction_arrays(
            "adapted", [inference.evidence(chunk)], inference.hole_prior, assumed
        )

    return partial(_predict_shard, predict)


def _predict_shard(predict: Callable[[Batch], Arrays], shard: Batch) -> Result:
    if parts := [Result(predict(chunk)) for chunk in shard.chunks()]:
        return _concatenate(parts)
    # One made-up row gives the shapes of the empty arrays.
    rows, finetuned = shard.inputs, shard.finetuned
    made_up = None if finetuned is None else np.ones((1, finetuned.shape[1]))
    arrays = predict(Batch(np.ones((1, *rows.shape[1:]), rows.dtype), made_up))
    return Result({name: array[:0] for name, array in arrays.items()})


def _concatenate(parts: list[Result]) -> Result:
    names = parts[0].arrays
    return Result({name: np.concatenate([part.arrays[name] for part in parts]) for name in names})
