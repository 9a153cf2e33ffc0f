"""Calls the step function of a DVC stage."""

from recombo.cluster.runtime import Cluster
from recombo.core.record import Progress, Record
from recombo.steps.registry import load_step
from recombo.study import Study
from recombo.tracking.runs import parent_run


def run_step(name: str, study: Study, cluster: Cluster, progress: Progress) -> Record:
    step = load_step(name, study.settings)
    if name == "generate":
        return step(study, progress)
    if name == "evaluate":
        return step(study, parent_run(study))
    # Imported here because it loads the training code, which `generate` does not need.
    from recombo.cluster.on_ray import ray_backend

    with ray_backend(study, cluster, name) as backend:
        return step(study, backend, progress)
