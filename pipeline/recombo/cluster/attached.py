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
from recombo.experiment.study import Study

_CONNECT_SECONDS = 15


@contextmanager
def attached_ray(address: str, study: Study) -> Iterator[None]:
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
        _check_nodes(study)
        yield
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


def _visit(marker: Storage) -> tuple[bool, str]:
    return marker.exists(), code_hash([PACKAGE])


def _check_nodes(study: Study) -> None:
    marker = study.storage / f"marker-{uuid4().hex}"
    marker.write(b"")
    visit: Any = ray.remote(num_cpus=0)(_visit)
    try:
        visits = {
            node["NodeManagerHostname"] + f" ({node['NodeID'][:8]})": visit.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            ).remote(marker)
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU")
        }
        for name, result in visits.items():
            _check_node(name, result, study)
    finally:
        marker.remove()


def _check_node(name: str, result: Any, study: Study) -> None:
    mend = "Install this recombo and its dependencies there, or set cluster.code: upload."
    try:
        sees_storage, its_code = ray.get(result)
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
