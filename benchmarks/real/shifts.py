"""A new session of muscle signals, and new subjects of daily activities, with 30% holes."""

import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import recombo
from figures import record_measures
from recombo.data.grid import combinations_of, is_among, spare_combinations
from suite import DATA, process_pool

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


def new_session(seed: int) -> dict[str, float]:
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

    with warnings.catch_warnings(action="ignore"):
        predictions = {
            "`logistic`": logistic(features[is_train], y["gesture"][is_train], features[is_next]),
            "`model`": model.predict(X[is_next])[:, 0],
            "adapted": model.adapt(X[is_next]).predict(X[is_next])[:, 0],
        }
    shares = {name: (found == y["gesture"][is_next]).mean() for name, found in predictions.items()}
    shares["drift warnings"] = warning_rate(model, X[is_next])
    shares["false drift warnings"] = warning_rate(model, X[is_fresh])
    return {f"new session: {name}": 100 * share for name, share in shares.items()}


def new_subjects(seed: int) -> dict[str, float]:
    table = pd.read_csv(DATA / "activities/segments.csv")
    y, X = table[["activity", "subject"]], table.drop(columns=["activity", "subject", "group"])
    is_new = y["subject"].isin(NEW_SUBJECTS[seed]).to_numpy()
    train = np.flatnonzero(~is_new)[~draw_holes(y[~is_new], np.random.default_rng(seed))]
    model = recombo.Classifier(nuisance="subject", random_state=seed)
    model.fit(X.iloc[train], y.iloc[train], table["group"].iloc[train])
    new, known = X[is_new], y.loc[is_new, ["subject"]]
    with warnings.catch_warnings(action="ignore"):
        predictions = {
            "`logistic`": logistic(X.iloc[train], y["activity"].iloc[train], new),
            "`model`": model.predict(new)[:, 0],
            "told that they are new": model.predict(new, known=known)[:, 0],
            "adapted": model.adapt(new, known=known).predict(new, known=known)[:, 0],
        }
    truth = y["activity"][is_new]
    return {f"new subjects: {name}": 100 * (p == truth).mean() for name, p in predictions.items()}


def main() -> None:
    with process_pool() as processes:
        sessions = processes.map(new_session, SEEDS)
        subjects = processes.map(new_subjects, range(len(NEW_SUBJECTS)))
        for name, runs in (("myo-sessions", sessions), ("activities", subjects)):
            record_measures((name, seed, values) for seed, values in enumerate(runs))


if __name__ == "__main__":
    main()
