"""Runs a multi-worker fit with Ray Train and DDP, resuming from a checkpoint if a worker dies."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
import ray.train
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from recombo.backends.cluster.loopback import file_rendezvous_config, remove_placement_group_cleaner
from recombo.backends.cluster.runtime import MAX_RETRIES, WORKER_LOST_ERRORS, wait_for_capacity
from recombo.backends.cluster.tasks import prepare_process
from recombo.core.errors import RecomboError
from recombo.core.storage import Storage
from recombo.training.jobs import Job, train_with_checkpoints
from recombo.training.loop import run_interleaved


@dataclass(frozen=True)
class WorkerGroup:
    """The configuration of the DDP workers of one fit."""

    # The study and the stage, for the name of Ray Train's run.
    name: str
    # The setting that gave the number of workers, for error messages.
    setting_name: str
    workers: int
    threads: int
    use_gpu: bool
    checkpoint_every: int
    # Seconds to wait for the cluster to have enough nodes.
    timeout: float
    is_local: bool

    def max_concurrent_fits(self) -> int:
        """Wait until the cluster can hold one such group, and return how many it can hold."""
        capacity = wait_for_capacity(
            self.setting_name,
            self.workers,
            cpus=self.threads,
            gpus=int(self.use_gpu),
            timeout=self.timeout,
        )
        return max(1, capacity // self.workers)


def _train_on_worker(config: dict[str, Any]) -> None:
    context = ray.train.get_context()
    group = config["group"]
    prepare_process(group.use_gpu, group.threads)
    fit = train_with_checkpoints(
        config["job"],
        config["folder"],
        config["stop_step"],
        group.checkpoint_every,
        report=ray.train.report,
        device=get_device() if group.use_gpu else "cpu",
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
    )
    run_interleaved([fit])


def fit_on_ray(job: Job, folder: Storage, stop_step: int, group: WorkerGroup) -> None:
    """Train up to `stop_step`, saving to `folder`, and retry if a worker dies.

    Ray's own retries would also repeat a fit that diverged, or wait forever for a lost node.
    """
    for attempt in range(1 + MAX_RETRIES):
        # Called only to wait for enough nodes.
        group.max_concurrent_fits()
        try:
            _run_trainer(job, folder, stop_step, group)
            return
        except (ray.train.TrainingFailedError, *WORKER_LOST_ERRORS) as error:
            for cause in getattr(error, "worker_failures", {}).values():
                if isinstance(cause, RecomboError):
                    raise cause from None
            if attempt == MAX_RETRIES:
                raise


def _run_trainer(job: Job, folder: Storage, stop_step: int, group: WorkerGroup) -> None:
    backend = "nccl" if group.use_gpu else "gloo"
    config = {"job": job, "folder": folder, "stop_step": stop_step, "group": group}
    # Ray Train gets a local folder. Given the shared storage, it would send the workers this
    # node's view of it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp:
        trainer = TorchTrainer(
            _train_on_worker,
            train_loop_config=config,
            torch_config=(
                file_rendezvous_config(Path(temp), backend)
                if group.is_local
                else TorchConfig(backend=backend)
            ),
            scaling_config=ray.train.ScalingConfig(
                num_workers=group.workers,
                use_gpu=group.use_gpu,
                resources_per_worker={"CPU": group.threads, "GPU": int(group.use_gpu)},
            ),
            run_config=ray.train.RunConfig(
                name=re.sub(r"\W", "-", f"{group.name}-{job.name}-{uuid4().hex[:6]}"),
                storage_path=temp,
                failure_config=ray.train.FailureConfig(controller_failure_limit=0),
            ),
        )
        remove_placement_group_cleaner(trainer)
        trainer.fit()
