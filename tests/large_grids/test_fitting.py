"""Whole models on grids that are too large to enumerate."""

import numpy as np
import pytest

import recombo
from catalogues import BRIEF, clustered_cells, random_cells, rows_of
from recombo.core.params import settings_from
from recombo.data.projection import View
from recombo.methods import METHODS
from recombo.methods.base import TrainingContext
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores
from recombo.model.calibration import softmax_of
from recombo.model.hole_prior import HolePrior, fit_plausibility
from recombo.steps.context import FeatureSpace, fit_projection, fold_parts
from support import samples_of

pytestmark = pytest.mark.filterwarnings("ignore:The grid has")


@pytest.fixture(autouse=True)
def _one_view(monkeypatch):
    """These rows are Gaussian, and comparing views of them would take a third of each fit."""
    monkeypatch.setattr("recombo.steps.project.candidate_views", lambda *_: [View()])


def test_one_more_level_past_the_limit_of_enumeration_costs_no_accuracy():
    scores = []
    for levels in ((44, 45), (45, 45)):
        cells, options = random_cells(levels, 400), {"width": 48, "noise": 0.5, "interaction": 1.2}
        classifier = recombo.Classifier("mixed_effects", folds=2, settings=BRIEF)
        classifier.fit(*rows_of(cells[:320], levels, each=6, **options))
        tests = [
            rows_of(part, levels, each=3, seed=1, **options) for part in np.split(cells, [320])
        ]
        scores.append([classifier.score(*test) for test in tests])
    (seen, unseen), (large_seen, large_unseen) = scores
    assert min(seen, large_seen) > 0.99
    assert large_unseen > unseen - 0.05 > 0.5


def test_the_networks_grow_with_the_levels():
    levels, options = (60, 120), {"width": 96, "noise": 2.6}
    cells = random_cells(levels, 800)
    rows = samples_of(*rows_of(cells[:600], levels, each=6, **options)[::-1], levels)
    features = FeatureSpace(fit_projection(rows, View(), None), is_projected=True)
    training, (fold, _) = (
        features.training_set(rows),
        list(features.holdouts(fold_parts(rows, 2, 0))),
    )
    settings = settings_from({"data.path": "X", "data.factors": "f0,f1"})
    context, grid = TrainingContext(settings, 0, training, fold, [], training.rows), Grid.of(rows)
    inputs, labels = rows_of(cells[600:], levels, each=3, seed=1, **options)
    accuracy = {}
    for name in ("additive", "slots", "seen_softmax", "logistic", "plain"):
        fit = METHODS[name].candidates(context)[0].fit(training, "cpu")
        scores = fit.scorer(grid, "cpu", "fp32")(features.projection(inputs))
        accuracy[name] = (softmax_of(scores, grid).most_probable() == labels).all(1).mean()
    assert accuracy["slots"] > accuracy["additive"] - 0.07 > 0.4, accuracy
    assert min(accuracy["plain"], accuracy["seen_softmax"]) > 0.7 * accuracy["logistic"], accuracy


@pytest.mark.parametrize("levels", [(40, 45), (60, 50)], ids=["enumerated", "shortlisted"])
def test_the_search_separates_factors_that_share_few_features(levels):
    cells = random_cells(levels, 500)
    settings = {"train.steps": 20, "methods.compare": ["additive"]}
    classifier = recombo.Classifier("slots", folds=2, settings=settings)
    unseen = classifier.fit(*rows_of(cells, levels, each=5)).validation_["unseen"]
    assert unseen["encoder_only"] + 0.1 < unseen["slots"] > unseen["additive"] - 0.03


def test_six_weak_factors_get_honest_probabilities_and_sets():
    levels = (10,) * 6
    cells = random_cells(levels, 2600)
    classifier = recombo.Classifier("additive", folds=3, settings=BRIEF)
    classifier.fit(*rows_of(cells[:2000], levels, each=2, width=40, noise=2.8))
    inputs, labels = rows_of(cells[2000:], levels, each=1, width=40, noise=2.8, seed=1)
    with pytest.warns(UserWarning, match="cut to their 1,000 likeliest"):
        classifier.model_.predict(inputs[:50], coverage=0.998)
    frame = classifier.model_.predict(inputs, coverage=0.5, unseen_share=1)
    predicted = frame.filter(like="_pred").drop(columns="prediction_set", errors="ignore")
    is_correct = predicted.to_numpy(int) == labels
    assert 0.3 < is_correct.mean() < 0.85
    assert frame.filter(like="_confidence").to_numpy().mean() == pytest.approx(
        is_correct.mean(), abs=0.06
    )
    sets = zip(labels.astype(str).tolist(), frame.prediction_set, strict=True)
    assert np.mean([tuple(truth) in members for truth, members in sets]) == pytest.approx(
        0.5, abs=0.08
    )
    for probabilities in classifier.predict_proba(inputs):
        assert probabilities.min() > 0 and probabilities.sum(1) == pytest.approx(1)


def noisy_folds(cells, levels):
    """Four folds of a method that is unsure of every row."""
    random, folds = np.random.default_rng(0), []
    for number in range(4):
        is_left_out = np.arange(len(cells)) % 8 == number
        grid = Grid(levels, np.unique(cells[~is_left_out], axis=0))
        labels = np.vstack([cells[is_left_out].repeat(3, 0), grid.trained[::3]])
        logits = 1.5 * random.normal(size=(len(labels), sum(levels)))
        logits[np.arange(len(labels))[:, None], labels + np.array([0, levels[0]])] += 2.25
        folds.append((labels, softmax_of(Scores(grid.from_level_logits(logits)), grid)))
    return folds


@pytest.mark.parametrize("levels", [(40, 45), (60, 50)], ids=["enumerated", "shortlisted"])
def test_plausibility_is_learnt_only_where_the_filled_cells_have_a_pattern(levels):
    assert fit_plausibility(noisy_folds(random_cells(levels, 300), levels), None) is None
    folds = noisy_folds(clustered_cells(levels, 300), levels)
    plausibility, gains = fit_plausibility(folds[:3], None), []
    labels, before = folds[3]
    after = HolePrior(before.grid, plausibility, is_gated=False).apply(before)
    for found in (before, after):
        gains.append((found.best_seen_and_hole()[1] == labels).all(1).sum())
    assert gains[1] > 1.5 * gains[0]


def test_the_names_of_the_levels_count_only_if_they_say_more():
    levels, random = (150, 150), np.random.default_rng(0)
    folds = noisy_folds(clustered_cells(levels, 420), levels)
    telling = np.eye(5)[np.arange(300) % 5]
    assert fit_plausibility(folds, telling).weights[2] > 0.3
    found = fit_plausibility(folds, random.normal(size=(300, 16)))
    assert found is None or found.name_vectors is None
