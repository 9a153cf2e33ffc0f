"""project: chooses the features that all methods share, and computes them for each split."""

from dataclasses import replace
from functools import partial
from typing import Any

from recombo.core.files import file_hash
from recombo.core.progress import Progress, Record
from recombo.core.settings import Settings
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import Projection, View, candidate_views
from recombo.data.schema import Samples
from recombo.data.study import Study
from recombo.methods import METHODS
from recombo.steps.calibrating import Accuracies, validation_scores
from recombo.steps.context import (
    PARTS,
    FeatureSpace,
    all_splits,
    final_splits,
    fit_projection,
    fold_parts,
    networks_read_features,
    project_rows,
    raw_rows,
    save_holdouts,
    subsample,
    view_inputs,
)
from recombo.steps.validation import score_fold
from recombo.training.backend import Backend, side_by_side
from recombo.training.search_tuning import balanced_accuracy
from recombo.training.targets import TARGETS

_METHOD = "mixed_effects"
_MAX_ROWS = 8000
# With fewer, a fold's gate is fitted on too few combinations to tell the views apart.
_MIN_FOLDS = 4


def project(study: Study, backend: Backend, progress: Progress) -> Record:
    choices = []
    for repeat in study.repeats:
        progress(repeat, len(study.repeats))
        if choice := _project_repeat(study, repeat, backend):
            choices.append(choice)
    study.save("project/choices.json", choices)
    if study.settings.cluster.storage:
        _remove_stale_copies(study)
    return Record(
        "; ".join(choice["view"] for choice in choices) or "nothing to project",
        params={f"repeat{r}.view": choice["view"] for r, choice in enumerate(choices)},
    )


def _project_repeat(study: Study, repeat: int, backend: Backend) -> dict[str, Any] | None:
    settings, seed = study.settings, study.seed(repeat)
    store = FeatureStore(study.outputs / "embed")
    training = raw_rows(study, repeat, final_splits(study))
    features, tried = choose_features(settings, training.sample(), store, seed, backend)
    splits = [{name: raw_rows(study, repeat, [name]) for name in PARTS}]
    if settings.is_cross_validated:
        splits += fold_parts(training, settings.methods.folds, seed)
    save_holdouts(study, repeat, features.holdouts(splits, backend))

    if (projection := features.projection) is None:
        return None
    study.save(f"project/projection-{repeat}", projection)
    for split in all_splits(study) if features.is_projected else ():
        parts = study.splits.parts(repeat, split)
        study.projected.write(repeat, split, (project_rows(p, projection, store) for p in parts))
    return {"view": str(projection.view), "tried": tried}


def _remove_stale_copies(study: Study) -> None:
    """The shared storage keeps copies of splits under their hashes."""
    hashes = set(map(file_hash, study.projected.folder.rglob("*.parquet")))
    for repeat in study.repeats:
        hashes.update(raw_rows(study, repeat, all_splits(study)).hashes)
    (study.storage / "splits").keep_only({f"{digest}.parquet" for digest in hashes})


def choose_features(
    settings: Settings, training: Samples, store: FeatureStore | None, seed: int, backend: Backend
) -> tuple[FeatureSpace, list[dict[str, Any]]]:
    """Cross-validates one quick method on each view. Returns the best, and the scores of all."""
    if not TARGETS[settings.target].predicts_levels:
        return FeatureSpace(None), []
    rows = training.take(subsample(training.labels, _MAX_ROWS)).sample()
    layers = store.layers if store and not settings.needs_raw_inputs else []
    views = candidate_views(rows.schema.input, layers, bool(rows.schema.prompt))
    if len(views) == 1:
        projection, tried = fit_projection(rows, views[0], store), []
    else:
        work, fold_count = {}, max(settings.methods.folds, _MIN_FOLDS)
        for view in views:
            # A worker may have no access to the store, so it is sent the view's inputs.
            viewed = replace(rows, inputs=view_inputs(rows, view, store)).sample()
            work[view] = partial(_score_view, viewed, view, fold_count, seed)
        results = side_by_side(backend, work).values()
        projection = max(results, key=lambda result: balanced_accuracy(**result[1]))[0]
        tried = [{"view": str(fit.view), **scores} for fit, scores in results]
    is_projected = networks_read_features(settings, rows.schema.input, projection.view)
    return FeatureSpace(projection, store, is_projected), tried


def _score_view(rows: Samples, view: View, count: int, seed: int) -> tuple[Projection, Accuracies]:
    projection = fit_projection(rows, view, None)
    folds = FeatureSpace(projection, is_projected=True).holdouts(fold_parts(rows, count, seed))
    results = [score_fold(METHODS[_METHOD], _METHOD, fold, "cpu") for fold in folds]
    return projection, validation_scores([_METHOD], results, is_gated=True)
