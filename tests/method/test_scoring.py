import numpy as np
import pytest
from scipy.stats import ttest_rel

from recombo.metrics import accuracy, transfer_error_rate
from recombo.report.verdict import verdict
from recombo.scoring import score_methods


def scored(**right_of_ten):
    """Metrics of methods that get the given number of ten rows right in each repeat."""
    labels = np.zeros((10, 2), int)
    predictions = {
        (method, repeat, split): labels + [0, 1] * (np.arange(10)[:, None] >= right)
        for method, counts in right_of_ten.items()
        for repeat, right in enumerate(counts)
        for split in ("test_seen", "test_unseen")
    }
    truth = {key[1:]: labels for key in predictions}
    return score_methods(predictions, truth, [labels] * len(right_of_ten["model"]), ["a", "b"])


def test_a_row_is_right_only_if_every_factor_is():
    labels, predicted = np.zeros((4, 2), int), np.array([[0, 0], [0, 1], [1, 0], [1, 0]])
    assert accuracy(predicted, labels) == 0.25
    assert transfer_error_rate(predicted, labels, np.array([[0, 1]])) == pytest.approx(1 / 3)


def test_repeats_give_a_mean_and_a_paired_interval():
    metrics = scored(model=[9, 6, 8], plain=[5, 3, 3])
    assert metrics["model"]["unseen"] == pytest.approx(23 / 30)
    assert metrics["model"]["unseen_by_repeat"] == {"0": 0.9, "1": 0.6, "2": 0.8}
    assert metrics["model"]["unseen_by_factor"] == pytest.approx({"a": 1, "b": 23 / 30})
    paired = ttest_rel([0.9, 0.6, 0.8], [0.5, 0.3, 0.3]).confidence_interval()
    assert metrics["plain"]["model_lead_interval"] == pytest.approx(list(paired))


@pytest.mark.parametrize(
    ("linear", "opening"),
    [
        ([9, 9, 9], "The method does not beat the best baseline, linear"),
        ([9, 2, 8], "The lead over the best baseline, linear (63.3%), is within the noise"),
        ([1, 1, 1], "The model gets 76.7% of unseen combinations right, 40.0 points more"),
    ],
)
def test_the_verdict_gives_bad_news_first(linear, opening):
    assert verdict(scored(model=[9, 6, 8], plain=[5, 3, 3], linear=linear)).startswith(opening)
