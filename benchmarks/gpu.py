"""Training, sixteen fits at once, and the search, against plain PyTorch on the same GPU.

It needs no Ray, DVC, MLflow or pydantic. `make gpu` runs it after the GPU tests.
"""

import sys
from dataclasses import replace

import torch

from common import FULL, record, timed
from one_core import DEVICE, examples, search_ratios, train_ratio
from plain_loops import eager_fit
from recombo.training.loop import FITS_TOGETHER, Fit, take_turns

# As many as the default study takes.
STEPS = 1200


def sweep_ratio(steps: int) -> None:
    """As a study's repeats are trained. Building the models and their graphs counts."""
    rows, plans = (
        examples("train"),
        [replace(FULL, seed=n, steps=steps) for n in range(FITS_TOGETHER)],
    )

    def together() -> list[dict[str, float]]:
        fits = [Fit(replace(plan, precision="auto"), rows, DEVICE) for plan in plans]
        take_turns(fit.steps_until(steps) for fit in fits)
        return [fit.losses() for fit in fits]

    fast, slow = timed(together)[0], timed(lambda: [eager_fit(p, rows, DEVICE) for p in plans])[0]
    rates = " against ".join(f"{len(plans) * steps / own:.0f}" for own in (fast, slow))
    record("gpu_sweep", slow / fast, f"{rates} steps/s for {len(plans)} eager loops in turn")


def main() -> None:
    if DEVICE != "cuda":
        sys.exit("These figures need a CUDA device.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    torch.set_num_threads(1)
    train_ratio("gpu_train", STEPS)
    search_ratios("gpu_search", "gpu_search", 10_000, (250, 1000, 4000, 20_000))
    sweep_ratio(STEPS)


if __name__ == "__main__":
    main()
