"""infer: chooses the search and the method, hands the model over, and answers the test inputs."""

from pathlib import Path
from typing import Any

from recombo.core.files import replacing, write_json
from recombo.core.journal import Result
from recombo.core.record import Progress, Record, phase_of
from recombo.core.results import write_result
from recombo.evaluation.holes import assess_holes
from recombo.experiment.backend import Backend
from recombo.experiment.own_methods import passed_over
from recombo.experiment.study import Study
from recombo.experiment.study_data import every_split, training_of
from recombo.steps.infer.choice import Decided, decide
from recombo.steps.infer.exhibits import exhibits
from recombo.steps.infer.handover import hand_over, model_of
from recombo.steps.infer.testing import answer_adapted, answer_tests


def infer(study: Study, backend: Backend, progress: Progress) -> Record:
    searches, choices, record, phases = [], [], Record(), 2 * len(study.repeats) + 1
    with replacing(study.outputs / "infer") as folder:
        for repeat in study.repeats:
            decided = decide(study, repeat, backend, phase_of(progress, 2 * repeat, phases))
            if repeat == 0:
                first = decided
                hand_over(study, decided, backend)
                record.notes += passed_over(decided.entries, decided.choice)
                write_json(folder / "exhibits.json", exhibits(study, decided.networks))
            found = _test(
                study, decided, folder, backend, phase_of(progress, 2 * repeat + 1, phases)
            )
            searches.append(decided.searches)
            choices.append({**decided.described, "adapted": found})
            chosen = {"method": decided.choice.name, **decided.searches["model"]["chosen"]}
            record.params |= {f"repeat{repeat}.{key}": value for key, value in chosen.items()}
        holes = _holes(study, first, backend, phase_of(progress, phases - 1, phases))
        write_json(folder / "holes.json", holes)
        write_json(folder / "searches.json", searches)
        write_json(folder / "choices.json", choices)
    record.summary = "; ".join(
        f"chose {choice['chosen']}, {search['model']['described']}"
        for choice, search in zip(choices, searches, strict=True)
    )
    return record


def _test(
    study: Study, decided: Decided, folder: Path, backend: Backend, progress: Progress
) -> dict[str, Any] | None:
    """Writes every method's answers. Returns what adapting to the test inputs found."""
    answers, found = answer_tests(study, decided, backend, progress), None
    if decided.adaptation and study.settings.split.holdout != "none":
        more, found = answer_adapted(study, decided.repeat, model_of(study, decided), backend)
        answers = {split: Result(own.arrays | more[split].arrays) for split, own in answers.items()}
    for split, own in answers.items():
        write_result(folder / f"answers-{decided.repeat}-{split}", own)
    return found


def _holes(study: Study, decided: Decided, backend: Backend, progress: Progress) -> dict[str, Any]:
    """A built-in task has a full grid, and sequences have none."""
    if not study.settings.data.path:
        return {"count": 0, "holes": []}
    training, folds = training_of(study, 0, every_split(study)), study.settings.methods.folds
    return assess_holes(
        training, decided.entries, decided.choice, folds, study.seed(0), backend, progress
    )
