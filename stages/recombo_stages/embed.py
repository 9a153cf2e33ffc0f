"""The embed stage: Ray actors compute pretrained features."""

from recombo.cluster.on_ray import ray_backend
from recombo.cluster.runtime import Cluster
from recombo.core.record import Progress, Record
from recombo.experiment.study import Study
from recombo.steps.embed import embed


def run(study: Study, cluster: Cluster, progress: Progress) -> Record:
    with ray_backend(study, cluster, "embed") as backend:
        return embed(study, backend, progress)
