"""Shared by the speed benchmarks: the overlapping MNIST task, a timer and the results file."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from recombo.data.schema import Samples
from recombo.data.tasks import load_source, overlapping_digits
from recombo.training.config import LossSpec, ModelSpec, TrainConfig

RESULTS = Path("build/bench.json")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
T = TypeVar("T")

# The `paper` and `full` recipes as `auto` configures them for overlapping MNIST, with fewer steps.
PAPER = TrainConfig(
    model=ModelSpec(
        kind="image",
        shape=(1, 28, 28),
        levels=(10, 10),
        encoder="conv",
        decoder="mlp",
        composition="bounded_sum",
        slot_size=24,
        hidden=256,
    ),
    loss=LossSpec(alpha=0.3, norm_weight=0.2, reconstruction_weight=2.0, prediction_weight=10),
    seed=0,
    steps=1500,
    batch_size=128,
    learning_rate=8e-3,
)
FULL = replace(
    PAPER,
    model=replace(PAPER.model, prior_scale=0.2),
    loss=replace(PAPER.loss, reconstruction_weight=2.4, seen_softmax=True, replay=True),
    steps=300,
)


@cache
def mnist_splits() -> dict[str, Samples]:
    """Without MNIST in RECOMBO_DATA, scikit-learn's digits are enlarged to its size."""
    folder = Path(os.environ.get("RECOMBO_DATA", "."), "mnist")
    source = load_source(str(folder) if folder.is_dir() else None, Path())
    if not folder.is_dir():
        pixels = np.arange(28) * source.images.shape[1] // 28
        source = replace(source, images=source.images[:, pixels][:, :, pixels])
    return overlapping_digits(source, 60_000, np.random.default_rng(0))


def timed(function: Callable[[], T], times: int = 1) -> tuple[float, T]:
    """Call `function` repeatedly. Return the shortest time in seconds, and the last result."""
    seconds = []
    for _ in range(times):
        started = time.perf_counter()
        result = function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return min(seconds), result


def matmul_peak(dtype: torch.dtype) -> float:
    """The most FLOP/s that a square matmul reaches on the device."""
    sizes = [256, 512, 1024, 2048, *([8192] if DEVICE == "cuda" else [])]
    rates = []
    for size in sizes:
        matrix = torch.randn(size, size, device=DEVICE).to(dtype)
        seconds, _ = timed(lambda matrix=matrix: matrix @ matrix, times=10)
        rates.append(2 * size**3 / seconds)
    return max(rates)


def record(name: str, value: float, explanation: str) -> None:
    """Print a measurement, and add it to the results file."""
    print(f"{name}: {value:.2f}  ({explanation})", flush=True)
    RESULTS.parent.mkdir(exist_ok=True)
    earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps({**earlier, name: round(value, 3)}, indent=2) + "\n")
