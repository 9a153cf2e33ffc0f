"""Rare holes, prediction sets and false warnings of drift, on the suite's test rows."""

import json

import numpy as np

from recombo.bundle import CONFORMAL_PART, load_bundle
from recombo.decision.prediction_sets import Conformal
from recombo.decision.unseen_share import estimate_share
from recombo.report.tables import percent
from recombo.serving.batch import Batch
from recombo.serving.inference import Inference
from recombo.study import Study
from stored_rows import test_rows
from suite import print_table, studies

RARE_SHARE = 0.02
COVERAGE = 0.9
BATCH_ROWS = 500
BATCH_COUNT = 20
DRIFT_SHARE, DRIFT_ROWS = 0.3, 100


def draw(random: np.random.Generator, counts: list[int], share: float, size: int) -> list:
    """Indices of unseen and of seen rows, with replacement."""
    unseen = round(share * size)
    return [random.choice(n, k) for n, k in zip(counts, (unseen, size - unseen), strict=True)]


def measure(study: Study) -> dict[str, float]:
    model = load_bundle(study.outputs / "model")
    inference, tests = Inference(model), test_rows(study, model)
    values = [inference.distribution(rows.batch) for rows in tests]
    random, counts = np.random.default_rng(0), [len(rows.labels) for rows in tests]

    def weighted(unseen: float, seen: float) -> float:
        return RARE_SHARE * unseen + (1 - RARE_SHARE) * seen

    def accuracy(share: float) -> float:
        pairs = zip(tests, values, strict=True)
        return weighted(
            *(t.is_correct(v.with_unseen_share(share).predict()).mean() for t, v in pairs)
        )

    logistic = json.loads((study.outputs / "metrics.json").read_text())["logistic"]
    holes = [v.hole_probabilities() for v in values]
    shares, warnings = [], []
    for _ in range(BATCH_COUNT):
        indices = draw(random, counts, RARE_SHARE, BATCH_ROWS)
        shares.append(estimate_share(np.concatenate(list(map(np.take, holes, indices)))))
        indices = draw(random, counts, DRIFT_SHARE, DRIFT_ROWS)
        rows = np.concatenate([t.batch.rows[i] for t, i in zip(tests, indices, strict=True)])
        warnings.append(inference.has_drifted(Batch(rows)))
    figures = {
        "`logistic`": weighted(logistic["unseen"], logistic["seen"]),
        "not told": accuracy(0.5),
        "told": accuracy(RARE_SHARE),
        "`auto`": np.mean(list(map(accuracy, shares))),
        "its estimate": np.mean(shares),
        "drift warnings": np.mean(warnings),
    }
    conformal = Conformal(model.parts[CONFORMAL_PART].arrays)
    for kind, rows, v in zip(("holes", "seen"), tests, values, strict=True):
        known, predicted = inference.known(rows.batch), v.most_probable()
        sets = conformal.sets(v, known, COVERAGE, predicted)
        pairs = zip(map(tuple, rows.labels.tolist()), sets, strict=True)
        figures[f"sets cover, {kind}"] = np.mean([truth in members for truth, members in pairs])
        figures[f"size, {kind}"] = np.mean(list(map(len, sets)))
    return figures


def main() -> None:
    results: dict[str, list[dict[str, float]]] = {}
    for name, study in studies():
        results.setdefault(name, []).append(measure(study))
    results["mean"] = [run for runs in results.values() for run in runs]
    keys, rows = list(results["mean"][0]), []
    for name, runs in results.items():
        means = {key: np.mean([run[key] for run in runs]) for key in keys}
        rows.append([name, *(f"{v:.1f}" if "size" in k else percent(v) for k, v in means.items())])
    print_table(["set", *keys], rows)


if __name__ == "__main__":
    main()
