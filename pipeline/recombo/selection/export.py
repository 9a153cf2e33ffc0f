"""Builds the stored model from a selection and its fits."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from recombo.bundle import (
    CONFORMAL_PART,
    EMPTY_CELLS_PART,
    FINETUNED_PART,
    FROZEN_PART,
    PLAUSIBILITY_PART,
    Bundle,
)
from recombo.core.journal import Result
from recombo.core.record import no_progress
from recombo.data.grid import is_among
from recombo.data.kinds import KINDS
from recombo.data.lazy import blocks
from recombo.data.pretrained.store import FeatureStore
from recombo.data.schema import Samples, Schema
from recombo.execution.backend import Backend
from recombo.finetuning.features import FinetunedEncoder
from recombo.imagining.sampler import fit_sampler
from recombo.methods import get_method, staged_methods
from recombo.methods.base import TrainingSet, row_limit
from recombo.methods.ensemble import Ensemble, FittedMethod
from recombo.methods.grid import Grid
from recombo.monitoring.adaptation import Adaptation
from recombo.monitoring.empty_cells import fit_empty_cells
from recombo.monitoring.novelty import fit_novelty
from recombo.selection.choice import Selection
from recombo.selection.cross_validation import FitRequest, fit_method
from recombo.selection.features import Features, subsample, view_inputs

# The values that each part is fitted on, and the fewest and the most rows.
IMAGINING_SAMPLE = (1 << 24, 2000, 20_000)
_NOVELTY_SAMPLE = (1 << 22, 1000, 4000)
# Imagining holds many arrays with a row for each combination, so with more it takes fewer rows.
_MANY_COMBINATIONS = 8000
_CHUNK_ROWS = 1000


def required_fits(selection: Selection) -> dict[str, FittedMethod]:
    """The fits that a stored model needs: the staged, the members and mixed effects."""
    names = [*staged_methods(), *selection.members, *selection.frozen.members]
    if "mixed_effects" in selection.candidates:
        names.append("mixed_effects")
    return {name: selection.candidates[name].fitted for name in names}


def refit(
    selection: Selection, staged: dict[str, FittedMethod], training: TrainingSet, backend: Backend
) -> dict[str, FittedMethod]:
    """`required_fits` with the same options on other rows, which have trained `staged`."""
    names = [name for name in required_fits(selection) if name not in staged]
    calls = [FitRequest(n, selection.candidates[n].options, training).call() for n in names]
    results = zip(names, backend.run(calls, no_progress), strict=True)
    return staged | {name: FittedMethod(name, result) for name, result in results}


def build_bundle(
    selection: Selection,
    fits: Mapping[str, FittedMethod],
    training: TrainingSet,
    features: Features,
    raw_schema: Schema,
    partly_labelled: Samples | None = None,
    finetuned_encoder: FinetunedEncoder | None = None,
) -> Bundle:
    """A model that predicts and adapts. `fits` are the `required_fits`, fitted on `training`."""
    if partly_labelled:
        rows = features.training_set(partly_labelled).rows.sample()
        fits = refit_with_pseudo_labels(selection, fits, training, rows)
    projection, store = features.projection, features.store
    members, parts = [*selection.members, *selection.frozen.members], dict(selection.parts)
    if KINDS[raw_schema.input.kind].has_units and "mixed_effects" in selection.calibrations:
        members.append("mixed_effects")
        (inverse_temperature,) = selection.calibrations["mixed_effects"].on_holes
        parts[EMPTY_CELLS_PART] = Result(notes={"inverse_temperature": inverse_temperature})
    bundle = replace(
        Bundle.of_fits(fits, members, training.rows),
        schema=raw_schema,
        method=selection.name,
        calibration=selection.calibration,
        encoder=store.encoder if store and projection and projection.view.layers else None,
        projection=projection,
        validation=selection.validation,
    )
    if selection.name in selection.conformal:
        parts[CONFORMAL_PART] = Result(selection.conformal[selection.name].scores)
    if selection.plausibility:
        parts[PLAUSIBILITY_PART] = selection.plausibility.stored()
    if selection.adaptation:
        fit = fits["mixed_effects"].result
        parts["adaptation"] = Adaptation.of(fit, bundle.grid, selection.adaptation).stored()
    if selection.frozen_name:
        assert finetuned_encoder is not None
        frozen = {
            "method": selection.frozen_name,
            "calibration": vars(selection.frozen.calibration),
        }
        parts[FINETUNED_PART] = finetuned_encoder.stored()
        parts[FROZEN_PART] = Result(selection.conformal[selection.frozen_name].scores, frozen)
    return replace(bundle, parts=parts)


def add_imagining_and_novelty(bundle: Bundle, raw: Samples, store: FeatureStore | None) -> Bundle:
    """Fits both on the raw training rows. A model of images or sequences has neither."""
    if bundle.projection is None:
        return bundle
    layers = bundle.projection.view.layers
    widths = {layer: store.rows([], [layer]).shape[1] for layer in layers} if store else {}
    values, *row_limits = IMAGINING_SAMPLE
    if len(bundle.training_combinations) > _MANY_COMBINATIONS:
        values //= 4
    rows = unprojected_sample(raw, bundle, store, values, *row_limits)
    parts = {**bundle.parts, "imagination": fit_sampler(bundle, rows, widths)}
    rows = unprojected_sample(raw, bundle, store, *_NOVELTY_SAMPLE)
    if EMPTY_CELLS_PART in parts:
        parts[EMPTY_CELLS_PART] = fit_empty_cells(rows.inputs, **parts[EMPTY_CELLS_PART].notes)
    if novelty := fit_novelty(rows, bundle.projection):
        parts["novelty"] = novelty
    return replace(bundle, parts=parts)


def unprojected_sample(
    raw: Samples,
    bundle: Bundle,
    store: FeatureStore | None,
    values: int,
    min_rows: int,
    max_rows: int,
) -> Samples:
    """Rows as the model's projection reads them, in memory: as many as hold so many `values`."""
    assert bundle.projection is not None
    rows = replace(raw, inputs=view_inputs(raw, bundle.projection.view, store))
    count = int(np.clip(values // math.prod(rows.inputs.shape[1:]), min_rows, max_rows))
    return rows.take(subsample(rows.labels, count)).sample()


def refit_with_pseudo_labels(
    selection: Selection,
    fits: Mapping[str, FittedMethod],
    training: TrainingSet,
    partly_labelled: Samples,
) -> dict[str, FittedMethod]:
    """`fits`, with those that need no network fitted again on these rows too.

    A row that seems to be of a hole is left out, so that a guess never makes a hole count as seen.
    """
    selection = selection.frozen
    if selection.calibration is None:
        return dict(fits)
    grid = Grid.of(training.rows)
    rows = partly_labelled.subsample(row_limit(grid.levels))
    ensemble = Ensemble({name: fits[name] for name in selection.members}, grid, training.projection)
    completed = []
    chunks = zip(blocks(rows.inputs, _CHUNK_ROWS), blocks(rows.labels, _CHUNK_ROWS), strict=True)
    for inputs, known in chunks:
        # A missing label is −1, as a level that is not given is.
        distribution = selection.calibration.distribution(ensemble.scores(inputs), grid, known)
        completed.append(distribution.most_probable(len(grid.levels)))
    labels = np.concatenate(completed)
    rows = replace(rows, labels=labels).take(is_among(labels, grid.trained))
    enlarged = TrainingSet(Samples.concatenate([training.sample(), rows]), training.projection)
    refitted = dict(fits)
    for name, fit in fits.items():
        method = get_method(fit.method)
        if not (method.is_network or method.reads_finetuned):
            options = selection.candidates[name].options
            refitted[name] = replace(fit, result=fit_method(fit.method, options, enlarged, "cpu"))
    return refitted
