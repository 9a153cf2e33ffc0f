"""The estimate for the holes, against the truth.

A finished study of the suite serves as the simulation. Its training rows are a data set whose
holes are the held-out combinations. outputs/model is fitted on all of them, and the test rows are
the truth.
"""

import numpy as np

from recombo.data.grid import combination_ids
from recombo.data.study import Study
from recombo.model.files import read_model
from recombo.model.inference import Inference
from recombo.steps.export import forecast
from stored_rows import test_rows
from suite import measure_studies


def simulate(study: Study) -> dict[str, float]:
    """Whether the interval holds, the estimate's error, and the interval's width."""
    model = read_model(study.outputs / "model")
    unseen, _ = test_rows(study, model)
    predicted = Inference(model).distribution(unseen.batch).most_probable()
    is_correct, holes = (predicted == unseen.labels).all(1), combination_ids(unseen.labels)
    accuracies = [is_correct[holes == hole].mean() for hole in np.unique(holes)]
    estimate = forecast(study.load("infer/choices.json")[0]["left_out"], len(accuracies))
    truth = np.mean(accuracies)
    return {
        "holes: the 90% interval holds": 100 * (estimate["low"] <= truth <= estimate["high"]),
        "holes: error of the estimate": 100 * abs(estimate["expected"] - truth),
        "holes: width of the interval": 100 * (estimate["high"] - estimate["low"]),
    }


if __name__ == "__main__":
    measure_studies(simulate)
