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
from suite import print_table, studies


def simulate(study: Study) -> list[float]:
    """Whether the interval holds, the estimate's error, and the interval's width."""
    model = read_model(study.outputs / "model")
    unseen, _ = test_rows(study, model)
    predicted = Inference(model).distribution(unseen.batch).most_probable()
    is_correct, holes = (predicted == unseen.labels).all(1), combination_ids(unseen.labels)
    accuracies = [is_correct[holes == hole].mean() for hole in np.unique(holes)]
    estimate = forecast(study.load("infer/choices.json")[0]["left_out"], len(accuracies))
    truth = np.mean(accuracies)
    return [
        estimate["low"] <= truth <= estimate["high"],
        abs(estimate["expected"] - truth),
        estimate["high"] - estimate["low"],
    ]


def main() -> None:
    names, finished = zip(*studies(), strict=True)
    results = np.array(list(map(simulate, finished)))
    by_set = {name: results[np.array(names) == name] for name in names} | {"mean": results}
    rows = []
    for name, runs in by_set.items():
        _, error, width = runs.mean(0)
        holds = f"{runs[:, 0].sum():.0f} of {len(runs)}"
        rows.append([name, holds, f"{100 * error:.1f}", f"{100 * width:.1f}"])
    print_table(["set", "interval holds", "error", "width"], rows)


if __name__ == "__main__":
    main()
