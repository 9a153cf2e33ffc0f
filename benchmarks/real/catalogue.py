"""Catalogue photos, a large sparse grid, with a quarter of the filled cells held out.

Usage: python benchmarks/real/catalogue.py LABELS

LABELS is a table with the columns file, article and colour. docs/results.md describes the photos.
"""

import sys
from pathlib import Path

import numpy as np

from recombo.report.verdict import percent
from suite import FOLDER, print_table, run_once

SEEDS = (0, 1, 2)
METHODS = ("model", "slots", "additive", "mixed_effects", "seen_softmax", "plain", "logistic")


def run_seed(labels: Path, seed: int) -> dict:
    folder, first = (FOLDER.with_name(f"catalogue-{number}") for number in (seed, SEEDS[0]))
    settings = {"data.path": str(labels), "data.factors": "article,colour", "seed": seed}
    return run_once(folder, settings | {"model.finetune": False}, features_from=first)


def row(method: str, runs: list[dict]) -> list[str]:
    cells = [" / ".join(percent(np.mean([r[method][k] for r in runs])) for k in ("unseen", "seen"))]
    for world in ("open_world", "closed_world"):
        areas = [run[method][world]["area"] for run in runs]
        cells.append(f"{percent(np.mean(areas))} ({', '.join(map(percent, areas))})")
    return [f"`{method}`", *cells]


def main() -> None:
    runs = [run_seed(Path(sys.argv[1]).absolute(), seed) for seed in SEEDS]
    header = ["method", "unseen / seen", "area (each seed)", "told which cells occur"]
    print_table(header, (row(method, runs) for method in METHODS))


if __name__ == "__main__":
    main()
