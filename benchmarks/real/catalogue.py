"""Catalogue photos, a large sparse grid, with SigLIP 2 and a prompt.

Usage: python benchmarks/real/catalogue.py LABELS

LABELS is a table with the columns file, article and colour. The photos are those of
aishwaryab27/FashionWebsite on GitHub, with `articleType` and `baseColour` from
animmala3942/FashionProductRecommendationSystem: 8 to 16 of each combination, and only levels that
have two or more combinations.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from figures import record_studies
from suite import FOLDER, holdout_settings, run_once

SEEDS = (0, 1, 2)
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


def main() -> None:
    for lacks_articles in (False, True):
        runs = [run_seed(Path(sys.argv[1]).absolute(), seed, lacks_articles) for seed in SEEDS]
        record_studies("catalogue" + "-named" * lacks_articles, runs)


if __name__ == "__main__":
    main()
