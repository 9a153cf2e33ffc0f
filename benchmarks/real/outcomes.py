"""Predicts real outcomes from a small share of their grids, in ten draws. Needs RECOMBO_DATA.

The arguments name the parts to run: `random`, `pairs` and `speed`. Without any, all run.
"""

import resource
import sys
import time
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from figures import record
from recombo import Regressor
from recombo.data.loading.possible import read_combinations
from recombo.data.readers.table import frame_table
from recombo.methods import REGRESSORS
from recombo.methods.outcomes.base import CombinationMeans
from recombo.model.outcomes import in_blocks, regression_scores, to_model_scale, to_user_scale
from suite import DATA, process_pool

# Each file's last column is the outcome, and the others are the factors.
FILES = {
    "buchwald": "buchwald/yields.csv",
    "arylation": "arylation/yields.csv",
    "gb1": "gb1/fitness.csv.gz",
    "norman-fitness": "norman-fitness/fitness.csv",
}
UNORDERED = {"norman-fitness": ["gene_a", "gene_b"]}
# The set, and the share of its rows that is measured.
RANDOM_TASKS = [
    *(("buchwald", 0.1), ("buchwald", 0.025), ("arylation", 0.1)),
    *(("gb1", 0.01), ("norman-fitness", 0.2)),
]
# With two factors, a pair of levels is a combination, so norman-fitness has no harder split.
PAIR_TASKS = [("buchwald", 0.1), ("arylation", 0.1), ("gb1", 0.01)]
HELD_OUT_PAIRS = 0.3
DRAWS = 10
MAX_TEST_ROWS = 20_000


def read_set(name: str) -> tuple[pd.DataFrame, pd.Series]:
    """The factors are categorical, so that a level which a draw misses can still be predicted."""
    frame = pd.read_csv(DATA / FILES[name])
    return frame.iloc[:, :-1].astype("category"), frame.iloc[:, -1]


def draw_rows(X: pd.DataFrame, share: float, by_pairs: bool, seed: int) -> list[np.ndarray]:
    """Training and test rows. `by_pairs` holds out pairs of the two factors with most levels."""
    random, count = np.random.default_rng(seed), round(share * len(X))
    order = random.permutation(len(X))
    if not by_pairs:
        return [order[:count], order[count:][:MAX_TEST_ROWS]]
    pairs = X.groupby(list(X.nunique().nlargest(2).index), observed=True).ngroup().to_numpy()[order]
    is_held_out = random.permutation(pairs.max() + 1)[pairs] < HELD_OUT_PAIRS * (pairs.max() + 1)
    return [order[~is_held_out][:count], order[is_held_out][:MAX_TEST_ROWS]]


def run_draw(name: str, share: float, by_pairs: bool, seed: int) -> dict[str, float]:
    X, y = read_set(name)
    train, test = draw_rows(X, share, by_pairs, seed)
    regressor = Regressor(unordered=UNORDERED.get(name), random_state=seed)
    with warnings.catch_warnings(action="ignore"):
        regressor.fit(X.iloc[train], y.iloc[train])
        predicted = regressor.model_.predict(X.iloc[test]).filter(like=f"{y.name}_").to_numpy()
    truth = y.to_numpy()[test]
    model = regression_scores(truth, predicted[:, 0])
    scores = {"model": model["r2"], "model_spearman": model["spearman"]}
    scores["coverage"] = 100 * np.mean((predicted[:, 1] <= truth) & (truth <= predicted[:, 2]))

    # Each method alone, on the same rows, features and scale.
    stored = regressor.model_.stored
    design, labels = read_combinations(frame_table(X, name), stored.design)
    labels, (fit,) = design.schema.unordered.canonical(labels), stored.outcomes
    values = to_model_scale(y.to_numpy()[train], fit.knee)
    training = CombinationMeans.of(design, labels[train], values)
    for method_name, method in REGRESSORS.items():
        fitted = fit.fits.get(method_name) or replace(method, seed=seed).fit(training, "cpu")
        standardised = in_blocks(fitted.predictor(design), labels[test])
        predictions = to_user_scale(training.offset + training.scale * standardised, fit.knee)
        alone = regression_scores(truth, predictions)
        scores |= {method_name: alone["r2"], f"{method_name}_spearman": alone["spearman"]}
    return scores


def accuracy(tasks: list[tuple[str, float]], by_pairs: bool) -> None:
    with process_pool() as processes:
        futures = {
            task: [processes.submit(run_draw, *task, by_pairs, seed) for seed in range(DRAWS)]
            for task in tasks
        }
    for (name, share), draws in futures.items():
        title = f"{name}, {100 * share:g}%{', new pairs' * by_pairs}"
        record("outcomes", ({"set": title, "run": n} | f.result() for n, f in enumerate(draws)))


def time_fit(name: str, rows: int | None) -> str:
    X, y = read_set(name)
    chosen = np.random.default_rng(0).permutation(len(X))[:rows]
    started = time.process_time()
    regressor = Regressor().fit(X.iloc[chosen], y.iloc[chosen])
    seconds = time.process_time() - started
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    r2 = regressor.validation_.r2[regressor.method_]
    return f"{name}, {len(chosen):,} rows: {seconds:.0f} CPU s, {memory:.2f} GiB, R² {r2:.3f}"


def speed() -> None:
    for task in (("buchwald", 400), ("gb1", None)):
        # A process each, so that the peak memory is that of one fit.
        with process_pool() as processes:
            print(processes.submit(time_fit, *task).result(), flush=True)


if __name__ == "__main__":
    parts = {
        "random": lambda: accuracy(RANDOM_TASKS, by_pairs=False),
        "pairs": lambda: accuracy(PAIR_TASKS, by_pairs=True),
        "speed": speed,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
