"""The estimates for the holes, against the truth.

A finished study of the suite serves as the simulation. Its training rows are a data set whose
holes are the held-out combinations. outputs/model is fitted on all of them, and the test rows are
the truth.
"""

import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from scipy.stats import spearmanr
from threadpoolctl import threadpool_limits

from recombo.backends.local import InProcessBackend
from recombo.core.progress import no_progress
from recombo.data.grid import is_among
from recombo.data.schema import FINAL_FIT
from recombo.data.study import Study
from recombo.methods.networks import SLOTS
from recombo.model.files import read_model
from recombo.model.inference import Batch, Inference
from recombo.steps.context import load_features, network_rows, raw_rows
from recombo.steps.export import assess_holes
from recombo.steps.selection import Selection
from recombo.steps.validation import Candidate
from suite import print_table, studies


def simulate(study: Study) -> list[float]:
    """Whether the interval holds, the estimate's error, the width, and the rank correlation."""
    model = read_model(study.outputs / "model")
    stored = unpack_results(read_result(study.outputs / "baselines/candidates-0"))
    candidates = {name: Candidate.from_stored(result) for name, result in stored.items()}
    candidates[SLOTS] = Candidate(SLOTS, model.network_fit.notes, model.network_fit)
    selection = Selection(model.method, candidates, {model.method: model.calibration}, {})
    rows, features = raw_rows(study, 0, FINAL_FIT), load_features(study, 0)
    backend, folds = InProcessBackend(study.settings), study.settings.methods.folds
    with threadpool_limits(1):
        estimate = assess_holes(rows, features, selection, None, folds, 0, backend, no_progress)

    test = network_rows(study, 0, ["test_unseen"]).sample()
    is_correct = (
        Inference(model).distribution(Batch(test.inputs)).most_probable() == test.labels
    ).all(1)
    expected, truth = [], []
    for hole in estimate["holes"]:
        if (is_of_hole := is_among(test.labels, np.array([hole["levels"]]))).any():
            expected.append(hole["expected"])
            truth.append(is_correct[is_of_hole].mean())
    with warnings.catch_warnings(action="ignore"):
        # Two holes have no ranking to speak of.
        correlation = spearmanr(expected, truth)[0] if len(truth) > 2 else np.nan
    return [
        estimate["low"] <= np.mean(truth) <= estimate["high"],
        abs(estimate["expected"] - np.mean(truth)),
        estimate["high"] - estimate["low"],
        correlation,
    ]


def main() -> None:
    names, finished = zip(*studies(), strict=True)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as processes:
        results = np.array(list(processes.map(simulate, finished)))
    by_set = {name: results[np.array(names) == name] for name in names} | {"mean": results}
    rows = []
    for name, runs in by_set.items():
        with warnings.catch_warnings(action="ignore"):
            _, error, width, correlation = np.nanmean(runs, 0)
        holds = f"{runs[:, 0].sum():.0f} of {len(runs)}"
        ranking = "" if np.isnan(correlation) else f"{correlation:.2f}"
        rows.append([name, holds, f"{100 * error:.1f}", f"{100 * width:.1f}", ranking])
    print_table(["set", "interval holds", "error", "width", "rank correlation"], rows)


if __name__ == "__main__":
    main()
