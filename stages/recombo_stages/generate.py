"""The generate stage: audited Parquet splits."""

from recombo.cluster.runtime import Cluster
from recombo.record import Progress, Record
from recombo.steps.generate import generate
from recombo.study import Study


def run(study: Study, cluster: Cluster, progress: Progress) -> Record:
    return generate(study, progress)
