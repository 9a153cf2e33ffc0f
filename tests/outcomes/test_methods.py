"""The methods and the calibration, against independent computations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestRegressor

from recombo.data.design import Design, outcome_spec
from recombo.data.grid import Unordered
from recombo.data.schema import Schema
from recombo.methods import REGRESSORS
from recombo.methods.outcomes import gaussian_process
from recombo.methods.outcomes.base import CombinationMeans
from recombo.methods.outcomes.gaussian_process import ProductKernel
from recombo.methods.plugins import UserRegressor
from recombo.model.outcomes import MEASURED_LEVELS, Intervals, error_features
from recombo.steps.outcome_selection import (
    OutOfFold,
    cross_fitted_average,
    select_outcome_model,
    stacking_weights,
)

RANDOM = np.random.default_rng(0)
GENES = tuple("ABCDEF")
DESCRIPTORS = RANDOM.normal(size=(6, 2))
SCHEMA = Schema(
    {"a": GENES, "cell": ("x", "y", "z"), "b": GENES},
    outcome_spec(["y"], {"a": DESCRIPTORS, "b": DESCRIPTORS}),
    unordered=Unordered((0, 2), tuple(range(6))),
)
DESIGN = Design(SCHEMA)
LABELS = SCHEMA.unordered.canonical(RANDOM.integers((6, 3, 6), size=(60, 3)))
TRAINING = CombinationMeans.of(DESIGN, LABELS, RANDOM.normal(size=60))


@pytest.mark.parametrize("name", REGRESSORS)
def test_a_method_ignores_the_order_of_unordered_factors_and_takes_added_levels(few_steps, name):
    fit = REGRESSORS[name].fit(TRAINING, "cpu")
    predictions = fit.predictor(DESIGN)(LABELS)
    assert predictions.std() > 0
    extended = fit.predictor(DESIGN.with_levels(2, ["G"]))
    assert extended(LABELS[:, ::-1].copy()) == pytest.approx(predictions, abs=1e-5)
    first, second = extended(np.array([[6, 0, 1], [1, 0, 6]]))
    assert first == pytest.approx(second, abs=1e-5)


def test_the_stored_trees_predict_as_scikit_learn_does():
    training = replace(TRAINING, counts=np.ones(len(TRAINING)))
    forest = RandomForestRegressor(random_state=3).fit(
        training.features().toarray(), training.targets
    )
    grid = np.indices((6, 3, 6)).reshape(3, -1).T
    expected = forest.predict(DESIGN.features(grid, DESIGN.level_counts).toarray())
    fit = replace(REGRESSORS["forest"], seed=3).fit(training, "cpu")
    assert fit.predictor(DESIGN)(grid) == pytest.approx(expected, abs=1e-5)


def kernel_parameters(log_std):
    parameters = gaussian_process._initial_parameters(DESIGN, LABELS, np.random.default_rng(0))
    for name, value in parameters.items():
        value.data += torch.from_numpy(np.random.default_rng(1).normal(0, 0.2, value.shape))
        if name.endswith("stds"):
            value.data.fill_(log_std)
    return parameters


def test_the_surrogate_loss_has_the_gradient_of_the_marginal_likelihood():
    parameters = kernel_parameters(log_std=-30)
    labels, targets, weights = TRAINING.labels, TRAINING.targets, TRAINING.weights
    ProductKernel(DESIGN, parameters, RANDOM).likelihood_loss(labels, targets, weights).backward()

    @torch.no_grad()
    def loss(name, step):
        kernel = ProductKernel(DESIGN, parameters | {name: parameters[name] + torch.tensor(step)})
        covariance = kernel(labels, labels).numpy() + np.diag(
            float(kernel.noise_variance) / weights
        )
        return (
            targets @ np.linalg.solve(covariance, targets) + np.linalg.slogdet(covariance)[1]
        ) / 2

    for name, value in parameters.items():
        if value.numel():
            step = 1e-6 * RANDOM.normal(size=value.shape)
            after, before = loss(name, step), loss(name, -step)
            expected = (value.grad.numpy() * step).sum()
            assert (after - before) / 2 == pytest.approx(expected, rel=1e-3, abs=1e-11), name


@torch.no_grad()
def test_the_fitted_kernel_is_the_mean_of_the_sampled_ones():
    parameters, levels = kernel_parameters(log_std=0.5), torch.arange(6)
    kernel, sampled = ProductKernel(DESIGN, parameters), ProductKernel(DESIGN, parameters, RANDOM)
    mean = torch.stack([sampled._between_levels(0, levels, levels) for _ in range(2000)]).mean(0)
    torch.testing.assert_close(kernel._between_levels(0, levels, levels), mean, atol=0.03, rtol=0)
    diagonal = kernel(LABELS, LABELS, is_paired=True)
    torch.testing.assert_close(diagonal, kernel(LABELS, LABELS).diagonal())


def test_stacking_weighs_by_inverse_variance_and_scores_without_the_rows_own_weights():
    errors = np.random.default_rng(0).normal(size=(4000, 3)) * [1, 2, 50]
    assert stacking_weights(errors, np.arange(4000)) == pytest.approx([0.8, 0.2, 0], abs=0.02)
    truth, units = np.zeros(20), np.arange(20)
    changed = np.where(units % 5 == 0, 100.0, truth)
    before, after = (cross_fitted_average(errors[:20], y, units) for y in (truth, changed))
    assert list(before[::5]) == list(after[::5]) and (before[1::5] != after[1::5]).all()


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.99])
def test_intervals_hold_for_small_and_for_large_errors_although_the_process_is_overconfident(
    coverage,
):
    random = np.random.default_rng(0)
    prediction = random.uniform(0, 10, 20_000)
    errors = np.abs(random.standard_t(4, 20_000)) * (0.2 + prediction)
    features = error_features(np.full(20_000, 0.01), prediction[:, None], prediction, 0)
    intervals = Intervals.fit(features[:4000], errors[:4000])
    holds = (errors <= intervals.half_widths(features, coverage))[4000:]
    assert holds.mean() == pytest.approx(coverage, abs=0.02)
    # One width for all rows would miss these by 0.2 at a coverage of 0.5.
    for half in (prediction[4000:] < 5, prediction[4000:] >= 5):
        assert holds[half].mean() == pytest.approx(coverage, abs=0.07)


def test_a_users_method_is_selected_only_for_a_clear_lead_and_if_it_can_be_stored():
    truth, noise = np.arange(200.0), np.random.default_rng(0).normal(size=(2, 200))

    def selected(scale, is_pickled=False):
        predictions = {"gaussian_process": truth + noise[0], "own:Model": truth + scale * noise[1]}
        rows = OutOfFold(np.arange(200)[:, None], truth, np.ones(200), predictions)
        methods = REGRESSORS | {"own:Model": UserRegressor(is_pickled=is_pickled)}
        return select_outcome_model({MEASURED_LEVELS: rows}, "auto", methods, 0).method

    assert [selected(0.5), selected(0.9), selected(0.5, is_pickled=True)] == [
        "own:Model",
        "joined",
        "joined",
    ]
