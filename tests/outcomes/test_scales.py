"""Bounds, the scale of an outcome, values between levels, and runs without a result."""

import json

import numpy as np
import pandas as pd
import pytest

import recombo
from support import refused

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def grid(**levels):
    return pd.MultiIndex.from_product(levels.values(), names=list(levels)).to_frame(index=False)


def quick(**parameters):
    return recombo.Regressor("additive", folds=3, **parameters)


RUNS = grid(p=list("abcdef"), q=list("uvwxyz"))
STEPS = RUNS.p.factorize()[0] + RUNS.q.factorize()[0]
MEASURED, PLANNED = STEPS < 8, STEPS >= 8


@pytest.mark.parametrize(("start", "step"), [(5, 13), (0.05, 0.13), (5, 5), (70, -10)])
def test_no_limit_is_guessed_from_a_round_number_ties_or_a_sign(few_steps, start, step):
    truth = start + step * STEPS
    model = quick().fit(RUNS[MEASURED], truth[MEASURED])
    assert model.predict(RUNS[PLANNED]) == pytest.approx(truth[PLANNED], abs=abs(step) / 10)


def test_given_bounds_hold_and_a_measurement_beyond_them_is_refused(few_steps):
    runs = RUNS.assign(rate=5 + 13 * STEPS)
    model = quick(bounds={"rate": (-np.inf, 100)}).fit(runs[MEASURED], "rate")
    assert (model.predict(runs[PLANNED]) == 100).all()
    assert model.predict_interval(runs).max() == 100
    with refused("row 24", "rate is 109", "bounds"):
        model.fit(runs, "rate")
    with refused("bounds for yield"):
        quick(bounds={"yield": [0, 100]}).fit(runs, "rate")
    with refused("[lowest, highest]"):
        quick(bounds={"rate": [100, 0]}).fit(runs, "rate")


@pytest.mark.parametrize(
    ("curve", "measured", "asked"),
    [
        (lambda t: 30 * np.sin(t / 30), [20, 40, 60, 80, 100], [30, 50, 70, 90]),
        (lambda t: -0.05 * (t - 55) ** 2, [20, 60, 100], [30, 45, 80]),
        (lambda t: 50 * t / (t + 30), [1, 10, 100, 1000], [3, 30, 300]),
        (lambda t: 20 * np.sqrt(t), [1, 4], [2, 3]),
    ],
)
def test_intervals_hold_between_numeric_levels(few_steps, curve, measured, asked):
    def table(values, seed):
        runs = grid(p=list("abcdefgh"), t=values)
        noise = np.random.default_rng(seed).normal(0, 0.5, len(runs))
        return runs.assign(rate=200 + 10 * runs.p.factorize()[0] + curve(runs.t) + noise)

    model, planned = quick().fit(table(measured, 0), "rate"), table(asked, 1)
    low, high = model.predict_interval(planned).T
    assert planned.rate.between(low, high).mean() >= 0.85
    line = np.interp(planned.t, measured, curve(np.array(measured))) - curve(planned.t)
    assert model.predict(planned) == pytest.approx((planned.rate + line).values, abs=2)


def test_intervals_widen_beyond_the_measured_range(few_steps):
    runs, planned = grid(p=list("abcdefgh"), t=[20, 40, 60]), grid(p=list("abcd"), t=[80, 100])
    rates = [10 * rows.p.factorize()[0] + 30 * np.sin(rows.t / 30) for rows in (runs, planned)]
    low, high = quick().fit(runs, rates[0].values).predict_interval(planned).T
    assert rates[1].between(low, high).all()


def test_equal_results_give_intervals_up_to_the_bounds_and_varied_suggestions(few_steps):
    runs = RUNS[MEASURED].sample(12, random_state=0).assign(rate=0.0)
    with pytest.warns(UserWarning, match="Every rate so far is equal"):
        batch = quick(bounds={"rate": [0, 100]}).fit(runs, "rate").suggest(4)
    assert (batch.rate_low == 0).all() and (batch.rate_high == 100).all()
    assert batch.p.nunique() >= 3 and batch.q.nunique() >= 3
    assert np.isinf(quick().fit(runs, "rate").predict_interval(runs)).all()


@pytest.mark.parametrize("floor", [0, 1e-9])
def test_ten_orders_of_magnitude_are_modelled_on_a_log_scale(few_steps, tmp_path, floor):
    truth = 10.0 ** (STEPS - 10 + np.random.default_rng(0).normal(0, 0.05, 36))
    is_run = np.arange(36) % 5 != 3
    quick().fit(RUNS[is_run], np.where(truth > floor, truth, 0)[is_run]).save(tmp_path)
    found = recombo.load(tmp_path).predict(RUNS[~is_run])
    assert (found.y_pred / truth[~is_run]).between(0.3, 3).all()


def test_yields_with_many_zeros_stay_linear(few_steps):
    # The gap between zero and a trace explains most of the variance on a log scale.
    runs = grid(p=list("abcdefgh"), q=list("stuvwxyz"))
    p, q = (runs[name].factorize()[0] for name in "pq")
    truth = np.where(p < 3, 0, 0.01 + 14 * q + np.random.default_rng(0).random(64) * (q > 0))
    (fit,) = quick().fit(runs, truth).model_.stored.outcomes
    assert fit.knee == 0


def test_a_wide_outcome_whose_effects_add_stays_linear(few_steps):
    truth = 0.01 + 3.0 ** RUNS.p.factorize()[0] + 3.0 ** RUNS.q.factorize()[0] - 2
    is_run = np.arange(36) % 5 != 3
    model = quick().fit(RUNS[is_run], truth[is_run])
    assert model.predict(RUNS[~is_run]) == pytest.approx(truth[~is_run], abs=1)


def test_a_run_is_not_suggested_again_for_a_rounding_error(few_steps):
    runs = grid(p=list("abcd"), t=[0.1, 0.2, 0.3]).assign(rate=np.arange(12.0))[1:]
    scope = grid(p=list("abcd"), t=np.arange(0.1, 0.35, 0.1))
    batch = quick().fit(runs, "rate").suggest(4, possible=scope)
    assert batch[["p", "t"]].values.tolist() == [["a", 0.1]]


def test_a_study_suggests_no_run_that_is_pending_or_held_out(few_steps, tmp_path):
    rates = pd.Series(10.0 ** (STEPS / 2)).where(MEASURED).astype(object)
    rates[[23, 29]] = [None, "running"]
    RUNS.assign(rate=rates)[MEASURED | RUNS.index.isin([23, 29])].to_csv(tmp_path / "t.csv")
    data = {"path": "t.csv", "factors": "p,q", "outcome": "rate", "bounds": {"rate": [0, None]}}
    recombo.run(tmp_path, {f"data.{key}": v for key, v in data.items()} | {"methods.folds": 2})
    expected = RUNS[PLANNED].drop([23, 29])
    for name in ("model", "deploy"):
        batch = recombo.load(tmp_path / "outputs" / name).suggest(36)
        assert sorted(batch.p + batch.q) == sorted(expected.p + expected.q)
    assert json.loads((tmp_path / "outputs/infer/choices.json").read_text())[0][0]["scale"] == "log"
    assert "on a log scale" in (tmp_path / "outputs/report.html").read_text()


def test_a_study_of_equal_results_finishes(few_steps, tmp_path):
    settings = {"data.outcome": "rate", "methods.folds": 2}
    metrics = recombo.run(tmp_path, settings, X=RUNS[MEASURED].assign(rate=0), y="rate")
    assert metrics["model"]["interval_width"] is None and metrics["model"]["coverage"] == 1
