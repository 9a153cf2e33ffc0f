"""The infer stage: Ray actors run the latent search."""

from recombo.cluster.on_ray import ray_backend
from recombo.cluster.runtime import Cluster
from recombo.core.record import Progress, Record
from recombo.experiment.study import Study
from recombo.steps.infer import infer


def run(study: Study, cluster: Cluster, progress: Progress) -> Record:
    with ray_backend(study, cluster, "infer") as backend:
        return infer(study, backend, progress)
