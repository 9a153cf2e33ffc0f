"""Prints every figure of docs/performance.md, and writes them by name to build/bench.json.

Usage: python benchmarks/speed.py [kernels] [workers] [tuning] [study] [scaling]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import kernels
import on_ray
import scale
from common import record, timed


def fixed_costs(folder: Path) -> None:
    def recombo(*arguments: str) -> str:
        line = [Path(sys.executable).with_name("recombo"), *arguments]
        return subprocess.run(line, cwd=folder, check=True, capture_output=True, text=True).stderr

    record("help_seconds", timed(lambda: recombo("--help"), 5)[0], "recombo --help")
    recombo("init", ".")
    seconds, printed = timed(lambda: recombo("run"))
    stages = re.findall(r"^(\w+) \((\d+) s\)", printed, re.MULTILINE)
    record("study_seconds", seconds, ", ".join(f"{name} {own}" for name, own in stages))
    predict = ("predict", "outputs/model", "data/splits/val_seen.parquet", "-o", "new.csv")
    record("predict_seconds", timed(lambda: recombo(*predict))[0], "2,000 rows, start to end")


if __name__ == "__main__":
    parts = {
        "kernels": lambda _folder: kernels.main(),
        "workers": on_ray.workers,
        "tuning": on_ray.tuning,
        "study": fixed_costs,
        "scaling": scale.main,
    }
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
