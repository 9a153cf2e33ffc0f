"""project: chooses the features that all methods share, and computes them for each split."""

from pathlib import Path
from typing import Any

from recombo.core.files import file_hash, replacing, write_json
from recombo.core.journal import write_result
from recombo.core.record import Progress, Record
from recombo.data.parquet import group_sizes, read_samples, write_parts
from recombo.data.pretrained.store import FeatureStore
from recombo.data.shards import SplitStore
from recombo.execution.backend import Backend
from recombo.selection.features import PARTS, is_cross_validated, project_rows
from recombo.selection.views import select_features
from recombo.steps.study_data import (
    TUNING_SPLIT,
    all_splits,
    final_splits,
    raw_rows,
    save_holdouts,
)
from recombo.study import Study


def project(study: Study, backend: Backend, progress: Progress) -> Record:
    choices = []
    with replacing(study.outputs / "project") as folder:
        for repeat in study.repeats:
            progress(repeat, len(study.repeats))
            if choice := _project_repeat(study, repeat, folder):
                choices.append(choice)
        write_json(folder / "choices.json", choices)
    if study.settings.cluster.storage:
        _remove_stale_copies(study)
    return Record(
        "; ".join(choice["view"] for choice in choices) or "nothing to project",
        params={f"repeat{r}.view": choice["view"] for r, choice in enumerate(choices)},
    )


def _project_repeat(study: Study, repeat: int, folder: Path) -> dict[str, Any] | None:
    settings, seed = study.settings, study.seed(repeat)
    store = FeatureStore(study.outputs / "embed")
    training = raw_rows(study, repeat, final_splits(study))
    features, tried = select_features(settings, training.sample(), store, seed)
    parts = {name: raw_rows(study, repeat, [name]) for name in PARTS}
    holdouts = {TUNING_SPLIT: features.holdout(parts)}
    if is_cross_validated(settings):
        folds = features.folds(training, settings.methods.folds, seed)
        holdouts |= {str(number): fold for number, fold in enumerate(folds)}
    save_holdouts(folder, repeat, holdouts)
    if (projection := features.projection) is None:
        return None
    write_result(folder / f"projection-{repeat}", projection.stored())
    for split in all_splits(study) if features.is_projected else ():
        # A row group at a time, since a split may not fit in memory.
        path = study.splits.path(repeat, split)
        groups = (read_samples(path, [number]) for number in range(len(group_sizes(path))))
        projected = (project_rows(rows, projection, store) for rows in groups)
        write_parts(SplitStore(folder).path(repeat, split), projected)
    return {"view": str(projection.view), "tried": tried}


def _remove_stale_copies(study: Study) -> None:
    """The shared storage keeps copies of splits under their hashes."""
    hashes = set(map(file_hash, (study.outputs / "project").rglob("*.parquet")))
    for repeat in study.repeats:
        hashes.update(raw_rows(study, repeat, all_splits(study)).hashes)
    (study.storage / "splits").keep_only({f"{digest}.parquet" for digest in hashes})
