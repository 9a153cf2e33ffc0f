"""What adapting gains on the suite's test rows, by the batch that it gets, and its cost."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

import recombo
from recombo.data.grid import combination_ids
from recombo.data.study import Study
from recombo.model.adapting import adapt_to_batch
from recombo.model.files import read_model
from recombo.model.inference import Inference
from recombo.model.model import Model
from stored_rows import accuracy, as_batch, test_rows
from suite import print_table, studies

NARROW_BATCHES = 4


def batches(unseen: np.ndarray, seen: np.ndarray) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    pooled = random.permutation(np.concatenate([unseen, seen]))
    return {
        **{f"{size} rows": pooled[:size] for size in (10, 30, 100, 300)},
        "all the test rows": pooled,
        "one unseen row in twenty": np.concatenate(
            [seen, random.permutation(unseen)[: len(seen) // 19]]
        ),
        "seen combinations alone": seen,
        "foreign: each feature shuffled on its own": random.permuted(pooled, axis=0),
        "foreign: every row times five": 5 * pooled,
        "blank: every value zero": 0 * pooled,
        "one row, repeated": pooled[[0] * len(pooled)],
    }


def narrow_batches(labels: np.ndarray, is_hole: np.ndarray) -> Iterator[tuple]:
    """The name of each kind of batch of few combinations, and the mask of one such batch."""
    random, cells = np.random.default_rng(0), combination_ids(labels)
    holes = random.permutation(np.unique(cells[is_hole]))
    for hole in holes[:NARROW_BATCHES]:
        yield "one hole", cells == hole
        yield "one hole and all seen rows", (cells == hole) | ~is_hole
        yield "three holes", np.isin(cells, random.permutation(holes)[:3])
        yield "one level", labels[:, 0] == labels[cells == hole][0, 0]
        yield "half of the combinations", (random.random(cells.max() + 1) < 0.5)[cells]
    yield "all the holes", is_hole


def adapted(model: Model, rows: np.ndarray) -> Model:
    batch = replace(as_batch(model, rows), is_blank=np.zeros(len(rows), bool), unprojected=rows)
    return adapt_to_batch(model, Inference(model), batch, "", None, {})


def changes(study: Study) -> dict[str, np.ndarray]:
    """For each kind of batch, the change in accuracy on unseen and on seen test rows."""
    model = read_model(study.outputs / "model")
    tests = test_rows(study, model)

    def accuracies(used: Model) -> np.ndarray:
        inference = Inference(used)
        return np.array([accuracy(used, inference, r.unprojected, r.labels, 0.5) for r in tests])

    before = accuracies(model)
    return {
        name: accuracies(adapted(model, rows)) - before
        for name, rows in batches(*(r.unprojected for r in tests)).items()
    }


def own_changes(study: Study) -> Iterator[dict]:
    """The change in accuracy on each narrow batch itself, with the default share."""
    model = read_model(study.outputs / "model")
    unseen, seen = test_rows(study, model)
    rows, labels = (
        np.concatenate([vars(r)[k] for r in (unseen, seen)]) for k in ("unprojected", "labels")
    )
    for name, mask in narrow_batches(labels, np.arange(len(rows)) < len(unseen.labels)):
        before, after = (
            accuracy(used, Inference(used), rows[mask], labels[mask], "auto")
            for used in (model, adapted(model, rows[mask]))
        )
        yield {"batch": name, "change": 100 * (after - before)}


def million_rows() -> None:
    random = np.random.default_rng(0)
    effects, interactions = random.normal(size=(2, 8, 256)), random.normal(size=(8, 8, 256))

    def rows(count: int) -> tuple[np.ndarray, np.ndarray]:
        a, b = labels = random.integers(0, 8, (2, count))
        means = np.float32(effects[0, :, None] + effects[1] + 2 * interactions)
        return means[a, b] + 6 * random.standard_normal((count, 256), np.float32), labels.T

    inputs, labels = rows(6000)
    is_seen = labels.sum(1) % 5 != 0
    model = recombo.Classifier(method="joined").fit(inputs[is_seen], labels[is_seen])
    batch, _ = rows(1_000_000)
    started = time.process_time()
    model.adapt(batch)
    print(f"\nA million rows of 256 features: {time.process_time() - started:.0f} s of CPU.")


def main() -> None:
    results: dict[str, list[dict[str, np.ndarray]]] = {}
    for name, study in studies():
        results.setdefault(name, []).append(changes(study))
    rows = []
    for batch in next(iter(results.values()))[0]:
        by_set = 100 * np.array(
            [np.mean([run[batch] for run in runs], 0) for runs in results.values()]
        )
        rows.append([batch, *(f"{value:+z.1f}" for value in (*by_set.mean(0), *by_set.min(0)))])
    print_table(["batch", "unseen", "seen", "worst set, unseen", "worst set, seen"], rows)
    own = pd.DataFrame([change for _, study in studies() for change in own_changes(study)])
    print_table(
        ["batch", "batches", "mean", "worst", "costing over 2 points"],
        (
            [name, str(len(c)), f"{c.mean():+z.1f}", f"{c.min():+z.1f}", str((c < -2).sum())]
            for name, c in own.groupby("batch", sort=False)["change"]
        ),
    )
    million_rows()


if __name__ == "__main__":
    main()
