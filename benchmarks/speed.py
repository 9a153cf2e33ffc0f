"""Prints every figure of docs/performance.md, and writes them by name to build/bench.json.

Usage: python benchmarks/speed.py [kernels] [workers] [tuning] [study] [relay] [scaling]
                                  [cores] [finetuning] [grids] [interfaces]
RECOMBO_BASELINE may name the `recombo` script of another release, for some parts to time.
"""

import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil

import cores
import finetuning_cpu
import interfaces
import large_grids
import on_ray
import one_core
import scale
import tuning
from common import record, timed

RECOMBO = Path(sys.executable).with_name("recombo")


def run(folder: Path, program: Path, *arguments: str) -> str:
    folder.mkdir(exist_ok=True)
    variables = {**os.environ, "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}
    options = {"cwd": folder, "env": variables, "capture_output": True, "text": True}
    return subprocess.run([program, *arguments], check=True, **options).stderr


def busy_seconds() -> float:
    """Of the whole machine, since Ray's workers are no children of the command."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def default_study(name: str, folder: Path, program: Path) -> float:
    run(folder, program, "init", ".")
    before = busy_seconds()
    seconds, printed = timed(lambda: run(folder, program, "run"))
    timings = re.findall(r"^(\w+) \((\d+) s\)", printed, re.MULTILINE)
    stages = [f"{stage} {duration}" for stage, duration in timings]
    record(name, seconds, f"{', '.join(stages)}; {busy_seconds() - before:.0f} CPU seconds")
    return seconds


def fixed_costs(folder: Path) -> None:
    ours = folder / "ours"
    record("help_seconds", timed(lambda: run(ours, RECOMBO, "--help"), 5)[0], "recombo --help")
    seconds = default_study("study_seconds", ours, RECOMBO)
    predict = ("predict", "outputs/model", "data/splits/val_seen.parquet", "-o", "new.csv")
    record("predict_seconds", timed(lambda: run(ours, RECOMBO, *predict))[0], "2,000 rows")
    if other := os.environ.get("RECOMBO_BASELINE"):
        theirs = default_study("baseline_seconds", folder / "theirs", Path(other).absolute())
        record("study", seconds / theirs, "of the time that RECOMBO_BASELINE takes")


def relay_saving(folder: Path) -> None:
    """A tiny study is all start-up. Under DVC alone, each stage starts a process and a Ray."""
    tiny = ("data.rows=1000", "tune.trials=1", "tune.steps=4", "train.steps=4", "search.steps=1")
    options = [word for setting in tiny for word in ("-S", setting)]
    seconds = []
    for program, command in ((RECOMBO, "run"), (RECOMBO.with_name("dvc"), "repro")):
        run(folder / command, RECOMBO, "init", ".", *options)
        seconds.append(timed(partial(run, folder / command, program, command))[0])
    shown = f"s: {seconds[0]:.0f} by `recombo run`, {seconds[1]:.0f} by `dvc repro`"
    record("relay_saving", seconds[1] - seconds[0], shown)


if __name__ == "__main__":
    parts = {
        "kernels": lambda _folder: one_core.main(),
        "workers": on_ray.workers,
        "tuning": tuning.main,
        "study": fixed_costs,
        "relay": relay_saving,
        "cores": cores.main,
        "scaling": scale.main,
        "finetuning": finetuning_cpu.main,
        "grids": large_grids.main,
        "interfaces": interfaces.main,
    }
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
