import numpy as np
import pytest
from scipy.stats import binomtest, ttest_rel

from recombo.data.schema import TESTS
from recombo.report import scoring
from recombo.report.metrics import (
    accuracy,
    paired_difference_interval,
    transfer_error_rate,
    wilson_interval,
)
from recombo.report.verdict import verdict
from recombo.training.targets import ScorablePredictions
from support import samples_of


def scored(rows=10, **right_of_ten):
    """Metrics of methods that get the given number of every ten rows right in each repeat."""
    labels = np.zeros((rows, 2), int)
    samples, tests = samples_of(labels, labels, (2, 2)), []
    for counts in zip(*right_of_ten.values(), strict=True):
        predictions = {
            method: ScorablePredictions(labels + [0, 1] * (np.arange(rows)[:, None] % 10 >= right))
            for method, right in zip(right_of_ten, counts, strict=True)
        }
        details = {method: {} for method in predictions}
        split = scoring.TestSplit(samples, labels, predictions, details, np.zeros(rows, int))
        tests.append(dict.fromkeys(TESTS, split))
    metrics = scoring.score_methods(tests, [np.array([[0, 1], [1, 0]])] * len(tests))
    for method, scores in metrics.items():
        scores["role"] = "selected" if method == "model" else "rival"
    metrics["model"] |= {"chosen": ["slots"] * len(tests), "members": ["slots"]}
    return metrics


def test_a_row_is_right_only_if_every_factor_is():
    labels, predicted = np.zeros((4, 2), int), np.array([[0, 0], [0, 1], [1, 0], [1, 0]])
    assert accuracy(predicted, labels) == 0.25
    assert transfer_error_rate(predicted, labels, np.array([[0, 1]])) == pytest.approx(1 / 3)


def test_repeats_give_a_mean_and_a_paired_interval():
    metrics = scored(model=[9, 6, 8], plain=[5, 3, 3])
    assert metrics["model"]["unseen"] == pytest.approx(23 / 30)
    assert metrics["model"]["unseen_by_repeat"] == {"0": 0.9, "1": 0.6, "2": 0.8}
    assert metrics["model"]["unseen_by_factor"] == pytest.approx({"f0": 1, "f1": 23 / 30})
    assert metrics["model"]["unseen_chance"] == 1 / 2
    assert metrics["plain"]["model_lead"] == pytest.approx(12 / 30)
    paired = ttest_rel([0.9, 0.6, 0.8], [0.5, 0.3, 0.3]).confidence_interval()
    assert metrics["plain"]["model_lead_interval"] == pytest.approx(list(paired))


def test_intervals_over_rows_match_known_answers():
    wilson = binomtest(17, 20).proportion_ci(method="wilson")
    assert wilson_interval(17 / 20, 20) == pytest.approx(list(wilson), abs=1e-6)
    # 30 rows won and 10 lost of 198: (30.5 − 10.5) / 200 ± 1.96·√(0.205 − 0.01) / √200.
    assert paired_difference_interval(30 / 198, 10 / 198, 198) == pytest.approx(
        [0.0388, 0.1612], abs=1e-4
    )


@pytest.mark.parametrize(
    ("rows", "model", "plain", "headline"),
    [
        (1000, [6, 6, 6], [9, 9, 9], "Worse than ordinary practice on unseen combinations, and"),
        (1000, [9, 6, 8], [9, 2, 8], "No clear difference from ordinary practice"),
        (1000, [7], [7], "No clear difference from ordinary practice on unseen combinations."),
        (1000, [9, 6], [8, 3], "Two repeats are too few"),
        (10, [9, 9, 9], [8, 8, 8], "Too few test rows"),
        (1000, [9], [8], "Better than ordinary practice on unseen combinations."),
    ],
)
def test_the_verdict_opens_with_ordinary_practice(rows, model, plain, headline):
    assert verdict(scored(rows, model=model, plain=plain))[0].startswith(headline)


def test_the_verdict_gives_the_gain_and_its_price_before_the_strongest_rival():
    metrics = scored(1000, model=[8], plain=[2], logistic=[3], additive=[9])
    metrics["logistic"]["seen"], metrics["plain"]["area"] = 0.91, 0.5
    metrics["model"] |= {
        "chosen": ["joined"],
        "members": ["slots", "additive"],
        "unseen_share": 0.5,
    }
    headline, ordinary, rival, assumed = verdict(metrics)
    assert headline.endswith("practice on unseen combinations, but worse on seen ones.")
    assert "logistic regression gets 30.0%: a gain of 50.0 points" in ordinary
    assert "80.0% and 91.0%: a loss of 11.0 points" in ordinary
    assert "network gets 20.0% on unseen and 20.0% on seen combinations (area 50.0)" in ordinary
    assert rival.startswith("The selected model is an ensemble of 2 methods (joined).")
    assert "additive, gets 90.0% on unseen" in rival and rival.endswith("10.0 points behind it.")
    assert "expected half of them to be of unseen combinations" in assumed


def test_ordinary_practice_is_the_better_of_the_two_ordinary_methods():
    headline, ordinary, *_ = verdict(scored(1000, model=[8], plain=[9], logistic=[3]))
    assert headline.startswith("Worse") and "an ordinary network gets 90.0%" in ordinary
