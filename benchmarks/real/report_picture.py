"""Makes docs/report.png, the top of the report of the suite's first study of single cells.

It needs Chromium, and RECOMBO_DATA.
"""

import os
import subprocess
import tempfile
from pathlib import Path

from suite import SETS, data_settings, holdout_settings, run_once

PICTURE = Path(__file__).parents[2] / "docs/report.png"
SET = "kang"


def main() -> None:
    settings = data_settings(SET) | holdout_settings(SETS[SET]["held_out"][0])
    with tempfile.TemporaryDirectory() as folder:
        run_once(Path(folder), settings)
        options = ["--headless", "--disable-gpu", "--disable-background-networking"]
        options += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={folder}/profile"]
        options += ["--hide-scrollbars", "--window-size=1140,860", f"--screenshot={PICTURE}"]
        subprocess.run(["chromium", *options, f"{folder}/outputs/report.html"], check=True)


if __name__ == "__main__":
    main()
