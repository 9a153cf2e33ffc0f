"""infer: chooses the search and the method, writes the model, and predicts the test inputs."""

from typing import Any

from recombo.core.files import replacing, write_json
from recombo.core.journal import write_result
from recombo.core.record import Progress, Record, phase_progress
from recombo.data.holes import held_out_notes
from recombo.data.possible import Possible
from recombo.decision.hole_prior import possible_hole_count
from recombo.evaluation.holes import assess_holes
from recombo.execution.backend import Backend
from recombo.methods.grid import Grid
from recombo.steps.infer.predictions import predict_tests
from recombo.steps.infer.report_examples import report_examples
from recombo.steps.infer.selection import (
    SelectedRepeat,
    describe_methods,
    export_models,
    select_repeat,
)
from recombo.steps.study_data import (
    all_splits,
    load_features,
    load_possible,
    network_rows,
    raw_rows,
)
from recombo.study import Study


def infer(study: Study, backend: Backend, progress: Progress) -> Record:
    searches, choices, record = [], [], Record()
    # Selection and testing for each repeat, and then the holes.
    phase_count = 2 * len(study.repeats) + 1
    phases = [phase_progress(progress, number, phase_count) for number in range(phase_count)]
    possible = load_possible(study)
    cells = study.splits.facts()[0].get("cells", [])
    record.notes += held_out_notes(study.splits.schema().crossed, cells, possible)
    with replacing(study.outputs / "infer") as folder:
        for repeat in study.repeats:
            selected = select_repeat(study, repeat, backend, phases[2 * repeat])
            selection = selected.selection
            # The model that a user gets is the first repeat's, never the best one.
            if repeat == 0:
                first = selected
                export_models(study, selected, backend)
                record.notes += selection.notes
                write_json(folder / "exhibits.json", report_examples(study, selected))
            predictions, adapted = predict_tests(study, selected, backend, phases[2 * repeat + 1])
            for split, result in predictions.items():
                write_result(folder / f"predictions-{repeat}-{split}", result)
            searches.append(selected.searches)
            choices.append(
                {
                    "chosen": selection.name,
                    "members": selection.members,
                    "is_gated": bool(selection.calibration and selection.calibration.gate),
                    "validation": selection.validation,
                    "transfer": selection.transfer,
                    "adaptation": selection.adaptation and vars(selection.adaptation),
                    "adapted": adapted,
                    "plausibility": selection.plausibility and selection.plausibility.weights,
                    "possible_holes": _count_possible_holes(selected, possible),
                    "methods": describe_methods(study.settings, selected, adapted is not None),
                }
            )
            params = {"method": selection.name, **selected.searches["model"]["chosen"]}
            record.params |= {f"repeat{repeat}.{key}": value for key, value in params.items()}
        write_json(folder / "holes.json", _holes(study, first, possible, backend, phases[-1]))
        write_json(folder / "searches.json", searches)
        write_json(folder / "choices.json", choices)
    record.summary = "; ".join(
        f"chose {choice['chosen']}, {search['model']['described']}"
        for choice, search in zip(choices, searches, strict=True)
    )
    return record


def _count_possible_holes(selected: SelectedRepeat, possible: Possible | None) -> int | None:
    if possible is None:
        return None
    grid = Grid.of(selected.context.training.rows)
    return possible_hole_count(grid, possible.including(grid.trained))


def _holes(
    study: Study,
    selected: SelectedRepeat,
    possible: Possible | None,
    backend: Backend,
    progress: Progress,
) -> dict[str, Any]:
    # A built-in task has a full grid, and sequences have none.
    if not study.settings.data.path:
        return {"count": 0, "holes": []}
    features = load_features(study, 0)
    # Raw rows are projected here, and others are read by the workers.
    rows = (raw_rows if features.is_projected else network_rows)(study, 0, all_splits(study))
    folds, seed = study.settings.methods.folds, study.seed(0)
    # An encoder for each combination left out would take too long.
    holes = assess_holes(
        rows, features, selected.selection.frozen, possible, folds, seed, backend, progress
    )
    return holes | {"without_finetuning": True} if selected.selection.frozen_name else holes
