"""The tune stage: Ray Tune searches λ and α."""

from recombo.cluster.on_ray import ray_backend
from recombo.cluster.runtime import Cluster
from recombo.core.record import Progress, Record
from recombo.experiment.study import Study
from recombo.steps.tune import tune


def run(study: Study, cluster: Cluster, progress: Progress) -> Record:
    with ray_backend(study, cluster, "tune") as backend:
        return tune(study, backend, progress)
