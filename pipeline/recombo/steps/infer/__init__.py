"""infer: chooses the search and the method, hands the model over, and answers the test inputs."""

from recombo.core.files import replacing, write_json
from recombo.core.journal import Result
from recombo.core.record import Progress, Record, phase_of
from recombo.core.results import write_result
from recombo.experiment.backend import Backend
from recombo.experiment.study import Study
from recombo.methods.calibration import Calibration
from recombo.steps.infer.choice import decide
from recombo.steps.infer.exhibits import exhibits
from recombo.steps.infer.handover import hand_over, model_of
from recombo.steps.infer.testing import answer_adapted, answer_tests


def infer(study: Study, backend: Backend, progress: Progress) -> Record:
    searches, choices, record, phases = [], [], Record(), 2 * len(study.repeats)
    summaries = []
    with replacing(study.outputs / "infer") as folder:
        for repeat in study.repeats:
            decided = decide(study, repeat, backend, phase_of(progress, 2 * repeat, phases))
            if repeat == 0:
                hand_over(study, decided, backend)
                write_json(folder / "exhibits.json", exhibits(study, decided.networks))
            answers = answer_tests(
                study, decided, backend, phase_of(progress, 2 * repeat + 1, phases)
            )
            found = None
            if decided.adaptation:
                more, found = answer_adapted(study, repeat, model_of(study, decided), backend)
                answers = {s: Result(own.arrays | more[s].arrays) for s, own in answers.items()}
            for split, own in answers.items():
                write_result(folder / f"answers-{repeat}-{split}", own)
            choice = decided.choice
            members = choice.calibrations.get(choice.name, Calibration.untouched("slots")).members
            searches.append(decided.searches)
            choices.append(
                {
                    "chosen": choice.name,
                    "members": members,
                    "validation": choice.validation,
                    "adaptation": decided.adaptation and vars(decided.adaptation),
                    "adapted": found,
                }
            )
            summaries.append(f"{choice.name}; {decided.networks.search}")
            chosen = {"method": choice.name, **decided.searches["model"]["chosen"]}
            record.params |= {f"repeat{repeat}.{key}": value for key, value in chosen.items()}
        write_json(folder / "searches.json", searches)
        write_json(folder / "choices.json", choices)
    record.summary = " | ".join(summaries)
    return record
