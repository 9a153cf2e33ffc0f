"""Fine-tunes the encoders on the suite's hold-outs, beside the frozen methods of the same study."""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import suite
from recombo.methods import METHODS
from suite import SETS, data_settings, holdout_settings, mean, print_table, run_once, triple

FOLDER = suite.FOLDER.with_name("finetuning")
# The other sets are tables, which have no encoder to train.
SETTINGS = {
    "pacs": {},
    "set-cards": {},
    "spoken": {},
    "ravdess": {},
    "cebab": {"embed.model": "sentence-transformers/all-MiniLM-L6-v2"},
}
STUDIES = {
    f"{name}-{number}": (name, held_out)
    for name in SETTINGS
    for number, held_out in enumerate(SETS[name]["held_out"])
}
FROZEN = [*METHODS, "encoder_only", "joined_frozen"]
SHOWN = ("model", "finetuned", "finetuned_mixed_effects", "joined_frozen", "logistic")


def run_study(folder: Path) -> dict:
    name, held_out = STUDIES[folder.name]
    settings = data_settings(name) | holdout_settings(held_out) | SETTINGS[name]
    # The refit on all the data changes no test score.
    settings |= {"model.finetune": True, "train.refit": False}
    finished = (path.parents[1] for path in folder.parent.glob(f"{name}-?/outputs/metrics.json"))
    return run_once(folder, settings, min(finished, default=None))


def summary(label: str, runs: list[dict]) -> list[str]:
    frozen = [method for method in suite.common_methods(runs) if method in FROZEN]
    best = max(frozen, key=lambda method: mean(runs, method, "area"))
    return [label, *(triple(runs, method) for method in SHOWN), f"{triple(runs, best)} `{best}`"]


def print_studies(runs: dict[str, dict]) -> None:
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


def print_suite_mean(runs: list[dict]) -> None:
    """Tables have no encoder to train, so they count with their scores from suite.py."""
    tables = [run for name in SETS if name not in SETTINGS for run in suite.run_set(name)]
    print_table(
        ["set", "`model`", "`logistic`", "strongest rival"],
        [suite.headline("mean", [*runs, *tables])[:4]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help="such as spoken-0; by default, all")
    studies = parser.parse_args().studies or list(STUDIES)
    if unknown := set(studies) - set(STUDIES):
        parser.error(f"No such study: {', '.join(unknown)}. Use any of {', '.join(STUDIES)}.")
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as processes:
        futures = {name: processes.submit(run_study, FOLDER / name) for name in studies}
    runs = {study: future.result() for study, future in futures.items()}
    print_studies(runs)
    if runs.keys() == STUDIES.keys():
        print_suite_mean(list(runs.values()))


if __name__ == "__main__":
    main()
