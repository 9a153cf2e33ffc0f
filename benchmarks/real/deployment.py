"""The share of holes, prediction sets, drift warnings and empty cells, on the suite's test rows."""

import warnings

import numpy as np
import pandas as pd

import recombo
from recombo.data.readers.features import feature_names
from recombo.data.study import Study
from recombo.model.files import read_model
from recombo.model.inference import Inference
from stored_rows import LabelledBatch, accuracy, as_batch, test_rows
from suite import measure_studies

SHARES = (0, 0.02, 0.5, 1)
BATCH_ROWS = (20, 500)
BATCH_COUNT = 10
COVERAGE = 0.9
DRIFT_SHARE, DRIFT_ROWS, DRIFT_BATCHES = 0.3, 100, 100
EMPTY_SHARES = (0.1, 0.5)


def draw(tests: list[LabelledBatch], share: float, size: int, seed: int) -> list[np.ndarray]:
    """The unprojected rows and the labels of a batch with this share of holes, with replacement."""
    random, unseen = np.random.default_rng(seed), round(share * size)
    picks = [
        (t, random.choice(len(t.labels), n))
        for t, n in zip(tests, (unseen, size - unseen), strict=True)
    ]
    return [
        np.concatenate([vars(t)[key][i] for t, i in picks]) for key in ("unprojected", "labels")
    ]


def gains_of_auto(study: Study) -> dict[str, float]:
    model = read_model(study.outputs / "model")
    inference, tests, gains = Inference(model), test_rows(study, model), {}
    for size in BATCH_ROWS:
        for share in SHARES:
            batches = [draw(tests, share, size, seed) for seed in range(BATCH_COUNT)]
            auto, half = (
                np.mean([accuracy(model, inference, *batch, used) for batch in batches])
                for used in ("auto", 0.5)
            )
            gains[f"gain of `auto`, if {share:.0%} of {size} rows are unseen"] = 100 * (auto - half)
    return gains


def sets_and_warnings(study: Study) -> dict[str, float]:
    model = read_model(study.outputs / "model")
    inference, tests = Inference(model), test_rows(study, model)
    batches = [draw(tests, DRIFT_SHARE, DRIFT_ROWS, seed)[0] for seed in range(DRIFT_BATCHES)]
    has_drifted = [inference.has_drifted(as_batch(model, rows)) for rows in batches]
    figures = {"false drift warnings": 100 * np.mean(has_drifted)}
    for kind, rows in zip(("unseen", "seen"), tests, strict=True):
        values = inference.distribution(rows.batch)
        known = inference.known(rows.batch)
        sets = model.conformal.sets(values, known, COVERAGE, values.most_probable())
        pairs = zip(map(tuple, rows.labels.tolist()), sets, strict=True)
        holds = [truth in members for truth, members in pairs]
        figures[f"{COVERAGE:.0%} prediction sets hold {kind} rows"] = 100 * np.mean(holds)
        figures[f"size of the prediction sets of {kind} rows"] = np.mean(list(map(len, sets)))
    return figures


def empty_cells(study: Study) -> dict[str, float]:
    """Accuracy and confidence with some columns empty, and with their training means instead."""
    stored, figures = read_model(study.outputs / "model"), {}
    if stored.schema.input.kind != "table":
        return {}
    model, (rows, labels) = (
        recombo.load(study.outputs / "model"),
        draw(test_rows(study, stored), 0.5, 1000, 0),
    )
    columns, truth = feature_names(stored.schema.input), list(map(stored.schema.names_of, labels))
    means = stored.projection.invert(np.zeros(stored.projection.width), slice(None))
    for share in EMPTY_SHARES:
        is_empty = np.random.default_rng(0).permutation(len(columns)) < share * len(columns)
        for name, value in (("empty", np.nan), ("mean-filled", means)):
            frame = pd.DataFrame(np.where(is_empty, value, rows), columns=columns)
            with warnings.catch_warnings(action="ignore"):
                found = model.predict(frame, unseen_share=0.5)
            is_right = (found.filter(like="_pred").to_numpy() == truth).all(1)
            cells = f"with {share:.0%} of the cells {name}"
            figures[f"accuracy {cells}"] = 100 * is_right.mean()
            figures[f"confidence {cells}"] = 100 * found["confidence"].mean()
    return figures


if __name__ == "__main__":
    for measure in (gains_of_auto, sets_and_warnings, empty_cells):
        measure_studies(measure)
