"""Benchmarks training, concurrent fits, the latent search and fine-tuning on a GPU.

It needs no Ray, DVC, MLflow or download. `make gpu` runs it after the GPU tests.
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from common import DEVICE, FULL, record, timed
from finetuning_speed import vit_base_ratios
from one_core import examples, search_ratios, train_ratio
from plain_loops import eager_fit
from recombo.training.loop import MAX_FITS_PER_GPU, Trainer, run_interleaved

# The number of training steps in the default study.
STEPS = 1200


def sweep_ratio(steps: int) -> None:
    """Record the speedup of interleaved fits, as in a study's repeats, over sequential eager ones.

    The time includes building the models and their CUDA graphs.
    """
    training = examples("train")
    plans = [replace(FULL, seed=seed, steps=steps) for seed in range(MAX_FITS_PER_GPU)]

    def fit_interleaved() -> list[dict[str, float]]:
        fits = [Trainer(replace(plan, precision="auto"), training, DEVICE) for plan in plans]
        run_interleaved(fit.steps_until(steps) for fit in fits)
        return [fit.losses() for fit in fits]

    seconds, _ = timed(fit_interleaved)
    eager_seconds, _ = timed(lambda: [eager_fit(plan, training, DEVICE) for plan in plans])
    total_steps = len(plans) * steps
    record(
        "gpu_sweep",
        eager_seconds / seconds,
        f"{total_steps / seconds:.0f} against {total_steps / eager_seconds:.0f} steps/s for "
        f"{len(plans)} eager loops in turn",
    )


def study_busy_share(folder: Path) -> None:
    """The default study in this process, while nvidia-smi samples the GPU five times a second."""
    try:
        from recombo.estimators.in_process import run_in_process
        from recombo.steps import tuning  # noqa: F401
    except ImportError as error:
        print(f"gpu_study is left out, since it needs all of recombo's dependencies: {error}")
        return
    query = [
        "--id=0",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "--loop-ms=200",
    ]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as monitor:
        try:
            seconds, _ = timed(lambda: run_in_process(folder, {}))
        finally:
            monitor.terminate()
        shares = [int(line) / 100 for line in monitor.stdout]
    record("gpu_study_busy", sum(shares) / len(shares), f"of the study's {seconds:.0f} s")


def main() -> None:
    if DEVICE != "cuda":
        sys.exit("These figures need a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    torch.set_num_threads(1)
    train_ratio("gpu_train", STEPS)
    search_ratios(
        "gpu_search", "gpu_search", max_rows=10_000, batch_sizes=(250, 1000, 4000, 20_000)
    )
    sweep_ratio(STEPS // 4)
    with tempfile.TemporaryDirectory() as folder:
        vit_base_ratios(Path(folder))
        study_busy_share(Path(folder, "study"))


if __name__ == "__main__":
    main()
