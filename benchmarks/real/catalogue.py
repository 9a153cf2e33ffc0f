"""Catalogue photos, a large sparse grid, with SigLIP 2 and a prompt.

Usage: python benchmarks/real/catalogue.py LABELS

LABELS is a table with the columns file, article and colour. docs/results.md describes the photos.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from recombo.report.verdict import percent
from suite import FOLDER, SIDES, holdout_settings, print_table, run_once

SEEDS = (0, 1, 2)
METHODS = ("model", "slots", "additive", "mixed_effects", "plain", "logistic", "zero_shot")
FACTORS = ["article", "colour"]
SETTINGS = {
    "data.factors": FACTORS,
    "embed.prompt": "a photo of {colour} {article}.",
    "model.finetune": False,
}


def without_some_articles(labels: Path, seed: int) -> dict:
    """Holds out a tenth of the articles altogether, and a quarter of all the filled cells."""
    cells, random = pd.read_csv(labels)[FACTORS].drop_duplicates(), np.random.default_rng(seed)
    articles = cells.article.unique()
    is_named = cells.article.isin(random.choice(articles, len(articles) // 10, replace=False))
    return holdout_settings(cells[is_named | (random.random(len(cells)) < 0.25)].values.tolist())


def run_seed(labels: Path, seed: int, lacks_articles: bool) -> dict:
    settings = SETTINGS | {"data.path": str(labels), "seed": seed}
    if lacks_articles:
        settings |= without_some_articles(labels, seed)
    folder = FOLDER.with_name(f"catalogue-{seed}{'-named' * lacks_articles}")
    return run_once(folder, settings, features_from=FOLDER.with_name(f"catalogue-{SEEDS[0]}"))


def row(method: str, runs: list[dict]) -> list[str]:
    cells = [" / ".join(percent(np.mean([r[method][k] for r in runs])) for k in SIDES)]
    for world in ("open_world", "closed_world"):
        areas = [run[method][world]["area"] for run in runs]
        cells.append(f"{percent(np.mean(areas))} ({', '.join(map(percent, areas))})")
    return [f"`{method}`", *cells]


def main() -> None:
    for lacks_articles in (False, True):
        runs = [run_seed(Path(sys.argv[1]).absolute(), seed, lacks_articles) for seed in SEEDS]
        header = ["method", "unseen / seen", "area (each seed)", "told which cells occur"]
        print_table(header, (row(method, runs) for method in METHODS))


if __name__ == "__main__":
    main()
