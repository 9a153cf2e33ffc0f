"""The generate stage: audited Parquet splits."""

from recombo.record import Progress, Record
from recombo.steps.generate import generate
from recombo.study import Study


def run(study: Study, progress: Progress) -> Record:
    return generate(study, progress)
