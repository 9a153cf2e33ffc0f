"""What a DDP worker of a test runs. A spawned process cannot import a test's own module."""

import torch

from recombo.core.storage import Storage
from recombo.training.jobs import Segment
from recombo.training.loop import run_interleaved


def resume_as_rank(rank, job, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    place = Storage(str(folder / f"view-{rank}"))
    run_interleaved([Segment("fit", job, place, 50).steps(10, "cpu", rank, 2)])
    torch.distributed.destroy_process_group()
