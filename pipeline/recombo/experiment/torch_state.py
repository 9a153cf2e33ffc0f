"""Training in the caller's own process leaves PyTorch as it was found."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def borrowed_torch(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    # Asking a GPU for its random state would open a context on it.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(before)
