"""Times the default study by stage, and how conversion and splitting grow with the rows.

Usage: python benchmarks/speed.py [study] [scaling]
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from recombo.config.params import settings_from
from recombo.steps.generate import generate
from recombo.study import Study


def time_default_study(folder: Path) -> None:
    recombo = Path(sys.executable).with_name("recombo")
    subprocess.run([recombo, "init", folder], check=True, capture_output=True)
    started = time.monotonic()
    run = subprocess.run([recombo, "run"], cwd=folder, check=True, capture_output=True, text=True)
    total = time.monotonic() - started
    stages = re.findall(r"^(\w+) \((\d+) s\)", run.stderr, re.MULTILINE)
    print(f"default study: {total:.0f} s; " + ", ".join(f"{name} {s}" for name, s in stages))


def write_table(folder: Path, rows: int) -> dict[str, str]:
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 30)).round(4)).add_prefix("x")
    frame[["a", "b"]] = random.integers(0, 10, (rows, 2))
    frame.assign(subject=np.arange(rows) // 2).to_csv(folder / "rows.csv", index=False)
    return {"data.path": "rows.csv", "data.group": "subject"}


def write_images(folder: Path, rows: int) -> dict[str, str]:
    random = np.random.default_rng(0)
    (folder / "images").mkdir()
    for row in range(rows):
        image = Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8))
        image.save(folder / f"images/{row % 10}_{row // 10 % 10}_{row}.png")
    return {"data.path": "images", "data.pattern": "{a}_{b}_{row}.png"}


def time_scaling(folder: Path) -> None:
    """Training takes a fixed number of steps, so generate is the stage that grows."""
    for write, fewer in ((write_table, 20_000), (write_images, 2_000)):
        seconds = []
        for rows in (fewer, 10 * fewer):
            own = Path(tempfile.mkdtemp(dir=folder))
            study = Study(own, settings_from({**write(own, rows), "data.factors": "a,b"}))
            started = time.monotonic()
            generate(study, lambda done, total: None)
            seconds.append(time.monotonic() - started)
        kind = write.__name__.removeprefix("write_")
        print(f"{kind}, {10 * fewer} rows against {fewer}: {seconds[1] / seconds[0]:.1f}x the time")


if __name__ == "__main__":
    benchmarks = {"study": time_default_study, "scaling": time_scaling}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](Path(scratch))
