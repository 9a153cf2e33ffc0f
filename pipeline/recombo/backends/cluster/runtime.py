"""The connection to Ray: a cluster whose nodes can do the work, or a local one on loopback."""

import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from recombo.backends.cluster.loopback import (
    disable_dashboard,
    use_loopback_address,
)
from recombo.backends.resources import Resources, cluster_address, find_cuda_problem
from recombo.core.errors import RecomboError
from recombo.core.files import PACKAGE, code_hash
from recombo.core.progress import status
from recombo.core.storage import Storage
from recombo.data.study import Study

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LOCAL_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # Each of these adds seconds to a run, and is of no use on a single machine.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    # Tune cannot use prestarted workers, and ray.init would wait for them.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# Ray's socket paths add about 70 bytes to the folder's, and must stay under 107.
_MAX_TEMP_PATH_LENGTH = 24
# How often work is retried after its process or its node has died.
MAX_RETRIES = 3
# A process that Ray's memory monitor kills raises OutOfMemoryError instead of RayActorError.
WORKER_LOST_ERRORS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,
)
RAY_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    # Starting four workers on two busy cores can take longer than the default of a minute.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "3600",
}
_CONNECT_TIMEOUT_SECONDS = 15
# The variable that gives a study the address of the local Ray of `recombo run A B`.
SHARED_RAY = "RECOMBO_SHARED_RAY"


@contextmanager
def local_ray(resources: Resources, plugins: list[Path], log_folder: Path) -> Iterator[str]:
    """Run Ray for the duration of the block, or join the one that several studies share.

    Yield its address. After a failure, copy its logs to `log_folder`.
    """
    os.environ.update(_LOCAL_ENVIRONMENT)
    is_short = len(tempfile.gettempdir()) <= _MAX_TEMP_PATH_LENGTH
    temp_folder = Path(tempfile.mkdtemp(prefix="rc", dir=None if is_short else "/tmp"))
    options: dict[str, Any] = {"address": os.environ.get(SHARED_RAY, "local")}
    if SHARED_RAY not in os.environ:
        options |= {"num_cpus": resources.cpus, "num_gpus": resources.gpus}
        options |= {"include_dashboard": False, "_temp_dir": str(temp_folder)}
    if plugins:
        paths = os.pathsep.join(filter(None, [*map(str, plugins), os.environ.get("PYTHONPATH")]))
        options["runtime_env"] = {"env_vars": {"PYTHONPATH": paths}}
    use_loopback_address()
    try:
        with disable_dashboard():
            ray.init(_node_ip_address="127.0.0.1", **options)
        yield ray.get_runtime_context().gcs_address
    except Exception:
        ray_logs = temp_folder / "session_latest/logs"
        if ray_logs.is_dir():
            shutil.rmtree(log_folder, ignore_errors=True)
            shutil.copytree(ray_logs, log_folder, ignore_dangling_symlinks=True)
        raise
    finally:
        ray.shutdown()
        shutil.rmtree(temp_folder, ignore_errors=True)


class Cluster(ExitStack):
    """A context manager for Ray. It connects at the first `start`, and disconnects on exit."""

    def __init__(self, study: Study) -> None:
        super().__init__()
        self._study = study
        self._address = cluster_address(study.settings)
        self._is_started = False
        self._gpu_problem = ""
        self._checked_nodes: set[str] = set()
        # Messages about the hardware, to show to the user.
        self.notes: list[str] = []

    @property
    def is_local(self) -> bool:
        """Whether recombo starts Ray itself, instead of joining an existing cluster."""
        return self._address is None

    def start(self) -> Resources:
        """Connect if needed, check any new nodes, and return the current resources."""
        problem = self._gpu_problem
        if not self._is_started:
            with status("waiting for Ray to start" if self.is_local else "connecting to Ray"):
                self._connect()
            self._is_started = True
        nodes = [n for n in ray.nodes() if n["Alive"] and n["NodeID"] not in self._checked_nodes]
        if nodes and not self.is_local:
            with status("checking the nodes"):
                self._gpu_problem = _check_nodes(self._study, nodes) or problem
            self._checked_nodes.update(node["NodeID"] for node in nodes)
        if self._gpu_problem and not problem:
            self.notes.append(f"No GPU is used: {self._gpu_problem}.")
        totals = ray.cluster_resources()
        gpus = 0 if self._gpu_problem else int(totals.get("GPU", 0))
        return Resources(
            int(totals.get("CPU", 0)), gpus, self._gpu_problem, int(totals.get("memory", 0))
        )

    def _connect(self) -> None:
        os.environ.update(RAY_ENVIRONMENT)
        study = self._study
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        if self._address:
            self.enter_context(connect_to_cluster(self._address, study))
        else:
            resources = Resources.detect()
            resources.check(study.settings)
            self.enter_context(
                local_ray(resources, study.plugin_folders, study.scratch / "logs/ray")
            )
            self._gpu_problem = resources.gpu_problem
        # The handler that Ray installs would exit without ending the stage's MLflow run.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)


@contextmanager
def unwrap_recombo_errors() -> Iterator[None]:
    """Re-raise a worker's RecomboError without the RayTaskError that wraps it."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, RecomboError) else error from None


def get_result(reference: Any) -> Any:
    with unwrap_recombo_errors():
        return ray.get(reference)


def _capacity(cpus: float, gpus: float) -> int:
    """Count the workers of this size that the live nodes could hold if they were idle."""
    required = {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(
        min(int(node.get(name, 0) / amount + 1e-9) for name, amount in required.items())
        for node in nodes
    )


def wait_for_capacity(
    requester: str, workers: int, *, cpus: float, gpus: float, timeout: float
) -> int:
    """Wait until the cluster can hold `workers` workers, and return how many it can hold.

    `cpus` and `gpus` are per worker. Ray would wait forever; this raises an error that names
    `requester` after `timeout` seconds.
    """
    if _capacity(cpus, gpus) < workers:
        deadline = time.monotonic() + timeout
        # A pending placement group tells an autoscaler to add nodes.
        request = placement_group([{"CPU": cpus, "GPU": gpus}] * workers)
        try:
            while _capacity(cpus, gpus) < workers:
                if time.monotonic() >= deadline:
                    raise RecomboError(
                        f"{requester} asks for {workers} worker(s), each with {cpus:g} CPU core(s) "
                        f"and {gpus:g} GPU(s). After {timeout:g} s the cluster has "
                        f"{_describe_cluster()}. Ask for less, add nodes, or raise cluster.wait."
                    )
                with status(f"waiting for nodes with room for {workers} worker(s)"):
                    time.sleep(0.5)
        finally:
            remove_placement_group(request)
    return _capacity(cpus, gpus)


def _describe_cluster() -> str:
    totals = ray.cluster_resources()
    nodes = sum(node["Alive"] for node in ray.nodes())
    return (
        f"{totals.get('CPU', 0):g} core(s) and {totals.get('GPU', 0):g} GPU(s) on {nodes} node(s)"
    )


@contextmanager
def connect_to_cluster(address: str, study: Study) -> Iterator[None]:
    _check_reachable(address)
    if address.startswith(("127.", "localhost:")):
        use_loopback_address()
    uploads = _modules_to_upload(study) if study.settings.cluster.code == "upload" else []
    try:
        ray.init(address=address, runtime_env={"py_modules": uploads} if uploads else None)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise RecomboError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip()[:400]} Run on one of "
            "its nodes, with its versions of Ray and Python and its token, or submit a Ray job."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fail quickly on a bad address, which Ray would keep trying for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "/" in address or not host or not port.isdigit():
        raise RecomboError(
            f"cluster.address is {address}. Give auto, or the head's HOST:PORT (usually 6379). "
            "From outside the cluster, use `ray job submit -- recombo run`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise RecomboError(
            f"No Ray cluster answers at {address} ({error}). Start it, or fix cluster.address."
        ) from None


def _modules_to_upload(study: Study) -> list[str]:
    """List the paths of recombo and of the study's plug-ins, for Ray's `py_modules`."""
    paths: list[Path] = [PACKAGE]
    for source in study.plugin_sources():
        if source == study.folder / "plugins":
            paths.extend(source.iterdir())
        else:
            paths.append(source)
    return [
        str(path)
        for path in paths
        if path.suffix == ".py" or (path.is_dir() and path.name != "__pycache__")
    ]


def _probe_node(marker: Storage, has_gpu: bool) -> tuple[bool, str, str]:
    """Return whether this node sees the marker file, its code hash, and any GPU problem."""
    if not marker.exists():
        # NFS may have cached the file's absence.
        Storage(marker.uri, marker.folder.rpartition("/")[0]).refresh_listing()
    return marker.exists(), code_hash([PACKAGE]), find_cuda_problem() if has_gpu else ""


def _submit_probe(node: dict[str, Any], marker: Storage) -> Any:
    has_gpu = bool(node["Resources"].get("GPU"))
    options: dict[str, Any] = {
        "num_cpus": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
    }
    if has_gpu:
        # Use a separate process that sees the GPUs without having to reserve one.
        show_gpus = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        options |= {"max_calls": 1, "runtime_env": show_gpus}
    return ray.remote(**options)(_probe_node).remote(marker, has_gpu)


def _check_nodes(study: Study, nodes: list[dict[str, Any]]) -> str:
    """Check every node that has CPUs. Return the first GPU problem, or an empty string."""
    marker = study.storage / f"marker-{uuid4().hex}"
    marker.write(b"")
    try:
        probes = {
            f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})": _submit_probe(node, marker)
            for node in nodes
            if node["Resources"].get("CPU")
        }
        gpu_problems = []
        for name, probe in probes.items():
            if problem := _check_node(name, probe, study):
                gpu_problems.append(f"on the node {name}, {problem}")
    finally:
        marker.remove()
    if not gpu_problems:
        return ""
    requests = {"train.gpus": study.settings.train.gpus, "infer.gpus": study.settings.infer.gpus}
    for key, gpus in requests.items():
        if gpus not in ("auto", 0):
            raise RecomboError(f"{key} asks for {gpus} GPU(s), but {gpu_problems[0]}.")
    return gpu_problems[0]


def _check_node(name: str, probe: Any, study: Study) -> str:
    """Raise if the node lacks this code or the shared storage. Return its GPU problem, if any."""
    remedy = "Install this recombo and its dependencies there, or set cluster.code: upload."
    try:
        sees_storage, node_code_hash, gpu_problem = ray.get(probe)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, RecomboError):
            raise RecomboError(f"On the node {name}: {cause}") from None
        last_line = str(error).strip().splitlines()[-1]
        raise RecomboError(f"The node {name} cannot run recombo: {last_line}. {remedy}") from error
    if node_code_hash != code_hash([PACKAGE]):
        raise RecomboError(f"The node {name} has another version of recombo. {remedy}")
    if not sees_storage:
        raise RecomboError(
            f"The node {name} cannot see {study.storage}. Set cluster.storage to a shared path "
            "or an s3:// URI."
        )
    return str(gpu_problem)
