"""What every Ray worker does before it computes."""

import os

import torch
from threadpoolctl import threadpool_limits


def prepare_process(use_gpu: bool, threads: int = 1) -> str:
    """Sets up a worker for repeatable, fast arithmetic, and names its device."""
    # The first is for a BLAS that loads later, as SciPy's does.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threadpool_limits(1, "blas")
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    return "cuda" if use_gpu else "cpu"
