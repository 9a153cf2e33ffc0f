"""The infer stage: Ray actors run the latent search."""

from recombo.cluster.on_ray import RayBackend
from recombo.record import Progress, Record
from recombo.steps.infer import infer
from recombo.study import Study


def run(study: Study, progress: Progress) -> Record:
    with RayBackend(study) as backend:
        return infer(study, backend, progress)
