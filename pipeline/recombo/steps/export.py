"""Builds the stored model from a selection and its fits, and lists the holes of its data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from scipy.special import stdtrit

from recombo.core.files import replacing, write_text
from recombo.data.grid import combination_ids, is_among
from recombo.data.holes import Possible, find_holes
from recombo.data.kinds import KINDS
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import JOINT_LAYER
from recombo.data.schema import PARTLY_LABELLED, Samples, Schema
from recombo.data.study import Study
from recombo.methods.base import Ensemble, Fits, TrainingSet, row_limit, with_all_variants
from recombo.methods.grid import Grid
from recombo.methods.mixed_effects import MixedEffects
from recombo.methods.networks import SLOTS
from recombo.model.files import save_model
from recombo.model.hole_prior import HolePrior
from recombo.model.imagining.sampler import fit_sampler
from recombo.model.inference import Batch
from recombo.model.model import Fallback, Model
from recombo.model.shifts.adaptation import Adaptation
from recombo.model.shifts.empty_cells import EmptyCellStatistics
from recombo.model.shifts.novelty import fit_novelty
from recombo.steps.context import (
    all_splits,
    final_splits,
    load_features,
    load_possible,
    raw_rows,
    subsample,
    training_set,
    view_inputs,
)
from recombo.steps.selection import Selection
from recombo.training.backend import Backend, side_by_side

# The values that each part is fitted on, and the fewest and the most rows.
IMAGINING_SAMPLE = (1 << 24, 2000, 20_000)
_NOVELTY_SAMPLE = (1 << 22, 1000, 4000)
# Imagining holds many arrays with a row for each combination, so with more it takes fewer rows.
_MANY_COMBINATIONS = 8000
_COVERAGE = 0.9
_MIN_COMBINATIONS = 3
# Real holes are no random draw of the grid, so this much uncertainty about their mean remains.
_SYSTEMATIC_DEVIATION = 0.025
# All holes share one fitted model, so their errors average out less than independent ones would.
_MEAN_VARIANCE_INFLATION = 2.0
_ESTIMATES = ("expected", "low", "high")
# The number of `rows` and the `accuracy` of each combination that a fold left out.
LeftOut = dict[str, list[float]]


def required_fits(selection: Selection) -> Fits:
    """The members, mixed effects for adapting, and any g, h and f, for the slots."""
    names = [SLOTS, *selection.members, *selection.frozen.members, "mixed_effects"]
    return {name: selection.candidates[name].fit for name in names if name in selection.candidates}


def export(study: Study, name: str, model: Model | None) -> None:
    """Writes outputs/model or outputs/deploy. DVC needs the folder even where there is no model."""
    if not study.is_evaluated:
        study.save(name, model)
        return
    with replacing(study.outputs / name) as folder:
        if model:
            save_model(folder, model)
        else:
            write_text(
                folder / "README.txt", "Set train.refit: true to fit a model on all the data.\n"
            )


def build_model(study: Study, repeat: int, name: str, selection: Selection, fits: Fits) -> Model:
    """The "model" of the training rows, or the "deploy" one of all, from their `required_fits`."""
    features, schema = load_features(study, repeat), study.splits.schema()
    training = training_set(study, repeat, _splits_of(study, name))
    # Rows that lack a label could be of any combination, so no model that is tested may see them.
    is_untested = name == "deploy" or study.settings.split.holdout == "none"
    if is_untested and study.splits.has(repeat, PARTLY_LABELLED):
        rows = features.training_set(study.splits.read(repeat, [PARTLY_LABELLED])).rows.sample()
        fits = refit_with_pseudo_labels(selection, fits, training, rows, features.store)
    grid, projection, store = Grid.of(training.rows), features.projection, features.store
    adaptation = None
    if config := selection.adaptation:
        adaptation = Adaptation.of(cast(MixedEffects, fits["mixed_effects"]), grid, config)
    kept = [SLOTS, *selection.members, *selection.frozen.members]
    if _handles_empty_cells(schema, selection):
        kept.append("mixed_effects")
    model = Model(
        schema,
        study.settings.target,
        grid.trained,
        selection.name,
        {key: fits[key] for key in kept if key in fits},
        selection.calibration,
        selection.validation,
        encoder=store.encoder if store and projection and projection.view.layers else None,
        projection=projection,
        is_projected=features.is_projected,
        unseen_share=study.settings.predict.unseen_share,
        plausibility=selection.plausibility,
        conformal=selection.conformal.get(selection.name),
        drift=selection.drift,
        new_levels=selection.new_levels,
        adaptation=adaptation,
    )
    if frozen_name := selection.frozen_name:
        fallback = Fallback(
            frozen_name, selection.calibrations[frozen_name], selection.conformal[frozen_name]
        )
        encoder = study.load(f"finetune/{repeat}/{name}/encoder")
        model = replace(model, finetuned=encoder, fallback=fallback)
    return model


def _splits_of(study: Study, name: str) -> Sequence[str]:
    return all_splits(study) if name == "deploy" else final_splits(study)


def _handles_empty_cells(schema: Schema, selection: Selection) -> bool:
    return KINDS[schema.input.kind].has_units and "mixed_effects" in selection.calibrations


def complete_model(
    study: Study, name: str, selection: Selection, fits: Fits, backend: Backend
) -> Model:
    """The first repeat's `build_model`, with what is fitted on raw rows: imagining and novelty."""
    model = build_model(study, 0, name, selection, fits).with_possible(load_possible(study))
    # A model of images or sequences has neither.
    if (projection := model.projection) is None:
        return model
    raw, store = raw_rows(study, 0, _splits_of(study, name)).sample(), load_features(study, 0).store
    widths = {k: store.rows([], [k]).shape[1] for k in projection.view.layers} if store else {}
    values, *row_limits = IMAGINING_SAMPLE
    if len(model.training_combinations) > _MANY_COMBINATIONS:
        values //= 4
    imagining = unprojected_sample(raw, model, store, values, *row_limits)
    rows = unprojected_sample(raw, model, store, *_NOVELTY_SAMPLE)
    work: dict[str, Any] = {
        "sampler": partial(fit_sampler, model, imagining),
        "novelty": partial(fit_novelty, rows, projection),
    }
    if _handles_empty_cells(model.schema, selection):
        (inverse_temperature,) = selection.calibrations["mixed_effects"].on_holes
        model = replace(model, empty_cells=EmptyCellStatistics.of(rows.inputs, inverse_temperature))
    return replace(model, layer_widths=widths, **side_by_side(backend, work))


def unprojected_sample(
    raw: Samples,
    model: Model,
    store: FeatureStore | None,
    values: int,
    min_rows: int,
    max_rows: int,
) -> Samples:
    """Rows as the model's projection reads them, in memory: as many as hold this many `values`."""
    assert model.projection is not None
    rows = replace(raw, inputs=view_inputs(raw, model.projection.view, store))
    count = int(np.clip(values // math.prod(rows.inputs.shape[1:]), min_rows, max_rows))
    return rows.take(subsample(rows.labels, count)).sample()


def refit_with_pseudo_labels(
    selection: Selection,
    fits: Fits,
    training: TrainingSet,
    partly_labelled: Samples,
    store: FeatureStore | None = None,
) -> Fits:
    """`fits`, with those that need no network fitted again on these rows too.

    A row that seems to be of a hole is left out, so that a guess never makes a hole count as seen.
    """
    selection = selection.frozen
    if selection.calibration is None:
        return dict(fits)
    grid = Grid.of(training.rows)
    rows = partly_labelled.subsample(row_limit(grid.levels))
    ensemble = Ensemble(with_all_variants(fits, selection.members), grid, training.projection)
    joint = store.rows(rows.ids, [JOINT_LAYER]) if store and rows.schema.prompt else None
    completed = []
    # A missing label is −1, as a level that is not given is.
    for chunk in Batch(rows.inputs, known=rows.labels, unprojected=joint).chunks():
        scores = ensemble.scores(chunk.inputs, unprojected=chunk.unprojected)
        distribution = selection.calibration.distribution(scores, grid, chunk.known)
        completed.append(distribution.most_probable(len(grid.levels)))
    labels = np.concatenate(completed)
    rows = replace(rows, labels=labels).take(is_among(labels, grid.trained))
    enlarged = TrainingSet(Samples.concatenate([training.sample(), rows]), training.projection)
    return {
        name: fit if fit.runs_on == "gpu" or fit.reads == "finetuned" else fit.fit(enlarged, "cpu")
        for name, fit in fits.items()
    }


def left_out_accuracies(selection: Selection, possible: Possible | None) -> LeftOut:
    """`possible` must include the combinations of training."""
    left_out: LeftOut = {"rows": [], "accuracy": []}
    is_gated = bool(selection.calibration and selection.calibration.gate)
    for labels, distribution in selection.out_of_fold:
        grid, is_unseen = distribution.grid, ~distribution.grid.has_seen(labels)
        prior = HolePrior(grid, selection.plausibility, is_gated)
        predicted = prior.apply(distribution.given_labels(labels), possible).most_probable()
        ids = combination_ids(labels[is_unseen, : len(grid.crossed.levels)])
        counts, is_correct = np.bincount(ids), grid.is_correct(predicted, labels)[is_unseen]
        left_out["rows"] += counts.tolist()
        left_out["accuracy"] += (np.bincount(ids, is_correct) / counts).tolist()
    return left_out


def forecast(left_out: LeftOut, hole_count: int) -> dict[str, float | None]:
    """The expected mean accuracy of this many holes, with Student's prediction interval."""
    rows, accuracy = np.array(left_out["rows"]), np.array(left_out["accuracy"])
    if len(rows) < _MIN_COMBINATIONS or not hole_count:
        return dict.fromkeys(_ESTIMATES)
    # The second term keeps perfect scores on a few rows from giving a variance of zero.
    mean, observed = accuracy.mean(), accuracy.var(ddof=1) + 0.25 / rows.sum()
    between_holes = max(observed - (mean * (1 - mean) / rows).mean(), observed / 2)
    of_mean = observed / len(rows) + _SYSTEMATIC_DEVIATION**2
    deviation = np.sqrt(_MEAN_VARIANCE_INFLATION * of_mean + between_holes / hole_count)
    offsets = stdtrit(len(rows) - 1, (1 + _COVERAGE) / 2) * np.array([0, -1, 1])
    return dict(zip(_ESTIMATES, (mean + deviation * offsets).clip(0, 1).tolist(), strict=True))


def assess_holes(study: Study, selection: Selection, left_out: LeftOut) -> dict[str, Any]:
    """Lists the missing combinations with their expected accuracy, for holes.json."""
    # A built-in task has a full grid, and sequences have none.
    if not study.settings.data.path:
        return {"count": 0, "holes": []}
    rows, possible = raw_rows(study, 0, all_splits(study)), load_possible(study)
    full_grid = Grid.of(rows)
    grid, log_weights = full_grid.crossed, None
    if selection.plausibility and not possible and grid.levels == full_grid.levels:
        log_weights = HolePrior(full_grid, selection.plausibility, True).log_weights
    allowed = possible and possible.including(full_grid.trained).of_first(len(grid.levels))
    holes = find_holes(
        grid.trained, grid.levels, grid.unordered, allowed, log_weights, bool(rows.schema.prompt)
    )
    if not holes.count:
        return {"count": 0, "holes": []}
    columns = zip(grid.trained.T, holes.combinations.T, grid.levels, strict=True)
    filled = np.min([np.bincount(known, minlength=n)[levels] for known, levels, n in columns], 0)
    listed = []
    # Holes that no model can reach come first, and then those of the level with the fewest cells.
    for rank, index in enumerate(np.lexsort([filled, holes.is_reachable]), 1):
        levels, is_reachable = holes.combinations[index], bool(holes.is_reachable[index])
        hole = {"levels": levels.tolist(), "names": rows.schema.crossed.names_of(levels)}
        hole |= {"collect_rank": rank, "reachable": is_reachable}
        if log_weights:
            hole["plausibility"] = float(np.exp(log_weights(levels)))
        # No fold leaves out a whole level, so none shows how a name alone does.
        is_validated = is_reachable and not grid.has_untrained_level(levels)
        listed.append(hole | forecast(left_out, int(is_validated)))
    return {
        "count": holes.count,
        "prior": "possible" if possible else "learnt" if log_weights else "uniform",
        **forecast(left_out, holes.count - holes.unreachable_count),
        "tried": len(left_out["rows"]),
        "unreachable": holes.unreachable_count,
        "holes": listed,
    }
