"""Runs fits of several workers with Ray Train and DDP. They resume if a worker dies."""

import os
import re
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from uuid import uuid4

import psutil
import ray
import ray.train
import torch
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from recombo.backends.cluster.loopback import remove_placement_group_cleaner
from recombo.backends.cluster.runtime import RAY_ENVIRONMENT
from recombo.backends.cluster.workers import (
    MAX_RETRIES,
    WORKER_LOST_ERRORS,
    Workers,
    prepare_process,
)
from recombo.core.errors import RecomboError
from recombo.training.jobs import Segment
from recombo.training.loop import run_interleaved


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


@dataclass(frozen=True)
class DdpFit:
    """A callable that runs each `Segment` of training in turn, on one group of DDP workers."""

    # The prefix of the Ray Train run's name: "study/stage".
    name: str
    workers: Workers
    checkpoint_every: int
    is_local: bool

    def __call__(self, segments: Sequence[Segment]) -> None:
        # Ray's own retries would also repeat a fit that diverged, or wait forever for a lost node.
        for attempt in range(1 + MAX_RETRIES):
            self.workers.wait_for_room()
            try:
                return self._run_trainer(segments)
            except (ray.train.TrainingFailedError, *WORKER_LOST_ERRORS) as error:
                for cause in getattr(error, "worker_failures", {}).values():
                    if isinstance(cause, RecomboError):
                        raise cause from None
                if attempt == MAX_RETRIES:
                    raise

    def _run_trainer(self, segments: Sequence[Segment]) -> None:
        # This may be a trial's actor, which lacks the driver's variables.
        os.environ.update(RAY_ENVIRONMENT)
        # Ray Train's storage_path is a local folder. With cluster.storage, Ray would send the
        # workers this node's filesystem settings, which may be wrong on other nodes.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp:
            rendezvous = f"file://{temp}/rendezvous" if self.is_local else None
            trainer = TorchTrainer(
                lambda: self._train_on_worker(segments, rendezvous),
                torch_config=_OwnProcessGroup(),
                scaling_config=ray.train.ScalingConfig(
                    num_workers=self.workers.count,
                    use_gpu=self.workers.gpus > 0,
                    resources_per_worker={"CPU": self.workers.cpus, "GPU": self.workers.gpus},
                ),
                run_config=ray.train.RunConfig(
                    name=re.sub(r"\W", "-", f"{self.name}-{segments[0].name}-{uuid4().hex[:6]}"),
                    storage_path=temp,
                    failure_config=ray.train.FailureConfig(controller_failure_limit=0),
                ),
            )
            remove_placement_group_cleaner(trainer)
            trainer.fit()

    def _train_on_worker(self, segments: Sequence[Segment], rendezvous: str | None) -> None:
        use_gpu = self.workers.gpus > 0
        prepare_process(use_gpu, self.workers.cpus)
        _join_process_group(rendezvous, use_gpu)
        device, rank = get_device() if use_gpu else "cpu", torch.distributed.get_rank()
        for segment in segments:
            steps = segment.steps(self.checkpoint_every, device, rank, self.workers.count)
            run_interleaved([steps])
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
