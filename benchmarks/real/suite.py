"""The real data sets of suite.json, each with its three hold-outs, with frozen encoders."""

import json
import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import recombo
from figures import record_measures, record_studies
from recombo.core.params import load_settings
from recombo.data.study import Study

DATA = Path(os.environ.get("RECOMBO_DATA", ".")).absolute()
FOLDER = Path(os.environ.get("RECOMBO_RESULTS", "build/results")).absolute() / "suite"
SETS = json.loads(Path(__file__).with_name("suite.json").read_text(encoding="utf-8"))


def data_settings(name: str) -> dict:
    return {
        f"data.{key}": str(DATA / value) if key in ("path", "labels") else value
        for key, value in SETS[name]["data"].items()
    }


def holdout_settings(combinations: list) -> dict:
    return {"split.holdout": "list", "split.combinations": combinations}


def run_once(folder: Path, settings: dict, features_from: Path | None = None) -> dict:
    """Runs a study unless it has finished, and returns its metrics.

    `features_from` is another study of the same data, whose pretrained features are reused.
    """
    path = folder / "outputs/metrics.json"
    if not path.exists():
        if features_from not in (None, folder) and not (folder / "outputs/embed").exists():
            shutil.copytree(features_from / "outputs/embed", folder / "outputs/embed")
        started = time.process_time()
        with warnings.catch_warnings(action="ignore"):
            recombo.run(folder, settings)
        print(f"{folder.name}: {time.process_time() - started:.0f} s of one core", flush=True)
    return json.loads(path.read_text())


def run_set(name: str) -> list[dict]:
    runs = []
    for number, held_out in enumerate(SETS[name]["held_out"]):
        settings = data_settings(name) | {"model.finetune": False} | holdout_settings(held_out)
        runs.append(run_once(FOLDER / f"{name}-{number}", settings, FOLDER / f"{name}-0"))
    return runs


def studies() -> Iterator[tuple[str, Study]]:
    """The finished studies, each with the name of its set."""
    for name in SETS:
        for path in sorted(FOLDER.glob(f"{name}-?/outputs/metrics.json")):
            yield name, Study(path.parents[1], load_settings(path.parents[1] / "params.yaml"))


def process_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn"))


def measure_studies(measure: Callable[[Study], dict[str, float]]) -> None:
    """Records the figures that `measure` gives for each finished study."""
    record_measures((name, study.folder.name[-1], measure(study)) for name, study in studies())


def validation_against_test(study: Study) -> dict[str, float]:
    model = study.load("metrics.json")["model"]
    gaps = [model[f"validation_{side}"] - model[side] for side in ("unseen", "seen")]
    return {
        "validation minus test accuracy": 100 * np.mean(gaps),
        "expected calibration error": 100 * model["calibration_error"],
    }


def main() -> None:
    with process_pool() as processes:
        for name, runs in zip(SETS, processes.map(run_set, SETS), strict=True):
            record_studies(name, runs)
    measure_studies(validation_against_test)


if __name__ == "__main__":
    main()
