"""The tune stage: Ray Tune searches λ and α."""

from recombo.cluster.on_ray import RayBackend
from recombo.record import Progress, Record
from recombo.steps.tune import tune
from recombo.study import Study


def run(study: Study, progress: Progress) -> Record:
    with RayBackend(study) as backend:
        return tune(study, backend, progress)
