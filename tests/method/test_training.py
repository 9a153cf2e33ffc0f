from dataclasses import replace

import numpy as np
import pytest
import torch

from recombo.training.batches import Batches
from recombo.training.loop import Fit, fit_model
from recombo.training.optimizer import AdamW
from support import additive_samples, plan_for, refused

SAMPLES = additive_samples()
PLAN = plan_for(SAMPLES, {"train.steps": 40})


def test_the_seed_fixes_the_weights():
    first, again, other = (
        fit_model(replace(PLAN, seed=seed), SAMPLES.inputs, SAMPLES.labels) for seed in (0, 0, 1)
    )
    np.testing.assert_equal(first.weights(), again.weights())
    assert not torch.equal(first.memory, other.memory)


def test_a_restored_fit_ends_as_an_uninterrupted_one():
    stopped, resumed = (Fit(PLAN, SAMPLES.inputs, SAMPLES.labels) for _ in range(2))
    stopped.run_until(17)
    resumed.restore(stopped.state())
    resumed.run_until(PLAN.steps)
    whole = fit_model(PLAN, SAMPLES.inputs, SAMPLES.labels)
    np.testing.assert_equal(resumed.snapshot().weights(), whole.weights())


@pytest.mark.parametrize("workers", [2, 3, 5])
def test_workers_share_out_one_global_batch(workers):
    whole = Batches(PLAN, 50).draw(7)
    shares = [Batches(PLAN, 50, rank, workers).draw(7) for rank in range(workers)]
    np.testing.assert_equal(np.concatenate([share.noise for share in shares]), whole.noise)
    donated = np.concatenate([share.rows[share.donors] for share in shares])
    np.testing.assert_equal(donated, whole.rows[whole.donors])


def test_the_optimizer_is_adamw():
    ours, theirs = (torch.nn.Parameter(torch.arange(4.0)) for _ in range(2))
    optimizer, reference = AdamW([ours], 0.1), torch.optim.AdamW([theirs], 0.05, weight_decay=0.1)
    for step in range(5):
        ours.grad = theirs.grad = torch.arange(4.0).sin() - step
        optimizer.step(0.05)
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_a_diverged_loss_stops_with_advice():
    with refused("diverged at step", "train.learning_rate"):
        fit_model(replace(PLAN, learning_rate=1e6), SAMPLES.inputs, SAMPLES.labels)
