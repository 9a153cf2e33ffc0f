"""Every method predicts the test inputs, a shard at a time on the actors.

No label is used but those of `data.known`.

A split's predictions have these arrays for each method, with a row for each test row:

- `predicted`: level indices, or else the output image or sequence
- `confidence`
- `best_seen`, `best_hole` and `margin` (see `Distribution.best_seen_and_hole`) over the whole grid,
  and the same with `closed_` before them over the combinations that are listed
- `search_steps`, the gradient steps of `slots`
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np

from recombo.core.progress import Progress
from recombo.core.serialization import Arrays, Storable, digest_of
from recombo.data.holes import Possible
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import JOINT_LAYER, Projection
from recombo.data.schema import TESTS
from recombo.data.shards import InputShard
from recombo.data.study import Study
from recombo.methods.base import Ensemble, Fits, TrainingContext, with_all_variants
from recombo.methods.grid import Grid
from recombo.methods.networks import ENCODER_ONLY, SLOTS, Slots
from recombo.methods.scores import with_shortlist
from recombo.model.adapting import EARLY_PASS_ROWS, adapt_to_holes, apply_changes, make_scorer
from recombo.model.calibration import Calibration
from recombo.model.distribution import Distribution, keep_factors
from recombo.model.hole_prior import HolePrior, Plausibility
from recombo.model.inference import Batch, Inference
from recombo.model.model import Model
from recombo.steps.context import load_possible, network_rows
from recombo.steps.export import build_model, required_fits
from recombo.steps.selection import Selection
from recombo.training.backend import Backend, Call
from recombo.training.finetuning.features import FEATURE_LAYER

Predictions = dict[str, Arrays]


@dataclass(frozen=True)
class Assumptions(Storable):
    """What a method is told about the test rows, beside that half are of holes."""

    # The combinations of the closed world, or None if that is the whole grid.
    listed: Possible | None
    # Whether the predictions are restricted to those, and not only the closed world's scores.
    is_told: bool
    plausibility: Plausibility | None = None


def study_assumptions(study: Study, repeat: int, selection: Selection, grid: Grid) -> Assumptions:
    possible, plausibility = load_possible(study), selection.plausibility
    if possible:
        return Assumptions(possible.including(grid.trained), True, plausibility)
    cells = [cell["levels"] for cell in study.splits.facts()[repeat].get("cells", [])]
    listed = None
    if cells and len(cells) < grid.unordered.grid_size(grid.crossed.levels):
        listed = Possible(tuple(range(len(cells[0]))), np.array(cells)).including(grid.trained)
    return Assumptions(listed, False, plausibility)


def prediction_arrays(
    evidence: list[Distribution], prior: HolePrior, assumed: Assumptions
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
    # Every method's arrays are held for all the test rows, so level indices are kept small.
    return {key: a.astype(np.int16) if a.dtype.kind == "i" else a for key, a in arrays.items()}


def predict_tests(
    study: Study,
    repeat: int,
    context: TrainingContext,
    selection: Selection,
    ablations: Mapping[str, Slots],
    backend: Backend,
    progress: Progress,
) -> dict[str, Any] | None:
    """Saves each test split's predictions. Returns what adapting to them found, if it was done."""
    rows = {split: network_rows(study, repeat, [split]) for split in TESTS}
    shards = [(split, shard) for split in TESTS for shard in rows[split].input_shards()]
    precision, grid = study.settings.infer.precision, Grid.of(context.training.rows)
    folder = study.outputs / f"finetune/{repeat}/model"
    joint = FeatureStore(study.outputs / "embed") if context.training.rows.schema.prompt else None
    load = partial(_as_batch, FeatureStore(folder) if folder.exists() else None, joint, grid)
    assumed = study_assumptions(study, repeat, selection, grid)
    arguments = (
        *_all_methods(context, selection, ablations, assumed),
        grid,
        context.training.projection,
    )
    # Each shard's result goes into the journal, so that a stopped run does not repeat it.
    key = digest_of(arguments)
    files = {item: backend.journal.entry_location("shard", key, item, precision) for item in shards}
    results = {item: file.load() for item, file in files.items()}
    missing = [item for item in shards if results[item] is None]
    build = Call(_make_predictor, (*arguments, precision))
    for number, result in enumerate(backend.map(build, (load(shard) for _, shard in missing))):
        results[missing[number]] = result
        files[missing[number]].save(result)
        progress(number + 1, len(missing))

    record = None
    if selection.adaptation and study.settings.split.holdout != "none":
        pooled, row_count = [shard for _, shard in shards], sum(map(len, rows.values()))
        early = pooled[:: max(1, -(-row_count // EARLY_PASS_ROWS))]
        model = build_model(study, repeat, "model", selection, required_fits(selection))
        score = partial(backend.map, Call(make_scorer, (model, precision)))
        sample = list(chain.from_iterable(score(map(load, early))))
        batch = sample if early == pooled else chain.from_iterable(score(map(load, pooled)))
        change = adapt_to_holes(model, sample, batch)
        model = apply_changes(model, [change], {"input": "the test inputs", "rows": row_count})
        build = Call(_make_adapted_predictor, (model, assumed, precision))
        record = model.adaptations[-1]
        for item, result in zip(shards, backend.map(build, map(load, pooled)), strict=True):
            results[item] |= result
    for split in TESTS:
        parts = [results[item] for item in shards if item[0] == split]
        study.save(f"infer/predictions-{repeat}-{split}", _concatenate(parts))
    return record


def _as_batch(
    finetuned: FeatureStore | None, joint: FeatureStore | None, grid: Grid, shard: InputShard
) -> Batch:
    def read(store: FeatureStore | None, layer: str) -> np.ndarray | None:
        return np.asarray(store.rows(shard.read_ids(), [layer])) if store else None

    known = keep_factors(shard.read_labels(), grid.known_factors) if grid.known else None
    return Batch(shard, read(finetuned, FEATURE_LAYER), known, unprojected=read(joint, JOINT_LAYER))


def _all_methods(
    context: TrainingContext,
    selection: Selection,
    ablations: Mapping[str, Slots],
    assumed: Assumptions,
) -> tuple[Fits, dict[str, Calibration], dict[str, Assumptions]]:
    """Every fit to test, and the calibration and the assumptions of every result."""
    fits = with_all_variants({name: c.fit for name, c in selection.candidates.items()})
    for name, fit in ablations.items():
        fits |= with_all_variants({name: fit}, fit.members(name))
    calibrations = {}
    if context.planner.target.predicts_levels:
        calibrations = {name: Calibration.identity(name) for name in fits} | selection.calibrations
        # An ablation has no folds of its own, and is calibrated as the whole method is.
        # The gate of the exact search reads the memory, so one without that takes g's.
        has_memory = cast(Slots, fits[SLOTS]).memory is not None
        for name, fit in ablations.items():
            source = ENCODER_ONLY if has_memory and not fit.memory else SLOTS
            calibrations[name] = replace(calibrations[source], members=fit.members(name))
    # Methods without a gate stand for ordinary practice, which knows of no prior over the holes.
    ordinary = replace(assumed, plausibility=None)
    # The plausibility was fitted to the selected model, and suits the others if that has a gate.
    gated = assumed if selection.calibration and selection.calibration.gate else ordinary
    assumptions = {name: gated if c.gate else ordinary for name, c in calibrations.items()}
    assumptions[selection.name] = assumed
    return fits, calibrations, assumptions


def _make_predictor(
    fits: Fits,
    calibrations: dict[str, Calibration],
    assumptions: dict[str, Assumptions],
    grid: Grid,
    projection: Projection | None,
    precision: str,
    device: str,
) -> Callable[[Batch], Predictions]:
    """Without calibrations, each fit's scores are its output: an image or a sequence."""
    ensemble = Ensemble(fits, grid, projection, device, precision)
    priors = {
        name: HolePrior(grid, assumptions[name].plausibility, calibration.gate is not None)
        for name, calibration in calibrations.items()
    }
    listed = next(iter(assumptions.values())).listed

    def predict(chunk: Batch) -> Predictions:
        scores = ensemble.scores(chunk.inputs, chunk.finetuned, chunk.unprojected)
        arrays: Predictions = {name: {} for name in [*scores, *calibrations]}
        for name, method_scores in scores.items():
            if not calibrations:
                arrays[name]["predicted"] = method_scores.values
            if name == SLOTS:
                steps = method_scores.search_steps
                no_steps = np.zeros(len(chunk.inputs), np.int32)
                arrays[name]["search_steps"] = no_steps if steps is None else steps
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
            arrays[name] |= prediction_arrays(evidence, priors[name], assumptions[name])
        return arrays

    return partial(_predict_shard, predict)


def _make_adapted_predictor(
    model: Model, assumed: Assumptions, precision: str, device: str
) -> Callable[[Batch], Predictions]:
    inference = Inference(model, device, precision)

    def predict(chunk: Batch) -> Predictions:
        return {
            "adapted": prediction_arrays([inference.evidence(chunk)], inference.hole_prior, assumed)
        }

    return partial(_predict_shard, predict)


def _predict_shard(predict: Callable[[Batch], Predictions], shard: Batch) -> Predictions:
    if parts := [predict(chunk) for chunk in shard.chunks()]:
        return _concatenate(parts)
    # One made-up row gives the shapes of the empty arrays.
    columns = vars(replace(shard, rows=shard.inputs, known=None)).values()
    arrays = predict(
        Batch(*(None if c is None else np.ones((1, *c.shape[1:]), c.dtype) for c in columns))
    )
    return {name: {key: a[:0] for key, a in method.items()} for name, method in arrays.items()}


def _concatenate(parts: list[Predictions]) -> Predictions:
    return {
        name: {key: np.concatenate([part[name][key] for part in parts]) for key in arrays}
        for name, arrays in parts[0].items()
    }
