"""Whole studies of real data: on one core and on two, and an estimate for many more."""

import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import psutil

import recombo
from common import record, timed
from recombo.backends import local
from recombo.training.backend import Call

RECOMBO = Path(sys.executable).with_name("recombo")
SETS = json.loads((Path(__file__).parent / "real/suite.json").read_text(encoding="utf-8"))
TABLES = ("gas-drift", "activities")
FONTS = {"data.factors": "glyph,font", "model.finetune": False}
FIT = """
import sys, time, pandas, recombo
table = pandas.read_csv(sys.argv[1])
y, groups = table[sys.argv[2:]], table.pop("group")
started = time.perf_counter()
recombo.Classifier().fit(table.drop(columns=sys.argv[2:]).select_dtypes("number"), y, groups=groups)
print(time.perf_counter() - started)
"""
SECONDS_PER_SAMPLE = 0.25


def settings_of(name: str) -> dict:
    if name == "fonts":
        return FONTS | {
            "data.path": Path(os.environ["RECOMBO_DATA"], "fonts/labels.csv").absolute()
        }
    data = SETS[name]["data"]
    path = Path(os.environ["RECOMBO_DATA"], data["path"]).absolute()
    return {"data.path": path, "data.group": "group", "data.factors": ",".join(data["factors"])}


def workers_seconds(driver: psutil.Process, known: dict) -> float:
    """The CPU time so far of Ray's workers, with that of those that have ended."""
    with suppress(psutil.Error):
        for child in driver.children(recursive=True):
            with suppress(psutil.Error):
                if child.nice() > driver.nice():
                    known[child] = sum(child.cpu_times()[:2])
    return sum(known.values())


def study(folder: Path, name: str, cores: int, program: Path = RECOMBO) -> tuple[float, float]:
    """Its seconds, and the share of them in which Ray's workers used under a fifth of a core."""
    options = [f"-S{key}={value}" for key, value in settings_of(name).items()]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run([program, "init", folder, *options], check=True, **quiet)
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    started, known, is_idle = time.perf_counter(), {}, []
    driver = psutil.Popen(["taskset", "-c", allowed, program, "run"], cwd=folder, **quiet)
    while driver.poll() is None:
        before = sum(known.values())
        time.sleep(SECONDS_PER_SAMPLE)
        is_idle.append(workers_seconds(driver, known) - before < SECONDS_PER_SAMPLE / 5)
    assert driver.returncode == 0
    return time.perf_counter() - started, sum(is_idle) / len(is_idle)


def recorded_tasks(folder: Path, name: str) -> list[list[float]]:
    """The seconds of each task but the trials, by the batches that can run side by side."""
    batches, run = [], local.InProcessBackend.run

    def run_in_turn(backend: local.InProcessBackend, calls: list, progress: object) -> list:
        timings = [timed(lambda call=call: run(backend, [call], progress)[0]) for call in calls]
        batches.append([seconds for seconds, _ in timings])
        return [result for _, result in timings]

    def map_in_turn(backend: local.InProcessBackend, build: Call, items: Iterable) -> Iterator:
        function = build.function(*build.arguments, "cpu")
        batches.append(batch := [])
        for item in items:
            seconds, result = timed(partial(function, item))
            batch.append(seconds)
            yield result

    timers = patch.multiple(local.InProcessBackend, run=run_in_turn, map=map_in_turn)
    with timers, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        recombo.run(folder, settings_of(name))
    return list(filter(None, batches))


def estimate(on_two: float, batches: list[list[float]], cores: int) -> float:
    """A batch takes its longest task, or an even share of all. The rest takes as long as on two."""
    return on_two + sum(
        max(*batch, sum(batch) / cores) - max(*batch, sum(batch) / 2) for batch in batches
    )


def fit_seconds(program: Path, name: str) -> float:
    arguments = [settings_of(name)["data.path"], *SETS[name]["data"]["factors"]]
    command = [program.with_name("python"), "-c", FIT, *arguments]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def one_round(folder: Path, name: str) -> dict[str, float]:
    """Times both sides of each ratio, one straight after the other."""
    (one, _), (two, idle) = (study(folder / str(cores), name, cores) for cores in (1, 2))
    figures = {"seconds": two, "cores": one / two, "driver_only": idle}
    if other := os.environ.get("RECOMBO_BASELINE"):
        figures["study"] = two / study(folder / "baseline", name, 2, Path(other))[0]
        if name in TABLES:
            figures["fit"] = fit_seconds(RECOMBO, name) / fit_seconds(Path(other), name)
    return figures


def main(folder: Path) -> None:
    for name in (*TABLES, "fonts"):
        # The tables' studies are short, so a single timing of them says little.
        count = 3 if name in TABLES else 1
        rounds = pd.DataFrame(one_round(folder / f"{name}-{k}", name) for k in range(count))
        for key, values in rounds.items():
            record(f"{key}_{name}", values.median(), f"the median of {values.round(2).tolist()}")
        batches = recorded_tasks(folder / name, name)
        for cores in (16, 128):
            seconds = estimate(rounds.seconds.median(), batches, cores)
            record(f"estimate_{cores}_{name}", seconds, "s, an estimate")
