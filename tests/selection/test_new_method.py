"""A subclass of `Method` and an entry in `METHODS` are all that a new method needs."""

import numpy as np

import recombo
from recombo.methods import METHODS
from recombo.methods.base import Method
from recombo.methods.scores import Scores
from support import QUICK, additive_samples


class LeastSquares(Method):
    description = "Least squares on one-hot levels."

    def fit(self, options, training, device):
        features, labels = training.features()
        counts = zip(training.rows.schema.level_counts, labels.T, strict=True)
        targets = np.hstack([np.eye(count)[levels] for count, levels in counts])
        return Result({"weights": np.linalg.lstsq(features, targets)[0]})

    def scorer(self, fitted, grid, device, precision):
        return lambda inputs: Scores(grid.from_level_logits(inputs @ fitted.arrays["weights"]))


def test_a_new_method_is_validated_tested_reported_and_stored(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "least_squares", LeastSquares())
    samples = additive_samples()
    settings = QUICK | {"tune.trials": 0, "methods.choose": "least_squares"}
    scores = recombo.run(tmp_path, settings, X=samples.inputs, y=samples.labels)["least_squares"]
    assert scores["role"] == "rival" and min(scores["area"], scores["validation_unseen"]) > 0.7
    assert LeastSquares.description in (tmp_path / "outputs/report.html").read_text()
    model = recombo.load(tmp_path / "outputs/model")
    assert model.method == "least_squares"
    assert (model.predict(samples.inputs).y0_pred.astype(int) == samples.labels[:, 0]).mean() > 0.9
