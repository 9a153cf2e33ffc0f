"""project: chooses the features that all methods share, and computes them for each split."""

from dataclasses import replace
from functools import partial
from typing import Any

from recombo.core.files import file_hash
from recombo.core.progress import Progress, Record
from recombo.core.settings import Settings
from recombo.data.pretrained.store import FeatureStore
from recombo.data.projection import View, candidate_views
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
    holdouts = [features.holdout({name: raw_rows(study, repeat, [name]) for name in PARTS})]
    if settings.is_cross_validated:
        holdouts += features.folds(training, settings.methods.folds, seed)
    save_holdouts(study, repeat, holdouts)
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
    fold_count, best, tried = max(settings.methods.folds, _MIN_FOLDS), views[0], []
    if len(views) > 1:
        work = {}
        for view in views:
            # A worker may have no access to the store, so it is sent the view's inputs.
            viewed = replace(rows, inputs=view_inputs(rows, view, store)).sample()
            work[view] = partial(_score_view, viewed, view, fold_count, seed)
        scores = side_by_side(backend, work)
        best = max(views, key=lambda view: balanced_accuracy(**scores[view]))
        tried = [{"view": str(view), **scores[view]} for view in views]
    is_projected = networks_read_features(settings, rows.schema.input, best)
    return FeatureSpace(fit_projection(rows, best, store), store, is_projected), tried


def _score_view(rows: Samples, view: View, fold_count: int, seed: int) -> Accuracies:
    features = FeatureSpace(fit_projection(rows, view, None), is_projected=True)
    folds = features.folds(rows, fold_count, seed)
    results = [score_fold(METHODS[_METHOD], _METHOD, fold, "cpu") for fold in folds]
    return validation_scores([_METHOD], results, is_gated=True)
