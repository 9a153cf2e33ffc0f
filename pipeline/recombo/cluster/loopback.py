"""All use of Ray's private API: what keeps it on this machine, and two measured savings."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray._private import auto_init_hook, ray_constants, utils, worker
from ray._private.node import Node


def use_loopback_address() -> None:
    """Ray would look for this machine's address by way of a public one, and listen there."""
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False


def forbid_automatic_start() -> None:
    """A thread that calls Ray after its shutdown would start another, with Ray's own defaults."""
    auto_init_hook.enable_auto_connect = False


@contextmanager
def without_dashboard() -> Iterator[None]:
    """The dashboard process asks cloud metadata addresses, even with include_dashboard=False.

    Where ray[default] is installed, each node's agent would also open ports for it.
    """
    originals = Node.start_api_server, utils.get_dashboard_dependency_error
    Node.start_api_server = lambda *_, **__: None
    utils.get_dashboard_dependency_error = ImportError
    try:
        yield
    finally:
        Node.start_api_server, utils.get_dashboard_dependency_error = originals


def without_idle_cleaner(trainer: Any) -> Any:
    """Train's placement group cleaner polls the dashboard. Without one it stalls each fit."""
    if worker.global_worker.node.webui_url:
        return trainer
    defaults = trainer._create_default_callbacks
    trainer._create_default_callbacks = lambda: [
        callback
        for callback in defaults()
        if type(callback).__name__ != "PlacementGroupCleanerCallback"
    ]
    return trainer


def keep_idle_actor(controller: Any, trial: Any) -> None:
    """Between two waves Tune would end all its actors but one, and start the others anew."""
    controller._tune_controller._actor_cache.increase_max(trial.placement_group_factory)


def file_rendezvous(folder: Path, backend: str) -> Any:
    """A TorchConfig whose workers meet in a file. The usual store listens on every interface."""
    from ray.train.torch import config

    class FileBackend(config._TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            worker_group.execute(config._set_torch_distributed_env_vars)
            size = len(worker_group)
            meeting = {"backend": backend, "init_method": f"file://{folder / uuid4().hex}"}
            join = config._setup_torch_process_group
            ray.get(
                [
                    worker_group.execute_single_async(
                        rank, join, world_rank=rank, world_size=size, **meeting
                    )
                    for rank in range(size)
                ]
            )

    @dataclass
    class FileConfig(config.TorchConfig):
        @property
        def backend_cls(self) -> type:
            return FileBackend

    return FileConfig()
