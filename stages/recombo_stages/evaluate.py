"""The evaluate stage: metrics, plots and the report."""

from recombo.record import Progress, Record
from recombo.steps.evaluate import evaluate
from recombo.study import Study


def run(study: Study, progress: Progress) -> Record:
    return evaluate(study)
