"""Ray Train runs a fit of several workers by DDP, and again from its checkpoint if one dies."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
import ray.train
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from recombo.cluster.loopback import file_rendezvous, without_idle_cleaner
from recombo.cluster.runtime import DEATHS, RETRIES, require
from recombo.cluster.worker import prepare_process
from recombo.core.errors import RecomboError
from recombo.core.storage import Storage
from recombo.experiment.checkpoints import TrainJob, continuing_fit
from recombo.training.loop import take_turns


@dataclass(frozen=True)
class WorkerGroup:
    """The workers of one fit."""

    # The setting that gave their number, for messages.
    key: str
    workers: int
    threads: int
    use_gpu: bool
    checkpoint_every: int
    wait: float
    is_private: bool

    def fits_at_once(self) -> int:
        room = require(self.key, self.workers, self.threads, int(self.use_gpu), self.wait)
        return max(1, room // self.workers)


def _train_on_worker(config: dict[str, Any]) -> None:
    context, group = ray.train.get_context(), config["group"]
    prepare_process(group.use_gpu, group.threads)
    fit = continuing_fit(
        config["job"],
        config["place"],
        config["until"],
        group.checkpoint_every,
        ray.train.report,
        get_device() if group.use_gpu else "cpu",
        context.get_world_rank(),
        context.get_world_size(),
    )
    take_turns([fit])


def fit_on_ray(job: TrainJob, place: Storage, until: int, group: WorkerGroup) -> None:
    """Retries are ours: Ray's own would also repeat a diverged fit, or wait for a lost node."""
    for attempt in range(1 + RETRIES):
        group.fits_at_once()
        try:
            return _attempt(job, place, until, group)
        except (ray.train.TrainingFailedError, *DEATHS) as error:
            causes = getattr(error, "worker_failures", {}).values()
            if known := [cause for cause in causes if isinstance(cause, RecomboError)]:
                raise known[0] from None
            if attempt == RETRIES:
                raise


def _attempt(job: TrainJob, place: Storage, until: int, group: WorkerGroup) -> None:
    """Ray's own storage is a local folder. Given ours, it would send workers this node's view."""
    backend = "nccl" if group.use_gpu else "gloo"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        trainer = TorchTrainer(
            _train_on_worker,
            train_loop_config={"job": job, "place": place, "until": until, "group": group},
            torch_config=(
                file_rendezvous(Path(scratch), backend)
                if group.is_private
                else TorchConfig(backend=backend)
            ),
            scaling_config=ray.train.ScalingConfig(
                num_workers=group.workers,
                use_gpu=group.use_gpu,
                resources_per_worker={"CPU": group.threads, "GPU": int(group.use_gpu)},
            ),
            run_config=ray.train.RunConfig(
                name=f"fit-{uuid4().hex[:8]}",
                storage_path=scratch,
                failure_config=ray.train.FailureConfig(controller_failure_limit=0),
            ),
        )
        without_idle_cleaner(trainer).fit()
