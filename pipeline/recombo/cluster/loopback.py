"""All use of Ray's private API: what it takes to keep Ray on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray._private.node import Node


@contextmanager
def without_dashboard() -> Iterator[None]:
    """The dashboard process asks cloud metadata addresses, even with include_dashboard=False."""
    original = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    try:
        yield
    finally:
        Node.start_api_server = original


def without_cleaner(trainer: Any) -> Any:
    """Train's placement group cleaner polls the absent dashboard, and stalls the end of each fit.

    A private Ray needs no cleaning: it ends with its stage.
    """
    defaults = trainer._create_default_callbacks
    trainer._create_default_callbacks = lambda: [
        callback
        for callback in defaults()
        if type(callback).__name__ != "PlacementGroupCleanerCallback"
    ]
    return trainer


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
