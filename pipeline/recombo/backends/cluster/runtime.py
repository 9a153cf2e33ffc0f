"""The connection to Ray: a cluster whose nodes can do the work, or a local one on loopback."""

import importlib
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
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from recombo.backends.cluster.loopback import disable_dashboard, use_loopback_address
from recombo.backends.cluster.workers import Workers, get_result, live_nodes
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
    # A worker takes seconds to import PyTorch, so it should outlast the actors of a short stage.
    "RAY_idle_worker_killing_time_threshold_ms": "60000",
}
# Ray's socket paths add about 70 bytes to the folder's, and must stay under 107.
_MAX_TEMP_PATH_LENGTH = 24
RAY_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    # Starting four workers on two busy cores can take longer than the default of a minute.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "3600",
}
_CONNECT_TIMEOUT_SECONDS = 15
# The most workers to start ahead of time: one for each of the default cross-validation folds.
_MAX_EARLY_WORKERS = 8
_CODE_REMEDY = "Install this recombo and its dependencies there, or set cluster.code: upload."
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
        # Whether recombo starts Ray itself, instead of joining an existing cluster.
        self.is_local = self._address is None
        # The cluster's cores and GPUs, as of the latest call to `start`.
        self.resources = Resources(cpus=0, gpus=0)
        self._is_started = False
        self._gpu_problem = ""
        self._checked_nodes: set[str] = set()
        self._next_watch = 0.0

    def start(self) -> Resources:
        """Connect if needed, check any new nodes, and return the current resources."""
        if not self._is_started:
            with status("waiting for Ray to start" if self.is_local else "connecting to Ray"):
                self._connect()
            self._is_started = True
        self._check_new_nodes()
        totals = ray.cluster_resources()
        cpus, gpus, memory = (int(totals.get(name, 0)) for name in ("CPU", "GPU", "memory"))
        self.resources = Resources(
            cpus, 0 if self._gpu_problem else gpus, self._gpu_problem, memory
        )
        return self.resources

    def start_workers(self, module: str) -> None:
        """Start a local Ray, whose first workers import `module` while the driver goes on."""
        if self.is_local and not self._is_started:
            task = ray.remote(_import_module)
            for _ in range(min(self.start().cpus, _MAX_EARLY_WORKERS)):
                task.remote(module)

    def _connect(self) -> None:
        os.environ.update(RAY_ENVIRONMENT)
        study = self._study
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        if self._address:
            _join_cluster(self._address, study)
            self.callback(ray.shutdown)
        else:
            resources = Resources.detect()
            resources.check(study.settings)
            logs = study.scratch / "logs/ray"
            self.enter_context(local_ray(resources, study.plugin_folders, logs))
            self._gpu_problem = resources.gpu_problem
        # The handler that Ray installs would exit without ending the stage's MLflow run.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)

    def wait_for(self, workers: Workers) -> int:
        """Wait for room, and check the nodes that have joined. Return how many groups fit."""
        groups = workers.wait_for_room()
        self._check_new_nodes()
        return groups

    def watch_nodes(self) -> None:
        """Check any new nodes while work runs. It asks Ray at most once a second."""
        if time.monotonic() >= self._next_watch:
            self._check_new_nodes()
            self._next_watch = time.monotonic() + 1

    def _check_new_nodes(self) -> None:
        """Raise if a node with CPUs lacks this code, the shared storage or a needed GPU."""
        if self.is_local:
            return
        nodes = {node["NodeID"]: node for node in live_nodes() if node["Resources"].get("CPU")}
        if new_nodes := [node for key, node in nodes.items() if key not in self._checked_nodes]:
            with status("checking the nodes"):
                gpu_problem = _probe_nodes(new_nodes, self._study.storage)
            settings = self._study.settings
            for key, gpus in (("train", settings.train.gpus), ("infer", settings.infer.gpus)):
                if gpu_problem and gpus not in ("auto", 0):
                    raise RecomboError(f"{key}.gpus asks for {gpus} GPU(s), but {gpu_problem}.")
            self._gpu_problem = self._gpu_problem or gpu_problem
            self._checked_nodes.update(nodes)


def _import_module(name: str) -> None:
    importlib.import_module(name)


def _join_cluster(address: str, study: Study) -> None:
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


def _probe_node(marker: Storage, driver_code_hash: str, has_gpu: bool) -> str:
    """Raise if this node has other code or cannot see the marker file. Return any GPU problem."""
    if code_hash([PACKAGE]) != driver_code_hash:
        raise RecomboError(f"recombo has another version. {_CODE_REMEDY}")
    folder = Storage(marker.uri, marker.folder.rpartition("/")[0])
    if not marker.exists():
        # NFS may have cached the file's absence.
        folder.refresh_listing()
    if not marker.exists():
        raise RecomboError(
            f"{folder} is not visible. Set cluster.storage to a shared path or an s3:// URI."
        )
    return find_cuda_problem() if has_gpu else ""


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
    return ray.remote(**options)(_probe_node).remote(marker, code_hash([PACKAGE]), has_gpu)


def _probe_nodes(nodes: list[dict[str, Any]], storage: Storage) -> str:
    """Probe all the nodes at once. Return the first GPU problem, or an empty string."""
    marker, gpu_problem = storage / f"marker-{uuid4().hex}", ""
    marker.write(b"")
    try:
        for node, probe in [(node, _submit_probe(node, marker)) for node in nodes]:
            name = f"node {node['NodeManagerHostname']} ({node['NodeID'][:8]})"
            try:
                if (problem := get_result(probe)) and not gpu_problem:
                    gpu_problem = f"on the {name}, {problem}"
            except RecomboError as error:
                raise RecomboError(f"On the {name}: {error}") from None
            except ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                message = f"The {name} cannot run recombo: {cause}. {_CODE_REMEDY}"
                raise RecomboError(message) from error
    finally:
        marker.remove()
    return gpu_problem
