"""All use of Ray's private API. It keeps a local run off the network, and avoids two delays."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import ray_constants, utils, worker
from ray._private.node import Node


def use_loopback_address() -> None:
    """Make Ray listen on loopback. By default it finds its address by probing a public one."""
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False


@contextmanager
def disable_dashboard() -> Iterator[None]:
    """Keep `ray.init` from starting the dashboard process.

    That process queries cloud metadata addresses, even with include_dashboard=False. If
    ray[default] is installed, each node's agent would also open ports for it.
    """
    start_api_server = Node.start_api_server
    get_dependency_error = utils.get_dashboard_dependency_error
    Node.start_api_server = lambda *_, **__: None
    utils.get_dashboard_dependency_error = ImportError
    try:
        yield
    finally:
        Node.start_api_server = start_api_server
        utils.get_dashboard_dependency_error = get_dependency_error


def remove_placement_group_cleaner(trainer: Any) -> None:
    """Remove a Ray Train callback that polls the dashboard, and stalls the fit if there is none."""
    if worker.global_worker.node.webui_url:
        return
    default_callbacks = trainer._create_default_callbacks
    trainer._create_default_callbacks = lambda: [
        callback
        for callback in default_callbacks()
        if type(callback).__name__ != "PlacementGroupCleanerCallback"
    ]


def keep_idle_actor(controller: Any, trial: Any) -> None:
    """Make Tune cache one more actor. Otherwise it restarts all but one between waves of trials."""
    controller._tune_controller._actor_cache.increase_max(trial.placement_group_factory)
