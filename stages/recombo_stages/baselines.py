"""The baselines stage: Ray tasks fit the rivals."""

from recombo.cluster.on_ray import RayBackend
from recombo.record import Progress, Record
from recombo.steps.baselines import baselines
from recombo.study import Study


def run(study: Study, progress: Progress) -> Record:
    with RayBackend(study) as backend:
        return baselines(study, backend, progress)
