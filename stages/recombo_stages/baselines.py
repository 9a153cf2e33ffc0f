"""The baselines stage: Ray tasks fit the rivals."""

from recombo.cluster.on_ray import ray_backend
from recombo.cluster.runtime import Cluster
from recombo.core.record import Progress, Record
from recombo.experiment.study import Study
from recombo.steps.baselines import baselines


def run(study: Study, cluster: Cluster, progress: Progress) -> Record:
    with ray_backend(study, cluster, "baselines") as backend:
        return baselines(study, backend, progress)
