"""Runs the studies behind docs/results.md, and prints their tables.

Usage: python benchmarks/results.py [STUDY ...]
A finished study is not run again. RECOMBO_DATA names the folder of public data.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

DATA = Path(os.environ.get("RECOMBO_DATA", "."))
FOLDER = Path(os.environ.get("RECOMBO_RESULTS", "build/results"))

OVERLAPPING = ["--task", "overlapping-digits"]
COLORED = ["--task", "colored-digits"]
MNIST = ["--source", "mnist"]
SPOKEN = ["--data", f"{DATA}/fsdd/recordings", "--pattern", "{digit}_{speaker}_{take}.wav"]
MICE = ["--data", f"{DATA}/tables/mice.csv", "--features", "*_N", "--group", r"MouseID:^(\d+)_"]
PENGUINS = ["--data", f"{DATA}/tables/penguins.csv"]

# Each study's arguments to `recombo init`, and its settings.
STUDIES = {
    "default": (OVERLAPPING, "repeats=3 ablations=all"),
    "default-paper": (OVERLAPPING, "repeats=3 model.recipe=paper"),
    "colored": (COLORED, "repeats=3"),
    "mnist": ([*OVERLAPPING, *MNIST], "repeats=3 ablations=plain_seen_softmax"),
    "mnist-paper": ([*OVERLAPPING, *MNIST], "repeats=3 model.recipe=paper tune.trials=2"),
    "mnist-paper-whole-stride": (
        [*OVERLAPPING, *MNIST],
        "repeats=3 model.recipe=paper tune.trials=2 search.stride=1",
    ),
    "mnist-colored": ([*COLORED, *MNIST], "repeats=3 train.steps=1500 tune.trials=2"),
    "words": (["--task", "compound-words"], "repeats=5"),
    "spoken": ([*SPOKEN, "--factors", "digit,speaker"], "repeats=5"),
    "mice": ([*MICE, "--factors", "Genotype,Treatment,Behavior"], "repeats=3"),
    "penguins": ([*PENGUINS, "--factors", "species,sex"], "repeats=3"),
}


def run(name: str) -> Path:
    arguments, settings = STUDIES[name]
    folder = FOLDER / name
    recombo = str(Path(sys.executable).with_name("recombo"))
    if not folder.exists():
        options = [word for setting in settings.split() for word in ("-S", setting)]
        subprocess.run(
            [recombo, "init", folder, *arguments, *options], check=True, stdout=sys.stderr
        )
    subprocess.run([recombo, "run"], cwd=folder, check=True, stdout=sys.stderr)
    return folder


def percent(*values: float | None) -> str:
    return ", ".join("" if value is None else f"{100 * value:.1f}" for value in values)


def main() -> None:
    for name in sys.argv[1:] or STUDIES:
        started = time.monotonic()
        metrics = json.loads((run(name) / "outputs/metrics.json").read_text())
        print(f"\n{name} ({time.monotonic() - started:.0f} s)\n")
        print("| method | unseen | each repeat | seen | model's lead (95% interval) |")
        print("|---|---|---|---|---|")
        for method, scores in metrics.items():
            lead = percent(scores.get("model_lead"))
            if scores.get("model_lead_interval"):
                lead += f" ({percent(*scores['model_lead_interval']).replace(', ', ' to ')})"
            cells = [percent(scores["unseen"]), percent(*scores["unseen_by_repeat"].values())]
            print(
                f"| {method} | {' | '.join(cells)} | {percent(scores['seen'])} | {lead} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
