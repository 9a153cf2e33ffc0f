"""Glyphs in fonts, where the factors interact strongly, and what each part of `slots` adds."""

from recombo.report.verdict import percent
from suite import DATA, FOLDER, common_methods, print_table, run_once, triple

SEEDS = (0, 1, 2)
ABLATIONS = ["no_noise", "no_norm", "no_h", "no_search", "no_memory"]


def run_seed(seed: int) -> dict:
    settings = {"data.path": str(DATA / "fonts/labels.csv"), "data.factors": ["glyph", "font"]}
    settings |= {"seed": seed, "model.finetune": False, "ablations": ABLATIONS}
    folder, first = (FOLDER.with_name(f"fonts-{number}") for number in (seed, SEEDS[0]))
    return run_once(folder, settings, features_from=first)


def main() -> None:
    runs = list(map(run_seed, SEEDS))
    print_table(
        ["method", "unseen / seen / area", "area, each seed"],
        (
            [f"`{name}`", triple(runs, name), ", ".join(percent(r[name]["area"]) for r in runs)]
            for name in common_methods(runs)
        ),
    )


if __name__ == "__main__":
    main()
