"""The real data sets of suite.json, each with its three hold-outs, at the default settings."""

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
from recombo.evaluation.headline import best_rival
from recombo.experiment.study import Study
from recombo.report.verdict import percent

DATA = Path(os.environ.get("RECOMBO_DATA", ".")).absolute()
FOLDER = Path(os.environ.get("RECOMBO_RESULTS", "build/results")).absolute() / "suite"
METHODS = ("model", "slots", "mixed_effects", "seen_softmax", "additive", "plain", "linear")


def listed() -> dict:
    return json.loads((DATA / "suite.json").read_text())


def run_set(name: str) -> None:
    own = listed()[name]
    data = {
        f"data.{k}": str(DATA / v) if k in ("path", "labels") else v for k, v in own["data"].items()
    }
    for number, held_out in enumerate(own["held_out"]):
        folder, earlier = FOLDER / f"{name}-{number}", FOLDER / f"{name}-0/outputs/embed"
        if (folder / "outputs/metrics.json").exists():
            continue
        if number and not (folder / "outputs/embed").exists():
            shutil.copytree(earlier, folder / "outputs/embed")
        started = time.process_time()
        with warnings.catch_warnings(action="ignore"):
            recombo.run(folder, {**data, "split.holdout": "list", "split.combinations": held_out})
        print(f"{folder.name}: {time.process_time() - started:.0f} s of one core", flush=True)


def studies() -> Iterator[tuple[str, Study]]:
    """The finished ones, with their set's name."""
    for name in listed():
        for path in sorted(FOLDER.glob(f"{name}-?/outputs/metrics.json")):
            yield name, Study(path.parents[1], load_settings(path.parents[1] / "params.yaml"))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print("\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)


def main() -> None:
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as processes:
        list(processes.map(run_set, listed()))
    found: dict[str, list[dict]] = {}
    for name, study in studies():
        found.setdefault(name, []).append(json.loads((study.outputs / "metrics.json").read_text()))
    found["mean"] = [own for runs in found.values() for own in runs]

    def mean(runs: list[dict], method: str, key: str) -> float:
        return float(np.mean([own[method][key] for own in runs]))

    def both(runs: list[dict], method: str) -> str:
        return " / ".join(percent(mean(runs, method, side)) for side in ("unseen", "seen"))

    def headline(name: str, runs: list[dict]) -> list[str]:
        rival = best_rival({m: {"unseen": mean(runs, m, "unseen")} for m in METHODS})
        each = ", ".join(percent(own["model"]["unseen"]) for own in runs) * (name != "mean")
        chosen = ", ".join(dict.fromkeys(own["model"]["chosen"][0] for own in runs)) * (
            name != "mean"
        )
        error = f"{mean(runs, 'model', 'calibration_error'):.3f}"
        return [name, both(runs, "model"), each, f"{both(runs, rival)} `{rival}`", chosen, error]

    print_table(
        ["set", "`model`", "each hold-out", "strongest rival", "handed over", "calibration error"],
        (headline(*own) for own in found.items()),
    )
    others = (*METHODS[1:], "ceiling", "adapted")
    print_table(
        ["set", *(f"`{method}`" for method in others)],
        ([name, *(both(runs, method) for method in others)] for name, runs in found.items()),
    )


if __name__ == "__main__":
    main()
