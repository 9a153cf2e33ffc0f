"""The Ray that a run uses: a private one, or a cluster. It starts at its first use."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from recombo.cluster.attached import attached_ray
from recombo.cluster.loopback import forbid_automatic_start
from recombo.cluster.private import private_ray
from recombo.core.errors import RecomboError
from recombo.core.record import Progress, status
from recombo.experiment.resources import Resources, cluster_address
from recombo.experiment.study import Study

# How often a piece of work is tried again after its process or its node has died.
RETRIES = 3
# The loss of a process or a node. One that Ray's memory monitor ends gives no RayActorError.
DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,
)
_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    # Four start-ups on two busy cores can pass the default of a minute.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "3600",
}


class Cluster(ExitStack):
    def __init__(self, study: Study) -> None:
        super().__init__()
        self._study, self._address = study, cluster_address(study.settings)
        self._is_started, self._gpu_fault = False, ""
        # For the user, of the machines.
        self.notes: list[str] = []
        # Work that a later stage will ask for. It fills the room that the final fits leave.
        self.idle_work: Callable[[Progress], None] | None = None

    @property
    def is_private(self) -> bool:
        return self._address is None

    def start(self) -> Resources:
        """What there is now. An autoscaler may add to it."""
        if not self._is_started:
            with status("waiting for Ray to start" if self.is_private else "visiting the nodes"):
                self._gpu_fault = self._connect()
            self._is_started = True
            self.notes += Resources(0, 0, self._gpu_fault).notes
        total = ray.cluster_resources()
        gpus = 0 if self._gpu_fault else int(total.get("GPU", 0))
        return Resources(int(total.get("CPU", 0)), gpus, self._gpu_fault)

    def _connect(self) -> str:
        """Returns why the GPUs cannot be used, if there are such."""
        os.environ.update(_ENVIRONMENT)
        forbid_automatic_start()
        study, on_term = self._study, signal.getsignal(signal.SIGTERM)
        if self._address:
            fault = self.enter_context(attached_ray(self._address, study))
        else:
            resources = Resources.detect()
            resources.check(study.settings)
            self.enter_context(
                private_ray(resources, study.plugin_folders, study.scratch / "logs/ray")
            )
            fault = resources.gpu_fault
        # Ray's own handler would exit without ending the stage's MLflow run.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)
        return fault


def fetch(reference: Any) -> Any:
    """A worker's result. Its RecomboError arrives as it was raised, without Ray's wrapping."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, RecomboError) else error from None


def room_for(cpus: float, gpus: float) -> int:
    """How many such workers the live nodes could hold, were they idle."""
    needs = {name: need for name, need in (("CPU", cpus), ("GPU", gpus)) if need}
    return sum(
        min(int(node["Resources"].get(name, 0) / need + 1e-9) for name, need in needs.items())
        for node in ray.nodes()
        if node["Alive"]
    )


def require(what: str, workers: int, cpus: float, gpus: float, wait: float) -> int:
    """The room for such workers, once there is enough. Ray alone would wait for ever."""
    if room_for(cpus, gpus) < workers:
        deadline = time.monotonic() + wait
        # A pending placement group is what tells an autoscaler to add nodes.
        demand = placement_group([{"CPU": cpus, "GPU": gpus}] * workers)
        try:
            while room_for(cpus, gpus) < workers:
                if time.monotonic() >= deadline:
                    raise RecomboError(_shortage(what, workers, cpus, gpus, wait))
                with status(f"waiting for nodes with room for {workers} worker(s)"):
                    time.sleep(0.5)
        finally:
            remove_placement_group(demand)
    return room_for(cpus, gpus)


def _shortage(what: str, workers: int, cpus: float, gpus: float, wait: float) -> str:
    total, nodes = ray.cluster_resources(), sum(node["Alive"] for node in ray.nodes())
    return (
        f"{what} asks for {workers} worker(s), each with {cpus:g} CPU core(s) and {gpus:g} "
        f"GPU(s). After {wait:g} s the cluster has {total.get('CPU', 0):g} core(s) and "
        f"{total.get('GPU', 0):g} GPU(s) on {nodes} node(s). Ask for less, add nodes, or raise "
        "cluster.wait."
    )
