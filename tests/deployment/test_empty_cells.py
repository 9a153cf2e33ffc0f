"""New rows of a table that have empty cells."""

import numpy as np
import pytest

import recombo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def fitted(levels, width, noise, rows=1200, method="auto", settings=()):
    """A model, new rows and their labels, and the true mean of every combination."""
    random = np.random.default_rng(0)
    means = random.normal(size=(levels, 1, width)) + random.normal(size=(levels, width))
    y = random.integers(levels, size=(rows + 600, 2))
    X = means[y[:, 0], y[:, 1]] + noise * random.normal(size=(len(y), width))
    train = np.flatnonzero(y[:rows, 0] != y[:rows, 1])
    model = recombo.Classifier(method, folds=3, settings={"train.steps": 40, **dict(settings)})
    return model.fit(X[train], y[train]).model_, X[rows:], y[rows:], means


def is_right(found, y):
    return (found[["y0_pred", "y1_pred"]].astype(int).values == y).all(1)


@pytest.fixture(scope="module")
def narrow():
    return fitted(6, 12, 0.7)


def test_they_are_nearly_as_good_as_the_other_cells_allow_and_know_it(narrow):
    model, X, y, means = narrow
    distances = np.square(X[:, None, 6:] - means.reshape(36, 12)[:, 6:]).sum(2)
    best = (distances.argmin(1) == 6 * y[:, 0] + y[:, 1]).mean()
    found = model.predict(np.where(np.arange(12) < 6, np.nan, X), coverage=0.9)
    assert is_right(found, y).mean() > best - 0.06
    assert found.confidence.mean() == pytest.approx(is_right(found, y).mean(), abs=0.08)
    pairs = zip(y.astype(str), found.prediction_set, strict=True)
    assert np.mean([tuple(truth) in members for truth, members in pairs]) > 0.87


def test_each_row_is_treated_on_its_own_and_none_is_adapted_to(narrow):
    model, X, _, _ = narrow
    rows = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
    together, whole = (model.predict(r, unseen_share=0.5).confidence for r in (rows, X))
    is_whole = ~np.isnan(rows).any(1)
    assert together[is_whole].values == pytest.approx(whole[is_whole].values, abs=1e-5)
    row = is_whole.argmin()
    alone = model.predict(rows[[row]], unseen_share=0.5).confidence.item()
    assert alone == pytest.approx(together[row], abs=1e-4)
    assert not model.adapt(rows[~is_whole]).adaptations[0]["is_changed"]


@pytest.mark.parametrize(
    "arguments",
    [
        (5, 400, 5.0, 1200, "additive"),
        (46, 24, 0.8, 2500, "additive"),
        (6, 12, 0.7, 1200, "slots", {"model.inputs": "raw", "train.steps": 300}),
    ],
    ids=["wide table", "large grid", "raw inputs"],
)
def test_confidence_follows_accuracy(arguments):
    model, X, y, _ = fitted(*arguments)
    found = model.predict(np.where(np.arange(X.shape[1]) % 2, X, np.nan))
    assert found.confidence.mean() == pytest.approx(is_right(found, y).mean(), abs=0.15)
