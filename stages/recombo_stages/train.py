"""The train stage: Ray Train fits g, h and f."""

from recombo.cluster.on_ray import RayBackend
from recombo.record import Progress, Record
from recombo.steps.train import train
from recombo.study import Study


def run(study: Study, progress: Progress) -> Record:
    with RayBackend(study) as backend:
        return train(study, backend, progress)
