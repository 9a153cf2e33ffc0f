"""The part of `recombo check` that asks whether the machine or cluster can do the work."""

from recombo.execution.resources import Resources, cluster_address
from recombo.study import Study
from recombo_stages.console import preserve_terminal, redirect_output


def describe_resources(study: Study) -> tuple[Resources, str]:
    """Check the machine or the cluster's nodes. Return their cores and GPUs, and a summary."""
    if not cluster_address(study.settings):
        resources = Resources.detect()
        resources.check(study.settings)
        summary = f"{resources.cpus} CPU core(s) and {resources.gpus} GPU(s), which is enough."
    else:
        from recombo.cluster.runtime import Cluster

        with preserve_terminal():
            redirect_output(study.scratch / "logs/check.log")
            with Cluster(study) as cluster:
                resources = cluster.start()
        summary = (
            f"the cluster now has {resources.cpus} CPU core(s) and {resources.gpus} GPU(s). "
            f"Every node runs this recombo and sees {study.storage}."
        )
    return resources, " ".join([summary, *resources.notes])
