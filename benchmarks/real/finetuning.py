"""Fine-tunes an encoder on the suite's hold-outs, beside the frozen methods on the same encoder.

The arguments name the studies to run, such as `spoken-0`. Without any, all run.
"""

import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import suite
from recombo.methods import METHODS
from suite import SETS, data_settings, holdout_settings, mean, print_table, run_once, triple

FOLDER = suite.FOLDER.with_name("finetuning")
# What two cores can train in a few hours. `spoken` is within the limit of `model.finetune: auto`.
SETTINGS = {
    "cebab": {"embed.model": "sentence-transformers/all-MiniLM-L6-v2", "model.finetune": 3},
    "spoken": {},
    "pacs": {"model.finetune": 3, "finetune.folds": 2, "tune.trials": 2},
}
STUDIES = {
    f"{name}-{number}": (name, held_out)
    for name in SETTINGS
    for number, held_out in enumerate(SETS[name]["held_out"])
}
FROZEN = [*METHODS, "encoder_only", "joined_frozen"]
SHOWN = ("model", "finetuned", "finetuned_mixed_effects", "logistic")


def run_study(study: str) -> dict:
    name, held_out = STUDIES[study]
    settings = data_settings(name) | SETTINGS[name] | holdout_settings(held_out)
    return run_once(FOLDER / study, settings)


def summary(label: str, runs: list[dict]) -> list[str]:
    frozen = [method for method in suite.common_methods(runs) if method in FROZEN]
    best = max(frozen, key=lambda method: mean(runs, method, "area"))
    return [label, *(triple(runs, method) for method in SHOWN), f"{triple(runs, best)} `{best}`"]


def main() -> None:
    studies = sys.argv[1:] or list(STUDIES)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as processes:
        runs = dict(zip(studies, processes.map(run_study, studies), strict=True))
    rows = []
    for name in SETTINGS:
        of_set = {study: run for study, run in runs.items() if STUDIES[study][0] == name}
        rows += [summary(study, [run]) for study, run in of_set.items()]
        if len(of_set) > 1:
            rows.append(summary(f"{name}, mean", list(of_set.values())))
    print_table(["study", *(f"`{method}`" for method in SHOWN), "largest frozen area"], rows)
    for study, run in runs.items():
        (choice,) = json.loads((FOLDER / study / "outputs/finetune/choices.json").read_text())
        shown = {key: value for key, value in choice.items() if key not in ("curve", "trials")}
        print(f"{study}: selected {run['model']['chosen'][0]}; {shown}")


if __name__ == "__main__":
    main()
