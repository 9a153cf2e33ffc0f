"""Runs the studies behind docs/results.md, and prints their tables.

Usage: python benchmarks/results.py [STUDY ...]
A finished study is not run again. RECOMBO_DATA names the folder of public data.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from recombo.report.verdict import percent

FOLDER = Path(os.environ.get("RECOMBO_RESULTS", "build/results"))

OVERLAPPING = ["--task", "overlapping-digits"]
COLORED = ["--task", "colored-digits"]
MNIST = ["--source", "mnist"]

ABLATIONS = (
    "no_noise,no_norm,no_h,no_search,no_memory,paper,only_seen_softmax,only_level_prior,"
    "only_replay,plain_seen_softmax"
)

# Each study's arguments to `recombo init`, and its settings.
STUDIES = {
    "default": (OVERLAPPING, f"repeats=3 ablations={ABLATIONS}"),
    "default-paper": (OVERLAPPING, "repeats=3 model.recipe=paper"),
    "colored": (COLORED, "repeats=3"),
    "mnist": ([*OVERLAPPING, *MNIST], "repeats=3 ablations=plain_seen_softmax"),
    "mnist-paper": ([*OVERLAPPING, *MNIST], "repeats=3 model.recipe=paper tune.trials=2"),
    "mnist-paper-search": (
        [*OVERLAPPING, *MNIST],
        "repeats=3 model.recipe=paper tune.trials=2 search.stride=1 "
        "search.learning_rate=0.2 search.early_stop=false",
    ),
    "mnist-colored": ([*COLORED, *MNIST], "repeats=3 train.steps=1500 tune.trials=2"),
    "colored-unlabelled": (COLORED, "repeats=3 model.target=input"),
    "mnist-colored-unlabelled": (
        [*COLORED, *MNIST],
        "repeats=3 model.target=input train.steps=1000 tune.trials=2 tune.steps=200",
    ),
    "shapes": (["--task", "colored-shapes"], "repeats=3 tune.trials=2"),
    "scan-jump": (["--task", "scan-jump"], "repeats=3 tune.trials=0 ablations=no_entropy"),
    **{
        f"scan-{split}": (["--task", f"scan-{split}"], "repeats=3 tune.trials=0")
        for split in ("turn-left", "around-right", "simple", "length")
    },
    "words": (["--task", "compound-words"], "repeats=5"),
}

# These print tables of their own. The four that follow `suite` need its studies.
SCRIPTS = (
    "suite",
    "outcomes",
    "campaigns",
    "holes",
    "adapting",
    "deployment",
    "novelty",
    "shifts",
    "imagining",
    "few_folds",
    "finetuning",
    "finetuning_ablations",
)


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


def percents(values: Iterable[float | None], between: str = ", ") -> str:
    return between.join(map(percent, values))


def main() -> None:
    for name in sys.argv[1:] or [*SCRIPTS, *STUDIES]:
        if name in SCRIPTS:
            subprocess.run([sys.executable, Path(__file__).parent / f"real/{name}.py"], check=True)
            continue
        started = time.monotonic()
        metrics = json.loads((run(name) / "outputs/metrics.json").read_text())
        print(f"\n{name} ({time.monotonic() - started:.0f} s)\n")
        print("| method | unseen | each repeat | seen | model's lead (95% interval) |")
        print("|---|---|---|---|---|")
        for method, scores in metrics.items():
            lead = percent(scores.get("model_lead"))
            if scores.get("model_lead_interval"):
                lead += f" ({percents(scores['model_lead_interval'], ' to ')})"
            cells = [percent(scores["unseen"]), percents(scores["unseen_by_repeat"].values())]
            print(
                f"| {method} | {' | '.join(cells)} | {percent(scores['seen'])} | {lead} |",
                flush=True,
            )
        for method, scores in metrics.items():
            if "unseen_error" in scores:
                each = ", ".join(f"{e:.3g}" for e in scores["unseen_error_by_repeat"].values())
                print(f"{method}: error {scores['seen_error']:.3g} seen, ", end="")
                print(f"{scores['unseen_error']:.3g} unseen ({each})")


if __name__ == "__main__":
    main()
