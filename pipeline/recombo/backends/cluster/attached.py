"""Connects to an existing Ray cluster, and checks that its nodes can do the work."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from recombo.backends.cluster.loopback import use_loopback_address
from recombo.backends.resources import find_cuda_problem
from recombo.core.errors import RecomboError
from recombo.core.files import PACKAGE, code_hash
from recombo.core.storage import Storage
from recombo.data.study import Study

_CONNECT_TIMEOUT_SECONDS = 15


@contextmanager
def connect_to_cluster(address: str, study: Study) -> Iterator[str]:
    """Connect until the block ends. Yield why the GPUs are unusable, or an empty string."""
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
        yield _check_nodes(study)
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


def _check_nodes(study: Study) -> str:
    """Check every node that has CPUs. Return the first GPU problem, or an empty string."""
    marker = study.storage / f"marker-{uuid4().hex}"
    marker.write(b"")
    try:
        probes = {
            f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})": _submit_probe(node, marker)
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU")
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
