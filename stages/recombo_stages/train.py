"""The train stage: Ray Train fits g, h and f."""

from recombo.cluster.on_ray import ray_backend
from recombo.cluster.runtime import Cluster
from recombo.core.record import Progress, Record
from recombo.experiment.study import Study
from recombo.steps.train import train


def run(study: Study, cluster: Cluster, progress: Progress) -> Record:
    with ray_backend(study, cluster, "train") as backend:
        return train(study, backend, progress)
