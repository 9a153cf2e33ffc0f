"""What adapting gains on the suite's test rows, by the batch that it gets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from recombo.data.grid import combination_ids
from recombo.data.study import Study
from recombo.model.adapting import adapt_to_batch
from recombo.model.files import read_model
from recombo.model.inference import Inference
from recombo.model.model import Model
from stored_rows import accuracy, as_batch, test_rows
from suite import measure_studies

NARROW_BATCHES = 4


def batches(unseen: np.ndarray, seen: np.ndarray) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    pooled = random.permutation(np.concatenate([unseen, seen]))
    return {
        **{f"{size} rows": pooled[:size] for size in (30, 300)},
        "all the test rows": pooled,
        "one unseen row in twenty": np.concatenate(
            [seen, random.permutation(unseen)[: len(seen) // 19]]
        ),
        "seen combinations alone": seen,
        "shuffled features": random.permuted(pooled, axis=0),
        "rows times five": 5 * pooled,
        "zeros": 0 * pooled,
        "copies of one row": pooled[[0] * len(pooled)],
    }


def narrow_batches(labels: np.ndarray, is_hole: np.ndarray) -> Iterator[np.ndarray]:
    """Masks of batches that have few combinations, or only holes."""
    random, cells = np.random.default_rng(0), combination_ids(labels)
    holes = random.permutation(np.unique(cells[is_hole]))
    for hole in holes[:NARROW_BATCHES]:
        yield cells == hole
        yield (cells == hole) | ~is_hole
        yield np.isin(cells, random.permutation(holes)[:3])
        yield labels[:, 0] == labels[cells == hole][0, 0]
        yield (random.random(cells.max() + 1) < 0.5)[cells]
    yield is_hole


def adapted(model: Model, rows: np.ndarray) -> Model:
    batch = replace(as_batch(model, rows), is_blank=np.zeros(len(rows), bool), unprojected=rows)
    return adapt_to_batch(model, Inference(model), batch, "", None, {})


def changes(study: Study) -> dict[str, float]:
    """For each kind of batch, the change in accuracy on unseen and on seen test rows."""
    model = read_model(study.outputs / "model")
    tests = test_rows(study, model)

    def accuracies(used: Model) -> np.ndarray:
        inference = Inference(used)
        return np.array([accuracy(used, inference, r.unprojected, r.labels, 0.5) for r in tests])

    before = accuracies(model)
    return {
        f"adapting to {name}: gain on {side}": 100 * gain
        for name, rows in batches(*(r.unprojected for r in tests)).items()
        for side, gain in zip(
            ("unseen", "seen"), accuracies(adapted(model, rows)) - before, strict=True
        )
    }


def own_changes(study: Study) -> dict[str, float]:
    """The change in accuracy on the narrow batches themselves, with the default share."""
    model = read_model(study.outputs / "model")
    unseen, seen = test_rows(study, model)
    rows, labels = (
        np.concatenate([vars(r)[k] for r in (unseen, seen)]) for k in ("unprojected", "labels")
    )
    gains = []
    for mask in narrow_batches(labels, np.arange(len(rows)) < len(unseen.labels)):
        before, after = (
            accuracy(used, Inference(used), rows[mask], labels[mask], "auto")
            for used in (model, adapted(model, rows[mask]))
        )
        gains.append(100 * (after - before))
    return {
        "adapting to a narrow batch: gain": np.mean(gains),
        "adapting to a narrow batch: lowest gain": min(gains),
    }


if __name__ == "__main__":
    measure_studies(changes)
    measure_studies(own_changes)
