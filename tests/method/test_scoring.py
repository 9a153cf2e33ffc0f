from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp, ttest_rel
from sklearn.metrics import r2_score

from recombo.data.schema import TESTS
from recombo.data.tasks import colored_shapes
from recombo.report import scoring
from recombo.report.metrics import (
    accuracy,
    jackknife_margin,
    summary,
    transfer_error_rate,
    wilson_interval,
)
from recombo.report.verdict import opening_table, result_table, verdict
from recombo.steps.outcomes import OutcomeTest
from recombo.training.targets import TARGETS, ScorablePredictions
from support import samples_of


def split_of(is_right, labels=None, margins=None, groups=None):
    """A test split in which each method gets the marked rows right."""
    count = len(is_right["model"])
    labels = np.zeros((count, 2), int) if labels is None else labels
    samples, predictions, details = samples_of(labels, labels, (4, 4)), {}, {}
    if groups is not None:
        samples = replace(samples, sources=groups.astype(str)[:, None])
    for method, right in is_right.items():
        found = labels + [0, 1] * ~right[:, None]
        predictions[method], details[method] = ScorablePredictions(found), {}
        for prefix in ("", "closed_") if margins else ():
            arrays = {"margin": margins[method], "best_seen": found, "best_hole": found}
            details[method] |= {prefix + key: array for key, array in arrays.items()}
    return scoring.TestSplit(samples, labels, predictions, details, np.zeros(count, int))


def metrics_of(tests, chosen="slots"):
    trained = [np.array([[0, 1], [1, 0]])] * len(tests)
    metrics = scoring.score_methods(tests, [chosen] * len(tests), trained)
    for method, scores in metrics.items():
        scores["role"] = "selected" if method == "model" else "rival"
    metrics["model"]["members"] = [chosen]
    return metrics


def scored(rows=10, chosen="slots", **right_of_ten):
    """Metrics of methods that get the given number of every ten rows right in each repeat."""
    tests = []
    for counts in zip(*right_of_ten.values(), strict=True):
        is_right = np.arange(rows) % 10 < np.array(counts)[:, None]
        tests.append(dict.fromkeys(TESTS, split_of(dict(zip(right_of_ten, is_right, strict=True)))))
    return metrics_of(tests, chosen)


def test_a_row_is_right_only_if_every_factor_is():
    labels, predicted = np.zeros((4, 2), int), np.array([[0, 0], [0, 1], [1, 0], [1, 0]])
    assert accuracy(predicted, labels) == 0.25
    assert transfer_error_rate(predicted, labels, np.array([[0, 1]])) == pytest.approx(1 / 3)


def test_an_exact_image_counts_as_its_own_combination_however_bright_it_is():
    rows = colored_shapes(200, np.random.default_rng(0))["train"].sample()
    outputs = TARGETS["image"].values(rows)
    assert outputs.dtype == np.uint8 and outputs.max() == 255
    found = TARGETS["image"].scorable(outputs, rows, rows)
    assert found.error == 0 and (found.values == rows.labels).all()


def test_repeats_give_a_mean_and_a_paired_interval():
    metrics = scored(model=[9, 6, 8], plain=[5, 3, 3])
    assert metrics["model"]["unseen"] == pytest.approx(23 / 30)
    assert metrics["model"]["unseen_by_repeat"] == {"0": 0.9, "1": 0.6, "2": 0.8}
    assert metrics["model"]["unseen_by_factor"] == pytest.approx({"f0": 1, "f1": 23 / 30})
    assert metrics["model"]["unseen_chance"] == 1 / 14
    assert metrics["plain"]["model_lead"] == pytest.approx(12 / 30)
    paired = ttest_rel([0.9, 0.6, 0.8], [0.5, 0.3, 0.3]).confidence_interval()
    assert metrics["plain"]["model_lead_interval"] == pytest.approx(list(paired))


def test_intervals_over_rows_match_known_answers():
    wilson = binomtest(17, 20).proportion_ci(method="wilson")
    assert wilson_interval(17 / 20, 20) == pytest.approx(list(wilson), abs=1e-6)
    values = np.random.default_rng(0).normal(size=30)
    low, high = ttest_1samp(values, 0).confidence_interval()
    assert jackknife_margin([(values, np.arange(30))]) == pytest.approx((high - low) / 2)
    # Copies of a row within its group add no evidence.
    copies = (values.repeat(5), np.arange(30).repeat(5))
    assert jackknife_margin([copies]) == pytest.approx((high - low) / 2)
    assert jackknife_margin([(values, np.zeros(30, int))]) is None


def test_the_interval_of_a_gain_in_area_covers_the_truth_where_groups_err_together():
    random, draws = np.random.default_rng(0), []
    for _ in range(150):
        groups, splits = np.arange(12).repeat(random.integers(3, 25, 12)), {}
        # Both methods are equally good on average, but each suits some groups better.
        skill = {method: random.normal(1, 1, 12)[groups] for method in ("model", "plain")}
        for split, sign in zip(("test_seen", "test_unseen"), (-1, 1), strict=True):
            is_right = {m: s + random.normal(size=len(s)) > 0 for m, s in skill.items()}
            margins = {m: sign * s + random.normal(size=len(s)) for m, s in skill.items()}
            splits[split] = split_of(is_right, margins=margins, groups=groups)
        draws.append(metrics_of([splits])["plain"]["model_area_lead_row_interval"])
    low, high = np.transpose(draws)
    assert 0.9 < ((low < 0) & (high > 0)).mean() < 0.995


def test_the_interval_of_a_gain_in_r2_matches_its_spread_over_new_samples():
    random, leads, margins = np.random.default_rng(0), [], []
    for _ in range(200):
        truth = random.normal(size=200)
        noise = random.normal(size=(2, 200))
        found = {"model": truth + 0.3 * noise[0], "forest": 0.5 * truth + 0.5 * noise[1]}
        test = OutcomeTest(None, truth, found, *[None] * 4)
        leads.append(r2_score(truth, found["model"]) - r2_score(truth, found["forest"]))
        margins.append(scoring._margin_of_r2_lead([test], np.arange(200), "forest"))
    assert np.mean(margins) == pytest.approx(1.96 * np.std(leads), rel=0.15)


@pytest.mark.parametrize(
    ("rows", "model", "plain", "headline"),
    [
        (1000, [6, 6, 6], [9, 9, 9], "Worse than ordinary practice on unseen combinations."),
        (1000, [9, 6, 8], [9, 2, 8], "No clear difference from ordinary practice"),
        (1000, [7], [7], "No clear difference from ordinary practice on unseen combinations."),
        (10, [9, 9, 9], [8, 8, 8], "Too few independent test rows"),
        (1000, [9], [8], "Better than ordinary practice on unseen combinations."),
        # Further repeats that agree never weaken the verdict, and one that disagrees does.
        (1000, [9, 6], [8, 3], "Better than ordinary practice on unseen combinations."),
        (1000, [9, 6], [5, 7], "No clear difference from ordinary practice"),
        (1000, [9, 6, 9], [8, 3, 2], "on unseen combinations. Every repeat agrees on that"),
    ],
)
def test_the_verdict_opens_with_ordinary_practice(rows, model, plain, headline):
    assert headline in verdict(scored(rows, model=model, plain=plain))[0]


def test_a_gain_that_is_only_bought_with_seen_rows_is_not_called_better_overall():
    random, splits = np.random.default_rng(0), {}
    for split, sign in zip(("test_seen", "test_unseen"), (-1, 1), strict=True):
        margin = sign + random.normal(size=1000)
        # The two methods differ only in a bias towards the holes.
        margins = {"model": margin + 1, "plain": margin - 1}
        splits[split] = split_of(dict.fromkeys(margins, np.ones(1000, bool)), margins=margins)
        for method, values in margins.items():
            found = splits[split].truth + (sign * values < 0)[:, None]
            splits[split].predictions[method] = ScorablePredictions(found)
    assert verdict(metrics_of([splits]))[0] == (
        "No clear difference from ordinary practice overall, "
        "but better on unseen combinations and worse on seen combinations."
    )


def test_the_opening_has_the_better_ordinary_method_and_the_strongest_rival():
    metrics = scored(1000, model=[8], plain=[2], logistic=[3], additive=[9])
    header, model, ordinary, rival = opening_table(metrics)
    assert header == ("method", "unseen %", "seen %", "model's gain on unseen (95% interval)")
    assert model == ("the model", "80.0", "80.0", "")
    assert ordinary == ("ordinary practice: logistic", "30.0", "30.0", "+50.0 (+46.9 to +53.1)")
    assert rival[0] == "strongest rival: additive" and rival[3].startswith("-10.0 (")
    assert verdict(metrics)[0].endswith("The strongest rival does better than the model.")


def test_the_selected_method_is_not_its_own_rival_and_has_no_lead_over_itself():
    metrics = scored(1000, "additive", model=[8], additive=[8], plain=[2], linear=[5])
    assert result_table(metrics)[2] == ("additive", "80.0", "80.0", "is the model")
    assert summary(metrics)["best_rival"]["name"] == "linear"
    assert summary(metrics)["model"]["lead"] == pytest.approx(0.3)
    plain = scored(1000, "plain", model=[8], plain=[8], linear=[5])
    assert verdict(plain)[0] == "Validation found nothing better than ordinary practice."


def test_the_verdict_tells_of_a_failing_combination_that_the_mean_over_rows_hides():
    counts = [450, 450, 20, 20, 20, 20, 20]
    labels = np.array([[0, 0], [1, 1], [2, 2], [3, 0], [0, 2], [2, 0], [1, 2]]).repeat(counts, 0)
    is_right = {"model": np.arange(1000) < 980, "plain": np.arange(1000) < 450}
    split = split_of(is_right, labels, groups=np.arange(1000) % 50)
    metrics = metrics_of([dict.fromkeys(TESTS, split)])
    assert metrics["model"]["unseen_by_combination"] == pytest.approx(6 / 7)
    assert metrics["plain"]["unseen_by_combination"] == pytest.approx(1 / 7)
    assert metrics["model"]["worst_combination"] == 0
    metrics["model"]["validation_unseen"] = 0.76
    headline, _, evidence, selected = verdict(metrics)
    assert headline.endswith("The model fails on at least one held-out combination.")
    worst = " / ".join(split.rows.schema.names_of([1, 2]))
    assert f"is 85.7%. The worst, {worst}, gets 0.0% of 20 rows right." in evidence
    assert "only 2 of the combinations" in evidence
    assert "1,000 rows, in 50 independent groups" in evidence
    assert "76.0% on unseen combinations" in selected
