import numpy as np

from recombo.model.shifts.adaptation import Adaptation, AdaptationConfig


def test_a_hole_that_took_the_wrong_cluster_keeps_its_own_rows():
    random, width = np.random.default_rng(0), 60
    seen, hole = 0.7 * random.normal(size=(2, width))
    own, foreign = hole + 1.5 * random.normal(size=(2, width))
    state = Adaptation(
        basis=np.eye(width),
        variances=np.full(width, 1.5**2),
        means=np.stack([seen, hole]),
        is_seen=np.array([True, False]),
        counts=np.array([50.0]),
        totals=50 * foreign[None],
        config=AdaptationConfig((0.5, 0.5, 0.0)),
    )
    rows = own + random.normal(size=(100, width))
    before = np.log(np.full((100, 2), [0.2, 0.8]))
    assert (state.adapt_log_probabilities(before, rows).argmax(1) == 1).mean() > 0.95
