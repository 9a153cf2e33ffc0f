"""The built-in tasks, each beside ordinary practice and its strongest rival.

The arguments name the studies to run. Without any, all run. A finished study is not run again.
"""

import sys

from figures import record_studies
from recombo.core.params import parse_assignments
from suite import FOLDER, process_pool, run_once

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


def main() -> None:
    names = sys.argv[1:] or list(STUDIES)
    with process_pool() as processes:
        for name, metrics in zip(names, processes.map(run_study, names), strict=True):
            record_studies(name, [metrics])


if __name__ == "__main__":
    main()
