"""train: reads an outcome study's rows, then cross-validates and fits every method."""

from collections.abc import Mapping
from pathlib import Path

from recombo.core.files import replacing
from recombo.core.journal import Result, pack_results, read_result, unpack_results, write_result
from recombo.core.record import Progress, Record, phase_progress, span_progress
from recombo.data.parquet import read_samples
from recombo.data.schema import Samples
from recombo.data.splitting.outcomes import OUTCOME_SPLITS
from recombo.execution.backend import Backend
from recombo.selection.checks import regressor_names
from recombo.selection.outcomes import (
    Measurements,
    choose_scale,
    cross_validate_outcome,
    fit_regressors,
)
from recombo.study import Study


def read_split(study: Study, repeat: int, split: str) -> Samples:
    return read_samples(study.splits.path(repeat, split))


def has_refit(study: Study) -> bool:
    """Whether the study also fits a model on all the rows."""
    refit = study.settings.train.refit
    return study.settings.split.holdout != "none" if refit == "auto" else refit


def candidates_path(study: Study, name: int | str, outcome: int) -> Path:
    """Where `train` keeps an outcome's fits and folds. `name` is a repeat, or "deploy"."""
    return study.outputs / "train" / f"candidates-{name}-{outcome}"


def write_parts(path: Path, parts: Mapping[str, Mapping[str, Result]]) -> None:
    write_result(path, pack_results({name: pack_results(part) for name, part in parts.items()}))


def read_parts(path: Path) -> dict[str, dict[str, Result]]:
    return {name: unpack_results(part) for name, part in unpack_results(read_result(path)).items()}


def train(study: Study, backend: Backend, progress: Progress) -> Record:
    names, folds = regressor_names(study.settings), study.settings.methods.folds
    models: dict[int | str, tuple[Samples, int]] = {
        repeat: (read_split(study, repeat, "train"), study.seed(repeat)) for repeat in study.repeats
    }
    if has_refit(study):
        others = [read_split(study, 0, split) for split in OUTCOME_SPLITS if split != "train"]
        # The refit is cross-validated too, so that its intervals reflect the extra rows.
        models["deploy"] = Samples.concatenate([models[0][0], *others]), study.seed(0)
    jobs = [(name, outcome) for name in models for outcome in range(models[0][0].inputs.shape[1])]
    with replacing(study.outputs / "train") as folder:
        for number, (name, outcome) in enumerate(jobs):
            rows, seed = models[name]
            data = Measurements.of(rows, outcome, study.settings.data)
            data = choose_scale(data, folds, seed, backend)
            part = phase_progress(progress, number, len(jobs))
            share = folds / (folds + 1)
            out_of_fold = cross_validate_outcome(
                data, names, folds, seed, backend, span_progress(part, 0, share)
            )
            fits = fit_regressors(data, names, seed, backend, span_progress(part, share, 1))
            stored = {kind: predictions.stored() for kind, predictions in out_of_fold.items()}
            scale = {"knee": Result(notes=data.knee)}
            path = folder / candidates_path(study, name, outcome).name
            write_parts(path, {"fits": fits, "out_of_fold": stored, "scale": scale})
    return Record(summary=", ".join(names))
