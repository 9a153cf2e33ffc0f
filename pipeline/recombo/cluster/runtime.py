"""Starts and stops a private Ray on this machine."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from recombo.cluster.loopback import without_dashboard
from recombo.resources import Resources

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # A worker without a GPU of its own must not see any.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    # Each of these costs seconds a run, and tells a local run nothing.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "3600",
    # Four start-ups on two busy cores can pass the default of a minute.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
}
# Ray's socket paths add some 70 bytes, and must stay under 107.
_LONGEST_TEMP_FOLDER = 24


@contextmanager
def local_ray(resources: Resources, plugins: list[Path], logs: Path) -> Iterator[None]:
    """Leaves a Ray that is already running alone. After a failure, Ray's logs are in `logs`."""
    if ray.is_initialized():
        yield
        return
    os.environ.update(_ENVIRONMENT)
    paths = [*map(str, plugins), *filter(None, [os.environ.get("PYTHONPATH")])]
    if plugins:
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    is_short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    temporary = Path(tempfile.mkdtemp(prefix="rc", dir=None if is_short else "/tmp"))
    try:
        with without_dashboard():
            ray.init(
                address="local",
                num_cpus=resources.cpus,
                num_gpus=resources.gpus,
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                _temp_dir=str(temporary),
            )
        yield
    except Exception:
        if (temporary / "session_latest/logs").is_dir():
            shutil.rmtree(logs, ignore_errors=True)
            shutil.copytree(temporary / "session_latest/logs", logs, ignore_dangling_symlinks=True)
        raise
    finally:
        ray.shutdown()
        shutil.rmtree(temporary, ignore_errors=True)
