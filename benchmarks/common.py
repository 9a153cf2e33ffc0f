"""The MNIST-sized task that the speed benchmarks share, and how they report."""

import json
import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from recombo.data.schema import Samples
from recombo.data.tasks.digits import overlapping_digits
from recombo.data.tasks.sources import load_source
from recombo.models.spec import ModelSpec
from recombo.training.plan import FitPlan, LossSpec

RESULTS = Path("build/bench.json")
T = TypeVar("T")

_SIZES = ("image", (1, 28, 28), (10, 10), "conv", "mlp", "bounded_sum", 24, 256)
# The two recipes as `auto` sets them on overlapping MNIST, with fewer steps.
PAPER = FitPlan(ModelSpec(*_SIZES), LossSpec(0.3, 0.2, 2.0, 10), 0, 1500, 128, 8e-3)
FULL = FitPlan(ModelSpec(*_SIZES, 0.2), LossSpec(0.3, 0.2, 2.4, 10, True, True), 0, 300, 128, 8e-3)


@cache
def mnist_splits() -> dict[str, Samples]:
    folder = Path(os.environ.get("RECOMBO_DATA", "."), "mnist")
    source = load_source(str(folder) if folder.is_dir() else "mnist", Path())
    return overlapping_digits(source, 60_000, np.random.default_rng(0))


def timed(work: Callable[[], T], times: int = 1) -> tuple[float, T]:
    """The least seconds of so many runs, and the result."""
    seconds = []
    for _ in range(times):
        started = time.perf_counter()
        result = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return min(seconds), result


def record(name: str, value: float, explanation: str) -> None:
    print(f"{name}: {value:.2f}  ({explanation})", flush=True)
    RESULTS.parent.mkdir(exist_ok=True)
    earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps({**earlier, name: round(value, 3)}, indent=2) + "\n")
