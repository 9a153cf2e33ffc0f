"""Starts and stops a Ray of our own, on this machine's loopback."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from recombo.cluster.loopback import use_loopback_address, without_dashboard
from recombo.experiment.resources import Resources

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # Each of these costs seconds a run, and tells a local run nothing.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    # Tune cannot use workers that were started ahead, and Ray's start would wait for them.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# Ray's socket paths add some 70 bytes, and must stay under 107.
_LONGEST_TEMP_FOLDER = 24


@contextmanager
def private_ray(resources: Resources, plugins: list[Path], logs: Path) -> Iterator[None]:
    """After a failure, Ray's logs are in `logs`."""
    os.environ.update(_ENVIRONMENT)
    paths = [*map(str, plugins), *filter(None, [os.environ.get("PYTHONPATH")])]
    if plugins:
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    is_short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    temporary = Path(tempfile.mkdtemp(prefix="rc", dir=None if is_short else "/tmp"))
    use_loopback_address()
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
