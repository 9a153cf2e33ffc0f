"""The built-in tasks, each beside ordinary practice and its strongest rival.

The arguments name the studies to run. Without any, all run. A finished study is not run again.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from recombo.core.params import parse_assignments
from recombo.report.metrics import best_rival
from recombo.report.verdict import percent
from suite import FOLDER, print_table, run_once

OVERLAPPING = "data.task=overlapping-digits"
COLORED = "data.task=colored-digits"
MNIST = "data.source=mnist"
ABLATIONS = (
    "no_noise,no_norm,no_h,no_search,no_memory,paper,only_seen_softmax,only_level_prior,only_replay"
)
STUDIES = {
    "default": f"{OVERLAPPING} ablations={ABLATIONS}",
    "default-paper": f"{OVERLAPPING} model.recipe=paper",
    "mnist": f"{OVERLAPPING} {MNIST}",
    "mnist-paper": f"{OVERLAPPING} {MNIST} model.recipe=paper tune.trials=2",
    "mnist-paper-search": f"{OVERLAPPING} {MNIST} model.recipe=paper tune.trials=2 "
    "search.stride=1 search.learning_rate=0.2 search.early_stop=false",
    "colored": COLORED,
    "colored-unlabelled": f"{COLORED} model.target=input",
    "mnist-colored": f"{COLORED} {MNIST} train.steps=1500 tune.trials=2",
    "mnist-colored-unlabelled": f"{COLORED} {MNIST} model.target=input train.steps=1000 "
    "tune.trials=2 tune.steps=200",
    "words": "data.task=compound-words repeats=5",
    "shapes": "data.task=colored-shapes tune.trials=2",
    "scan-jump": "data.task=scan-jump tune.trials=0 ablations=no_entropy",
    **{
        f"scan-{split}": f"data.task=scan-{split} tune.trials=0"
        for split in ("turn-left", "around-right", "simple", "length")
    },
}


def run_study(name: str) -> dict:
    settings = {"repeats": 3} | parse_assignments(STUDIES[name].split())
    return run_once(FOLDER.with_name(name), settings)


def accuracies(scores: dict) -> str:
    return " / ".join(
        filter(None, (percent(scores.get(key)) for key in ("unseen", "seen", "area")))
    )


def each_seed(scores: dict) -> str:
    return ", ".join(map(percent, scores["unseen_by_repeat"].values()))


def row(name: str, metrics: dict) -> list[str]:
    model, rival = metrics["model"], best_rival(metrics)
    return [
        f"`{name}`",
        accuracies(model),
        each_seed(model),
        accuracies(metrics.get("logistic", {})),
        accuracies(metrics["plain"]),
        f"{accuracies(metrics[rival])} `{rival}`",
        percent(metrics.get("ceiling", {}).get("unseen")),
    ]


def main() -> None:
    names = sys.argv[1:] or list(STUDIES)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as processes:
        runs = dict(zip(names, processes.map(run_study, names), strict=True))
    print_table(
        ["study", "`model`", "each seed", "`logistic`", "`plain`", "strongest rival", "`ceiling`"],
        (row(name, metrics) for name, metrics in runs.items()),
    )
    for name, metrics in runs.items():
        ablations = [
            [f"`{method}`", accuracies(scores), each_seed(scores)]
            for method, scores in metrics.items()
            if scores["role"] == "ablation"
        ]
        if ablations:
            print_table([f"ablation of `{name}`", "unseen / seen / area", "each seed"], ablations)
        for method, scores in metrics.items():
            if "unseen_error" in scores:
                each = ", ".join(f"{e:.3g}" for e in scores["unseen_error_by_repeat"].values())
                print(f"{name}, {method}: pixel error {scores['seen_error']:.3g} seen, ", end="")
                print(f"{scores['unseen_error']:.3g} unseen ({each})")


if __name__ == "__main__":
    main()
