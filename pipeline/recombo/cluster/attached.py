"""Joins a Ray cluster that someone else runs, and checks that its nodes can do the work."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from recombo.cluster.loopback import use_loopback_address
from recombo.core.errors import RecomboError
from recombo.core.files import PACKAGE, code_hash
from recombo.core.storage import Storage
from recombo.experiment.resources import cuda_fault
from recombo.experiment.study import Study

_CONNECT_SECONDS = 15


@contextmanager
def attached_ray(address: str, study: Study) -> Iterator[str]:
    """Yields why the cluster's GPUs cannot be used, if there are such."""
    _check_reachable(address)
    if address.startswith(("127.", "localhost:")):
        use_loopback_address()
    uploads = _modules(study) if study.settings.cluster.code == "upload" else []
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
    """Ray itself would keep trying for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "/" in address or not host or not port.isdigit():
        raise RecomboError(
            f"cluster.address is {address}. Give auto, or the head's HOST:PORT (6379 as a rule). "
            "From outside the cluster, use `ray job submit -- recombo run`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise RecomboError(
            f"No Ray cluster answers at {address} ({error}). Start it, or mend cluster.address."
        ) from None


def _modules(study: Study) -> list[str]:
    found: list[Path] = [PACKAGE]
    for source in study.plugin_sources():
        found += source.iterdir() if source == study.folder / "plugins" else [source]
    return [
        str(path)
        for path in found
        if path.suffix == ".py" or (path.is_dir() and path.name != "__pycache__")
    ]


def _visit(marker: Storage, has_gpu: bool) -> tuple[bool, str, str]:
    if not marker.exists():
        Storage(marker.uri, marker.folder.rpartition("/")[0]).forget_misses()
    return marker.exists(), code_hash([PACKAGE]), cuda_fault() if has_gpu else ""


def _start_visit(node: dict[str, Any], marker: Storage) -> Any:
    has_gpu = bool(node["Resources"].get("GPU"))
    options: dict[str, Any] = {
        "num_cpus": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
    }
    if has_gpu:
        # A process of its own, which sees the GPUs without having to wait for one.
        unhidden = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        options |= {"max_calls": 1, "runtime_env": unhidden}
    return ray.remote(**options)(_visit).remote(marker, has_gpu)


def _check_nodes(study: Study) -> str:
    marker = study.storage / f"marker-{uuid4().hex}"
    marker.write(b"")
    try:
        visits = {
            node["NodeManagerHostname"] + f" ({node['NodeID'][:8]})": _start_visit(node, marker)
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU")
        }
        faults = {name: _check_node(name, result, study) for name, result in visits.items()}
    finally:
        marker.remove()
    fault = next((f"on the node {name}, {own}" for name, own in faults.items() if own), "")
    for key, wanted in (("train", study.settings.train.gpus), ("infer", study.settings.infer.gpus)):
        if fault and wanted not in ("auto", 0):
            raise RecomboError(f"{key}.gpus asks for {wanted} GPU(s), but {fault}.")
    return fault


def _check_node(name: str, result: Any, study: Study) -> str:
    mend = "Install this recombo and its dependencies there, or set cluster.code: upload."
    try:
        sees_storage, its_code, gpu_fault = ray.get(result)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, RecomboError):
            raise RecomboError(f"On the node {name}: {cause}") from None
        last_line = str(error).strip().splitlines()[-1]
        raise RecomboError(f"The node {name} cannot run recombo: {last_line}. {mend}") from error
    if its_code != code_hash([PACKAGE]):
        raise RecomboError(f"The node {name} has another version of recombo. {mend}")
    if not sees_storage:
        raise RecomboError(
            f"The node {name} cannot see {study.storage}. Set cluster.storage to a shared path "
            "or an s3:// URI."
        )
    return str(gpu_fault)
