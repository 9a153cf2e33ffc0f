"""Glyphs in fonts, where the factors interact strongly, and what each part of `slots` adds."""

from figures import record_studies
from suite import DATA, FOLDER, run_once

SEEDS = (0, 1, 2)
ABLATIONS = ["no_noise", "no_norm", "no_h", "no_search", "no_memory"]


def run_seed(seed: int) -> dict:
    settings = {"data.path": str(DATA / "fonts/labels.csv"), "data.factors": ["glyph", "font"]}
    settings |= {"seed": seed, "model.finetune": False, "ablations": ABLATIONS}
    folder, first = (FOLDER.with_name(f"fonts-{number}") for number in (seed, SEEDS[0]))
    return run_once(folder, settings, features_from=first)


if __name__ == "__main__":
    record_studies("fonts", map(run_seed, SEEDS))
