"""The generate stage: audited Parquet splits."""

from recombo.cluster.runtime import Cluster
from recombo.core.record import Progress, Record
from recombo.experiment.study import Study
from recombo.steps.generate import generate


def run(study: Study, cluster: Cluster, progress: Progress) -> Record:
    return generate(study, progress)
