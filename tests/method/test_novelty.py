import numpy as np
import pytest

from recombo.data.projection import Projection, View
from recombo.methods.grid import Grid
from recombo.model.shifts.novelty import MEDIAN_NOVELTY, fit_novelty
from support import additive_samples


def fitted(samples, view=View()):  # noqa: B008 (frozen)
    """Novelty by a fit without the diagonal, and the diagonal's rows."""
    is_held = samples.labels[:, 0] == samples.labels[:, 1]
    training = samples.take(~is_held)
    projection, grid = Projection.fit(view, training.inputs, True), Grid.of(training)
    novelty = fit_novelty(training, projection)
    return lambda rows: novelty(projection, grid, rows), samples.inputs[is_held]


@pytest.mark.parametrize(
    "counts, each, features", [((5, 5), 40, 12), ((5, 5), 40, 400), ((50, 45), 2, 40)]
)
def test_a_hole_is_ordinary_and_foreign_rows_are_not(counts, each, features):
    score, holes = fitted(additive_samples(counts, each, features))
    ordinary = score(holes)
    assert (
        MEDIAN_NOVELTY / 5 < np.median(ordinary) < 2 * MEDIAN_NOVELTY
        and (ordinary > 0.5).mean() < 0.05
    )
    assert len(set(ordinary)) == len(holes)
    noise = holes.std() * np.random.default_rng(0).normal(size=holes.shape)
    for foreign in (1000 * holes, 1e37 * holes, noise, 0 * holes, np.nan * holes):
        assert np.median(score(foreign)) > 0.9 and score(foreign).max() <= 1


def test_what_the_projection_drops_is_noticed():
    samples = additive_samples((5, 5), 40, 400)
    score, holes = fitted(samples)
    training = samples.inputs[samples.labels[:, 0] != samples.labels[:, 1]]
    projection = Projection.fit(View(), training, True)
    dropped = np.linalg.svd(projection.arrays["basis"])[0][:, -1] * projection.arrays["scale"]
    assert projection(holes + 10 * dropped) == pytest.approx(projection(holes), abs=1e-3)
    assert score(holes + 10 * dropped).min() > 0.9


def test_a_squashed_view_still_notices_a_gain():
    score, holes = fitted(additive_samples((5, 5), 40), View((), True))
    assert score(1000 * holes).min() > 0.9 and np.median(score(holes)) < 0.15
