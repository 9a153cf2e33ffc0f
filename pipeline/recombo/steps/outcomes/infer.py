"""infer: selects and stores the model, and predicts the test rows and the holes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from recombo.core.files import replacing, write_json, write_text
from recombo.core.journal import Result
from recombo.core.record import Progress, Record
from recombo.data.design import Design
from recombo.data.loading.possible import read_possible_for_outcomes
from recombo.data.schema import Samples
from recombo.data.splitting.outcomes import OUTCOME_SPLITS, PENDING
from recombo.execution.backend import Backend
from recombo.methods.regressors import get_regressor
from recombo.outcomes.bundle import MEASURED_LEVELS, OutcomeBundle, OutcomeFit, save_outcome_bundle
from recombo.outcomes.model import OutcomeModel
from recombo.outcomes.overview import outcome_overview
from recombo.outcomes.suggest import unmeasured_combinations
from recombo.selection.choice import JOINED
from recombo.selection.outcomes import (
    Measurements,
    OutcomeSelection,
    OutOfFold,
    build_outcome_fit,
    select_storable,
)
from recombo.steps.outcomes.train import (
    candidates_path,
    has_refit,
    read_parts,
    read_split,
    write_parts,
)
from recombo.study import Study

_JOINED_DESCRIPTION = "A weighted average of the built-in methods, with weights from validation."


@dataclass(frozen=True)
class _Selected:
    """One outcome's selection. `fit` holds every method, so that all can be tested."""

    selection: OutcomeSelection
    fit: OutcomeFit
    validation_rows: OutOfFold

    @property
    def stored_fit(self) -> OutcomeFit:
        return replace(
            self.fit, fits={name: self.fit.fits[name] for name in self.selection.required}
        )


def infer(study: Study, backend: Backend, progress: Progress) -> Record:
    splits = {split: read_split(study, 0, split) for split in OUTCOME_SPLITS}
    all_rows = Samples.concatenate(list(splits.values()))
    design, possible = Design(all_rows.schema), None
    if path := study.possible_path:
        design, possible = read_possible_for_outcomes(path, design)
    listed = np.vstack([all_rows.labels, read_split(study, 0, PENDING).labels])
    bundles, choices = {}, []
    with replacing(study.outputs / "infer") as folder:
        for repeat in study.repeats:
            progress(repeat, len(study.repeats) + 1)
            train, test = (
                read_split(study, repeat, split) if repeat else splits[split]
                for split in ("train", "test_unseen")
            )
            selected = _select(study, repeat, train)
            parts = {str(k): _predict_tests(s, design, test.labels) for k, s in enumerate(selected)}
            write_parts(folder / f"predictions-{repeat}", parts)
            choices.append(list(map(_describe, selected)))
            if repeat == 0:
                fits = [s.stored_fit for s in selected]
                bundles["model"] = OutcomeBundle(design, fits, possible, listed)
        if has_refit(study):
            fits = [selected.stored_fit for selected in _select(study, "deploy", all_rows)]
            bundles["deploy"] = OutcomeBundle(design, fits, possible, listed)
        write_json(folder / "choices.json", choices)
        _predict_grid(folder, bundles.get("deploy", bundles["model"]), all_rows)
        for name in ("model", "deploy"):
            with replacing(study.outputs / name) as model_folder:
                if name in bundles:
                    save_outcome_bundle(model_folder, bundles[name])
                else:
                    advice = "Set train.refit: true to fit a model on all the data.\n"
                    write_text(model_folder / "README.txt", advice)
    chosen = [", ".join(choice["chosen"] for choice in repeat) for repeat in choices]
    return Record(
        summary=f"selected {'; '.join(chosen)}",
        params={f"repeat{repeat}.chosen": names for repeat, names in enumerate(chosen)},
    )


def _select(study: Study, name: int | str, rows: Samples) -> list[_Selected]:
    selected = []
    for outcome in range(rows.inputs.shape[1]):
        parts = read_parts(candidates_path(study, name, outcome))
        data = Measurements.of(rows, outcome, study.settings.data)
        data = replace(data, knee=parts["scale"]["knee"].notes)
        out_of_fold = {kind: OutOfFold.from_stored(r) for kind, r in parts["out_of_fold"].items()}
        selection = select_storable(data, out_of_fold, parts["fits"], study.settings.methods.choose)
        fit = build_outcome_fit(data, selection, parts["fits"])
        selected.append(_Selected(selection, fit, out_of_fold[MEASURED_LEVELS]))
    return selected


def _predict_tests(selected: _Selected, design: Design, labels: np.ndarray) -> dict[str, Result]:
    """Every method's predictions, the model's intervals, and its out-of-fold predictions."""
    fit, selection = selected.fit, selected.selection
    model = OutcomeModel(fit, design)
    estimate = model.estimate(labels)
    joined = OutcomeModel(replace(fit, averages=selection.joined_averages), design)
    predictions = {"model": estimate.prediction, JOINED: joined.predict(labels)}
    alone = model.to_user_scale(model.method_predictions(labels, fit.fits))
    predictions |= dict(zip(fit.fits, alone.T, strict=True))
    validation = {"truth": selected.validation_rows.truth, "predictions": selection.predictions}
    return {
        "predictions": Result(predictions, list(predictions)),
        "intervals": Result({"low": estimate.low, "high": estimate.high}),
        "validation": Result({key: model.to_user_scale(v) for key, v in validation.items()}),
    }


def _describe(selected: _Selected) -> dict[str, Any]:
    selection = selected.selection
    methods = {JOINED: {"role": "method", "description": _JOINED_DESCRIPTION}}
    for name in selected.fit.fits:
        method = get_regressor(name)
        role = "rival" if method.is_rival else "method"
        methods[name] = {"role": role, "description": method.description}
    return {
        "chosen": selection.method,
        "scale": "log" if selected.fit.knee else "linear",
        "chosen_for_new_levels": selection.method_for_new_levels,
        "weights": selection.averages[MEASURED_LEVELS].weights,
        "validation": selection.validation,
        "methods": methods,
    }


def _predict_grid(folder: Path, bundle: OutcomeBundle, rows: Samples) -> None:
    """The final model's predictions for the combinations in which some outcome is unmeasured."""
    design, models = bundle.design, [OutcomeModel(fit, bundle.design) for fit in bundle.outcomes]
    complete = set.intersection(
        *(set(map(tuple, rows.labels[np.isfinite(column)].tolist())) for column in rows.inputs.T)
    )
    measured = np.array(sorted(complete), np.int64).reshape(-1, rows.labels.shape[1])
    holes = unmeasured_combinations(design, measured, bundle.possible)
    estimates, overviews = {}, {}
    for outcome, model in enumerate(models):
        estimates[str(outcome)] = Result(vars(model.estimate(holes.labels)))
        is_measured = np.isfinite(rows.inputs[:, outcome])
        overviews[str(outcome)] = outcome_overview(model, rows.labels[is_measured], bundle.possible)
    notes = {"schema": design.schema.to_json(), "is_complete": holes.is_complete}
    grid = {"holes": Result({"labels": holes.labels}, notes)}
    write_parts(folder / "grid", {"grid": grid, "estimates": estimates, "overviews": overviews})
