"""A new session of muscle signals, and new subjects of daily activities, with 30% holes."""

import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import recombo
from recombo.data.grid import combinations_of, is_among, spare_combinations
from recombo.report.verdict import percent
from suite import DATA, print_table

HOLE_SHARE = 0.3
SEEDS = range(3)
NEW_SUBJECTS = (("p1", "p2"), ("p3", "p4"), ("p5", "p6"), ("p7", "p8"))
FRESH_SHARE = 0.2
BATCH_ROWS = 200
BATCH_COUNT = 20


def draw_holes(labels: pd.DataFrame, random: np.random.Generator) -> np.ndarray:
    codes = np.stack([pd.factorize(labels[name])[0] for name in labels], 1)
    combinations = combinations_of(codes)
    spare = spare_combinations(combinations, random)
    return is_among(codes, combinations[spare[: round(HOLE_SHARE * len(combinations))]])


def logistic(X: pd.DataFrame, y: pd.Series, new: pd.DataFrame) -> np.ndarray:
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    return model.fit(X, y).predict(new)


def warning_rate(model: recombo.Classifier, rows: pd.DataFrame) -> float:
    with warnings.catch_warnings(record=True, action="always") as caught:
        for seed in range(BATCH_COUNT):
            model.predict(rows.sample(BATCH_ROWS, random_state=seed))
    return sum("drifted" in str(warning.message) for warning in caught) / BATCH_COUNT


def new_session(seed: int) -> list[str]:
    """Trains on the first session, less some groups that stand for fresh rows of it."""
    table, random = pd.read_csv(DATA / "myo-sessions/windows.csv"), np.random.default_rng(seed)
    y, X = table[["gesture", "subject"]], table.drop(columns=["gesture", "session", "group"])
    features, is_hole = X.drop(columns="subject"), draw_holes(y, random)
    groups = pd.factorize(table["group"])[0]
    is_first, is_next = table["session"] == "session1", table["session"] == "session2"
    is_fresh = is_first & (random.random(groups.max() + 1) < FRESH_SHARE)[groups]
    is_train = is_first & ~is_fresh & ~is_hole
    model = recombo.Classifier(known="subject", random_state=seed)
    model.fit(features[is_train], y[is_train], groups[is_train])

    def scores(predicted: np.ndarray) -> str:
        is_correct = (predicted == y["gesture"][is_next]).to_numpy()
        return " / ".join(percent(is_correct[k[is_next]].mean()) for k in (is_hole, ~is_hole))

    with warnings.catch_warnings(action="ignore"):
        half, before = (model.predict(X[is_next], unseen_share=s)[:, 0] for s in (0.5, "auto"))
        after = model.adapt(X[is_next]).model_.predict(X[is_next])
    gap = after["confidence"].mean() - (after["gesture_pred"] == y["gesture"][is_next]).mean()
    return [
        str(seed),
        scores(logistic(features[is_train], y["gesture"][is_train], features[is_next])),
        scores(half),
        scores(before),
        scores(after["gesture_pred"]),
        percent(gap, "+"),
        *(percent(warning_rate(model, X[rows])) for rows in (is_next, is_fresh)),
    ]


def new_subjects(seed: int) -> list[float]:
    table = pd.read_csv(DATA / "activities/segments.csv")
    y, X = table[["activity", "subject"]], table.drop(columns=["activity", "subject", "group"])
    is_new = y["subject"].isin(NEW_SUBJECTS[seed]).to_numpy()
    train = np.flatnonzero(~is_new)[~draw_holes(y[~is_new], np.random.default_rng(seed))]
    model = recombo.Classifier(nuisance="subject", random_state=seed)
    model.fit(X.iloc[train], y.iloc[train], table["group"].iloc[train])
    new, known = X[is_new], y.loc[is_new, ["subject"]]
    with warnings.catch_warnings(action="ignore"):
        predictions = [
            logistic(X.iloc[train], y["activity"].iloc[train], new),
            model.predict(new)[:, 0],
            model.predict(new, known=known)[:, 0],
            model.adapt(new, known=known).predict(new, known=known)[:, 0],
        ]
    return [(predicted == y["activity"][is_new]).mean() for predicted in predictions]


def main() -> None:
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as processes:
        sessions = processes.map(new_session, SEEDS)
        subjects = list(processes.map(new_subjects, range(len(NEW_SUBJECTS))))
    warned = ["warned, next session", "warned, same session"]
    models = ["`logistic`", "`model` at 0.5", "`model`", "adapted"]
    print_table(["seed", *models, "overconfidence", *warned], sessions)
    names = [*map(", ".join, NEW_SUBJECTS), "mean"]
    rows = zip(names, [*subjects, np.mean(subjects, 0)], strict=True)
    print_table(
        ["new subjects", "`logistic`", "`model`", "told that they are new", "and adapted"],
        ([name, *map(percent, scores)] for name, scores in rows),
    )


if __name__ == "__main__":
    main()
