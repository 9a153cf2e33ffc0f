"""Runs the studies behind docs/results.md, records them in docs/figures, and makes the tables.

Usage: python benchmarks/results.py [NAME ...]
A name is a script in real/, or one study of real/tasks.py. A finished study is not run again.
RECOMBO_DATA names the folder of public data.
"""

import subprocess
import sys
from pathlib import Path

import tables

# The four that follow `suite` need its studies.
SCRIPTS = (
    "suite",
    "holes",
    "adapting",
    "deployment",
    "novelty",
    "shifts",
    "imagining",
    "fonts",
    "ordered",
    "tuned",
    "outcomes",
    "campaigns",
    "finetuning",
    "finetuning_ablations",
    "tasks",
)


def run_script(name: str, *arguments: str) -> None:
    path = Path(__file__).parent / f"real/{name}.py"
    subprocess.run([sys.executable, path, *arguments], check=True)


def main() -> None:
    names = sys.argv[1:] or SCRIPTS
    for name in names:
        if name in SCRIPTS:
            run_script(name)
    if tasks := [name for name in names if name not in SCRIPTS]:
        run_script("tasks", *tasks)
    tables.main()


if __name__ == "__main__":
    main()
