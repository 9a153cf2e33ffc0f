"""What every Ray worker does before it computes."""

import os
import socket

import torch
from threadpoolctl import threadpool_limits

from recombo.core.errors import RecomboError
from recombo.experiment.resources import cuda_fault


def prepare_process(use_gpu: bool, threads: int = 1) -> str:
    """Sets up a worker for repeatable, fast arithmetic, and names its device."""
    if use_gpu and (fault := cuda_fault()):
        raise RecomboError(
            f"The node {socket.gethostname()} cannot use its GPU: {fault}. Mend it, or set "
            "train.gpus and infer.gpus to 0."
        )
    # The first is for a BLAS that loads later, as SciPy's does.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threadpool_limits(1, "blas")
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    return "cuda" if use_gpu else "cpu"
