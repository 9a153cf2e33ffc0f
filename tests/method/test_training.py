from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from recombo.training.batches import BatchStream, Examples, Feed
from recombo.training.loop import StepRandomState, Trainer, run_interleaved
from recombo.training.optimizer import AdamW
from support import additive_samples, fitted, plan_for, refused

SAMPLES = additive_samples()
PLAN = plan_for(SAMPLES, {"train.steps": 40})
DROPOUT_PLAN = replace(PLAN, model=replace(PLAN.model, encoder="plugin_encoders:WithDropout"))


def test_the_seed_fixes_the_weights():
    first, again, other = (fitted(replace(PLAN, seed=seed), SAMPLES) for seed in (0, 0, 1))
    np.testing.assert_equal(first.weights(), again.weights())
    assert not torch.equal(first.memory, other.memory)


def test_a_restored_fit_ends_as_an_uninterrupted_one():
    stopped, resumed = (Trainer(PLAN, Examples.from_samples(SAMPLES, "labels")) for _ in range(2))
    stopped.run_until(17)
    resumed.restore(stopped.state())
    resumed.run_until(PLAN.steps)
    whole = fitted(PLAN, SAMPLES)
    np.testing.assert_equal(resumed.snapshot().weights(), whole.weights())


def test_training_leaves_the_callers_random_state_alone():
    before = torch.get_rng_state()
    fitted(DROPOUT_PLAN, SAMPLES)
    assert torch.equal(torch.get_rng_state(), before)


def test_dropout_does_not_depend_on_other_fits_or_on_a_restart():
    examples = Examples.from_samples(SAMPLES, "labels")
    stopped, resumed = (Trainer(DROPOUT_PLAN, examples) for _ in range(2))
    other = Trainer(replace(DROPOUT_PLAN, seed=1), examples)
    run_interleaved(fit.steps_until(17) for fit in (stopped, other))
    resumed.restore(stopped.state())
    resumed.run_until(PLAN.steps)
    np.testing.assert_equal(resumed.snapshot().weights(), fitted(DROPOUT_PLAN, SAMPLES).weights())


def test_each_step_seed_and_worker_draws_other_numbers():
    draws = set()
    for seed, rank, step in product(range(2), repeat=3):
        with StepRandomState(seed, rank, torch.device("cpu")).at_step(step):
            draws.add(torch.rand(()).item())
    assert len(draws) == 8


@pytest.mark.parametrize("workers", [2, 3, 5])
def test_workers_share_out_one_global_batch(workers):
    stream = BatchStream(Examples(np.arange(50), np.arange(50)), "labels", 0, PLAN.batch_size)

    def batch(rank, workers):
        feed = Feed(PLAN, stream, rank, workers, torch.device("cpu"))
        feed.prepare(7)
        return feed.batch()

    whole, shares = batch(0, 1), [batch(rank, workers) for rank in range(workers)]
    assert torch.equal(torch.cat([share.noise for share in shares]), whole.noise)
    donated = torch.cat([share.inputs[share.donors] for share in shares])
    assert torch.equal(donated, whole.inputs[whole.donors])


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
        fitted(replace(PLAN, learning_rate=1e6), SAMPLES)


def test_mixed_precision_rounds_differently_and_learns_the_same():
    full, mixed = (
        Trainer(replace(PLAN, precision=p), Examples.from_samples(SAMPLES, "labels"))
        for p in ("fp32", "bf16")
    )
    losses = [fit.run_until(PLAN.steps)["loss"] for fit in (full, mixed)]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.03)
    assert {weight.dtype for weight in mixed.model.parameters()} == {torch.float32}
