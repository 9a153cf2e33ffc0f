"""Fine-tunes the encoders on the suite's hold-outs, beside the frozen methods of the same study.

The arguments name the sets to run. Without any, all run, which takes about ten core-hours.
"""

import sys

import suite
from figures import record_studies
from suite import SETS, data_settings, holdout_settings, process_pool, run_once

FOLDER = suite.FOLDER.with_name("finetuning")
# The other sets are tables, which have no encoder to train.
SETTINGS = {
    "pacs": {},
    "set-cards": {},
    "spoken": {},
    "ravdess": {},
    "cebab": {"embed.model": "sentence-transformers/all-MiniLM-L6-v2"},
}


def run_set(name: str) -> list[dict]:
    runs = []
    for number, held_out in enumerate(SETS[name]["held_out"]):
        settings = data_settings(name) | holdout_settings(held_out) | SETTINGS[name]
        # The refit on all the data changes no test score.
        settings |= {"model.finetune": True, "train.refit": False}
        runs.append(run_once(FOLDER / f"{name}-{number}", settings, FOLDER / f"{name}-0"))
    return runs


def main() -> None:
    names = sys.argv[1:] or list(SETTINGS)
    with process_pool() as processes:
        for name, runs in zip(names, processes.map(run_set, names), strict=True):
            record_studies(f"{name}-finetuned", runs)


if __name__ == "__main__":
    main()
