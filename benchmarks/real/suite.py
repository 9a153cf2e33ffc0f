"""The real data sets of suite.json, each with its three hold-outs, with frozen encoders."""

import json
import os
import shutil
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import recombo
from recombo.core.params import load_settings
from recombo.data.study import Study
from recombo.report.verdict import percent

DATA = Path(os.environ.get("RECOMBO_DATA", ".")).absolute()
FOLDER = Path(os.environ.get("RECOMBO_RESULTS", "build/results")).absolute() / "suite"
SETS = json.loads(Path(__file__).with_name("suite.json").read_text(encoding="utf-8"))
SIDES = ("unseen", "seen")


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


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print("\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)


def mean(runs: list[dict], method: str, key: str) -> float:
    return float(np.mean([metrics[method][key] for metrics in runs]))


def triple(runs: list[dict], method: str) -> str:
    return " / ".join(percent(mean(runs, method, key)) for key in (*SIDES, "area"))


def headline(name: str, runs: list[dict]) -> list[str]:
    rivals = [method for method in common_methods(runs) if runs[0][method]["role"] == "rival"]
    rival = max(rivals, key=lambda method: mean(runs, method, "area"))
    each = chosen = ""
    if name != "mean":
        each = ", ".join(percent(metrics["model"]["area"]) for metrics in runs)
        chosen = ", ".join(dict.fromkeys(metrics["model"]["chosen"][0] for metrics in runs))
    scores = [triple(runs, method) for method in ("model", "slots", "logistic")]
    return [name, *scores, f"{triple(runs, rival)} `{rival}`", each, chosen]


def validation_against_test(name: str, runs: list[dict]) -> list[str]:
    validation = np.array([[m["model"][f"validation_{side}"] for side in SIDES] for m in runs])
    test = np.array([[m["model"][side] for side in SIDES] for m in runs])
    gaps = (validation - test).mean(1)
    return [
        name,
        *(" / ".join(map(percent, scores.mean(0))) for scores in (validation, test)),
        percent(gaps.mean(), "+"),
        percent(np.abs(gaps).mean()),
        f"{mean(runs, 'model', 'calibration_error'):.3f}",
    ]


def common_methods(runs: list[dict]) -> list[str]:
    return [method for method in runs[0] if all(method in metrics for metrics in runs)]


def main() -> None:
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as processes:
        by_set = dict(zip(SETS, processes.map(run_set, SETS), strict=True))
    by_set["mean"] = [metrics for runs in by_set.values() for metrics in runs]
    print_table(
        ["set", "`model`", "`slots`", "`logistic`", "strongest rival", "each area", "selected"],
        (headline(name, runs) for name, runs in by_set.items()),
    )
    print_table(
        ["method", "unseen / seen / area"],
        ([f"`{name}`", triple(by_set["mean"], name)] for name in common_methods(by_set["mean"])),
    )
    print_table(
        ["set", "validation", "test", "gap", "absolute gap", "calibration error"],
        (validation_against_test(name, runs) for name, runs in by_set.items()),
    )


if __name__ == "__main__":
    main()
