"""The evaluate stage: metrics, plots and the report."""

from recombo.cluster.runtime import Cluster
from recombo.record import Progress, Record
from recombo.steps.evaluate import evaluate
from recombo.study import Study
from recombo.tracking.runs import parent_run


def run(study: Study, cluster: Cluster, progress: Progress) -> Record:
    return evaluate(study, parent_run(study))
