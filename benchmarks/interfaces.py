"""Times every public method, and the commands that take a model, on a small and a large input."""

import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import recombo
from common import record, timed
from sparse_grids import sparse_grid

RECOMBO = Path(sys.executable).with_name("recombo")
# The levels, the seen combinations, the rows and the features.
TABLES = {"small": ((5, 6), 22, 600, 20), "large": ((30, 40), 700, 100_000, 128)}
# The levels, and the measured rows.
OUTCOMES = {"small": ((4, 5, 6), 60), "large": ((20, 20, 15, 12), 20_000)}
Work = dict[str, Callable[[], object]]


def command(folder: Path, line: str) -> Callable[[], object]:
    arguments = [RECOMBO, *line.split()]
    return partial(subprocess.run, arguments, cwd=folder, check=True, capture_output=True)


def label_work(folder: Path, size: str) -> Work:
    rows = sparse_grid(*TABLES[size], seed=1)[0]
    X = pd.DataFrame(rows.features).add_prefix("x")
    y = pd.DataFrame(rows.labels, columns=["a", "b"]).astype(str).radd("level")
    pd.concat([y, X], axis=1).to_csv(folder / "rows.csv", index=False, float_format="%.5g")
    model, levels = recombo.Classifier(), {"a": "level0", "b": "level1"}
    return {
        "CombinationKFold.split": lambda: list(recombo.CombinationKFold().split(X, y)),
        "Classifier.fit": lambda: model.fit(X, y),
        "Classifier.predict": lambda: model.predict(X),
        "Classifier.predict_proba": lambda: model.predict_proba(X),
        "Classifier.score": lambda: model.score(X, y),
        "Classifier.adapt": lambda: model.adapt(X),
        "Classifier.transform": lambda: model.transform(X),
        "Classifier.imagine": lambda: model.imagine(levels, len(X)),
        "Classifier.imagine_like": lambda: model.imagine({"a": "level0"}, like=X),
        "Classifier.effect": lambda: model.effect(levels, {"a": "level2"}),
        "Classifier.save": lambda: model.save(folder / "model"),
        "Classifier.pickle": lambda: pickle.loads(pickle.dumps(model)),
        "Predictor.prediction_sets": lambda: model.model_.predict(X, coverage=0.9),
        "Predictor.search": lambda: model.model_.search(X, steps=10),
        "load": lambda: recombo.load(folder / "model"),
        "command.init": command(folder, "init study --data rows.csv --factors a,b"),
        "command.check": command(folder / "study", "check"),
        "command.predict": command(folder, "predict model rows.csv -o predicted.csv"),
        "command.adapt": command(folder, "adapt model rows.csv -o adapted"),
        "command.imagine": command(folder, f"imagine model a=level0 b=level1 -n {len(X)} -o i.csv"),
    }


def outcome_work(folder: Path, size: str) -> Work:
    (levels, count), random = OUTCOMES[size], np.random.default_rng(1)
    labels = random.integers(levels, size=(count, len(levels)))
    effects = np.array([random.normal(size=n)[labels[:, k]] for k, n in enumerate(levels)])
    y = effects.sum(0) + effects[0] * effects[1] + random.normal(scale=0.3, size=count)
    X = pd.DataFrame(labels).add_prefix("f").astype(str).radd("level")
    X.to_csv(folder / "runs.csv", index=False)
    model = recombo.Regressor()
    return {
        "Regressor.fit": lambda: model.fit(X, y),
        "Regressor.predict": lambda: model.predict(X),
        "Regressor.predict_interval": lambda: model.predict_interval(X),
        "Regressor.suggest": lambda: model.suggest(5),
        "Regressor.save": lambda: model.save(folder / "regressor"),
        "command.predict_outcomes": command(folder, "predict regressor runs.csv -o outcomes.csv"),
        "command.suggest": command(folder, "suggest regressor -n 5"),
    }


def main(folder: Path) -> None:
    warnings.simplefilter("ignore")
    for size in TABLES:
        (folder / size).mkdir()
        work = label_work(folder / size, size) | outcome_work(folder / size, size)
        for name, function in work.items():
            record(f"{name}.{size}", timed(function)[0], "s")
