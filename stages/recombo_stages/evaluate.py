"""The evaluate stage: metrics, plots and the report."""

from recombo.cluster.runtime import Cluster
from recombo.core.record import Progress, Record
from recombo.experiment.study import Study
from recombo.steps.evaluate import evaluate
from recombo.tracking.runs import parent_run


def run(study: Study, cluster: Cluster, progress: Progress) -> Record:
    return evaluate(study, parent_run(study))
