"""Every method predicts the test inputs, a shard at a time on the actors. No label is read.

A split's predictions are arrays named `<method>/<key>`, with a row for each test row:

- `predicted`: level indices, or else the output image or sequence
- `confidence`, and `best_seen`, `best_hole` and `margin` (see `Grid.best_seen_and_hole`)
- `search_steps`, for the networks
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from recombo.bundle import Bundle
from recombo.calibration import Calibration
from recombo.core.journal import Result
from recombo.core.record import Progress
from recombo.core.results import digest_of, pack_results
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import Projection
from recombo.data.schema import TESTS
from recombo.data.shards import InputShard
from recombo.execution.backend import Backend, Call
from recombo.finetuning.encoder import FEATURE_LAYER
from recombo.methods.ensemble import Ensemble, FittedMethod
from recombo.methods.grid import Grid
from recombo.serving.adapting import (
    EARLY_PASS_ROWS,
    adapt_bundle,
    adaptations_of,
    make_sums_function,
)
from recombo.serving.inference import Inference
from recombo.serving.rows import Batch
from recombo.steps.infer.export import tested_model
from recombo.steps.infer.selection import SelectedRepeat
from recombo.steps.study_data import finetuned_features, network_rows
from recombo.study import Study

Arrays = dict[str, np.ndarray]
TestShards = Mapping[str, list[InputShard]]


def predict_tests(
    study: Study, selected: SelectedRepeat, backend: Backend, progress: Progress
) -> tuple[dict[str, Result], dict[str, Any] | None]:
    """Each test split's predictions, and what adapting to the test inputs found, if it was done."""
    rows = {split: network_rows(study, selected.repeat, [split]) for split in TESTS}
    shards = {split: rows[split].input_shards() for split in TESTS}
    precision = study.settings.infer.precision
    load = partial(_with_finetuned_features, finetuned_features(study, selected.repeat))
    results = _predict_all_methods(selected, shards, load, precision, backend, progress)
    if selected.selection.adaptation is None or study.settings.split.holdout == "none":
        return results, None

    pooled = [shard for split in TESTS for shard in shards[split]]
    row_count = sum(map(len, rows.values()))
    early = pooled[:: max(1, -(-row_count // EARLY_PASS_ROWS))]
    model = tested_model(study, selected)
    model = adapt_bundle(
        model,
        read_batch=lambda is_last: map(load, pooled if is_last else early),
        map_sums=partial(backend.map, Call(make_sums_function, (model, precision))),
        source={"input": "the test inputs", "rows": row_count},
    )
    adapted = backend.map(Call(_make_adapted_predictor, (model, precision)), map(load, pooled))
    for split in TESTS:
        arrays = _concatenate(list(islice(adapted, len(shards[split])))).arrays
        results[split] = Result(results[split].arrays | arrays)
    return results, adaptations_of(model)[-1]


def _with_finetuned_features(store: FeatureStore | None, shard: InputShard) -> Batch:
    if store is None:
        return Batch(shard)
    return Batch(shard, np.asarray(store.rows(shard.read_ids(), [FEATURE_LAYER])))


def _predict_all_methods(
    selected: SelectedRepeat,
    shards: TestShards,
    load: Callable[[InputShard], Batch],
    precision: str,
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
    build = Call(_make_predictor, (fits, calibrations, grid, training.projection, precision))

    # Each shard's result goes into the journal, so that a stopped run does not repeat it.
    digest = digest_of(pack_results({name: fit.result for name, fit in fits.items()}))
    key = (digest, calibrations, training.projection)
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
    grid: Grid,
    projection: Projection | None,
    precision: str,
    device: str,
) -> Callable[[Batch], Result]:
    """Without calibrations, each fit's scores are its output: an image or a sequence."""
    ensemble = Ensemble(fits, grid, projection, device, precision)

    def predict(rows: np.ndarray, finetuned: np.ndarray | None) -> Arrays:
        scores, arrays = ensemble.scores(rows, finetuned), {}
        for name, method_scores in scores.items():
            if not calibrations:
                arrays[f"{name}/predicted"] = method_scores.values
            if method_scores.search_steps is not None:
                arrays[f"{name}/search_steps"] = method_scores.search_steps
        for name, calibration in calibrations.items():
            arrays |= _prediction_arrays(name, calibration.log_probabilities(scores, grid), grid)
        return arrays

    return partial(_predict_shard, predict)


def _make_adapted_predictor(
    model: Bundle, precision: str, device: str
) -> Callable[[Batch], Result]:
    inference = Inference(model, device, precision)

    def predict(rows: np.ndarray, finetuned: np.ndarray | None) -> Arrays:
        log_probabilities = inference.log_probabilities(rows, finetuned)
        return _prediction_arrays("adapted", log_probabilities, inference.ensemble.grid)

    return partial(_predict_shard, predict)


def _prediction_arrays(name: str, log_probabilities: np.ndarray, grid: Grid) -> Arrays:
    prediction = grid.predict(log_probabilities)
    arrays = {"predicted": prediction.levels, "confidence": prediction.confidence}
    if grid.scored.hole_count:
        best_seen, best_hole, margin = grid.best_seen_and_hole(log_probabilities)
        arrays |= {"best_seen": best_seen, "best_hole": best_hole, "margin": margin}
    return {f"{name}/{key}": array for key, array in arrays.items()}


def _predict_shard(predict: Callable[..., Arrays], shard: Batch) -> Result:
    if parts := [Result(predict(*chunk)) for chunk in shard.chunks()]:
        return _concatenate(parts)
    # One made-up row gives the shapes of the empty arrays.
    rows, finetuned = shard.rows.read(), shard.finetuned
    made_up = None if finetuned is None else np.ones((1, finetuned.shape[1]))
    arrays = predict(np.ones((1, *rows.shape[1:]), rows.dtype), made_up)
    return Result({name: array[:0] for name, array in arrays.items()})


def _concatenate(parts: list[Result]) -> Result:
    names = parts[0].arrays
    return Result({name: np.concatenate([part.arrays[name] for part in parts]) for name in names})
