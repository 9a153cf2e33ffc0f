"""The part of `recombo check` that asks whether the machine or cluster can do the work."""

from recombo.experiment.resources import Resources, cluster_address
from recombo.experiment.study import Study
from recombo_stages.console import diverted_output, send_output_to


def describe_resources(study: Study) -> str:
    if not cluster_address(study.settings):
        (found := Resources.detect()).check(study.settings)
        return " ".join(
            [f"{found.cpus} CPU core(s) and {found.gpus} GPU(s); enough.", *found.notes]
        )
    from recombo.cluster.runtime import Cluster

    with diverted_output():
        send_output_to(study.scratch / "logs/check.log")
        with Cluster(study) as cluster:
            found = cluster.start()
    summary = (
        f"the cluster now has {found.cpus} CPU core(s) and {found.gpus} GPU(s). Every node runs "
        f"this recombo and sees {study.storage}."
    )
    return " ".join([summary, *found.notes])
