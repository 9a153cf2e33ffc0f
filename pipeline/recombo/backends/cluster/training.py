"""Runs fits of several workers with Ray Train and DDP. They resume if a worker dies."""

import os
import re
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import psutil
import ray
import ray.train
import torch
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from recombo.backends.cluster.loopback import remove_placement_group_cleaner
from recombo.backends.cluster.runtime import (
    MAX_RETRIES,
    RAY_ENVIRONMENT,
    WORKER_LOST_ERRORS,
    wait_for_capacity,
)
from recombo.backends.cluster.tasks import prepare_process
from recombo.core.errors import RecomboError
from recombo.training.jobs import Segment
from recombo.training.loop import run_interleaved


@dataclass(frozen=True)
class WorkerGroup:
    """The configuration of the DDP workers of one fit."""

    # The prefix of the Ray Train run's name: "study/stage".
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


class _OwnProcessGroup(TorchConfig):
    """Leaves the process group to `_join_process_group`."""

    class backend_cls(Backend):
        share_cuda_visible_devices = True


def _join_process_group(rendezvous: str | None, use_gpu: bool) -> None:
    """Call `init_process_group`. Without a rendezvous file, use a TCP store on rank 0."""
    context, address = ray.train.get_context(), ray.util.get_node_ip_address()
    # Gloo would use the host name's address, which is 127.0.1.1 on Debian and Ubuntu.
    for interface, addresses in psutil.net_if_addrs().items():
        if {address, re.sub(r"^127\..*", "127.0.0.1", address)} & {a.address for a in addresses}:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if rendezvous is None:
        with socket.create_server(("", 0)) as probe:
            rendezvous = broadcast_from_rank_zero(f"tcp://{address}:{probe.getsockname()[1]}")
    rank, workers = context.get_world_rank(), context.get_world_size()
    backend = "nccl" if use_gpu else "gloo"
    torch.distributed.init_process_group(backend, rendezvous, world_size=workers, rank=rank)


def _train_on_worker(config: dict[str, Any]) -> None:
    group = config["group"]
    prepare_process(group.use_gpu, group.threads)
    _join_process_group(config["rendezvous"], group.use_gpu)
    device = get_device() if group.use_gpu else "cpu"
    rank, workers = torch.distributed.get_rank(), torch.distributed.get_world_size()
    for segment in config["segments"]:
        run_interleaved([segment.steps(group.checkpoint_every, device, rank, workers)])
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def fit_on_ray(segments: Sequence[Segment], group: WorkerGroup) -> None:
    """Train the segments in turn on one group of workers, and retry if a worker dies.

    Ray's own retries would also repeat a fit that diverged, or wait forever for a lost node.
    """
    for attempt in range(1 + MAX_RETRIES):
        # Called only to wait for enough nodes.
        group.max_concurrent_fits()
        try:
            _run_trainer(segments, group)
            return
        except (ray.train.TrainingFailedError, *WORKER_LOST_ERRORS) as error:
            for cause in getattr(error, "worker_failures", {}).values():
                if isinstance(cause, RecomboError):
                    raise cause from None
            if attempt == MAX_RETRIES:
                raise


def _run_trainer(segments: Sequence[Segment], group: WorkerGroup) -> None:
    # This may be a trial's actor, which lacks the driver's variables.
    os.environ.update(RAY_ENVIRONMENT)
    # Ray Train gets a local folder. Given the shared storage, it would send the workers this
    # node's view of it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp:
        trainer = TorchTrainer(
            _train_on_worker,
            train_loop_config={
                "segments": segments,
                "group": group,
                "rendezvous": f"file://{temp}/rendezvous" if group.is_local else None,
            },
            torch_config=_OwnProcessGroup(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=group.workers,
                use_gpu=group.use_gpu,
                resources_per_worker={"CPU": group.threads, "GPU": int(group.use_gpu)},
            ),
            run_config=ray.train.RunConfig(
                name=re.sub(r"\W", "-", f"{group.name}-{segments[0].name}-{uuid4().hex[:6]}"),
                storage_path=temp,
                failure_config=ray.train.FailureConfig(controller_failure_limit=0),
            ),
        )
        remove_placement_group_cleaner(trainer)
        trainer.fit()
