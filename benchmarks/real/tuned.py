"""What the default search gains: each study with it and without it, over three seeds."""

import os
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

from recombo.report.verdict import percent
from suite import FOLDER, data_settings, print_table, run_once, triple

STUDIES = {
    "default": {},
    "default-paper": {"model.recipe": "paper"},
    "colored": {"data.task": "colored-digits"},
    "gas-drift": data_settings("gas-drift"),
    "activities": data_settings("activities"),
}


def run_study(name: str, is_tuned: bool) -> dict:
    settings = STUDIES[name] | {"repeats": 3} | ({} if is_tuned else {"tune.trials": 0})
    return run_once(FOLDER.with_name(f"{name}-{'tuned' if is_tuned else 'untuned'}"), settings)


def gains(tuned: dict, untuned: dict, key: str) -> str:
    ours, theirs = (metrics[f"{key}_by_repeat"] for metrics in (tuned, untuned))
    return ", ".join(percent(ours[repeat] - theirs[repeat], "+") for repeat in ours)


def main() -> None:
    cases = list(product(STUDIES, (True, False)))
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as processes:
        runs = dict(zip(cases, processes.map(run_study, *zip(*cases, strict=True)), strict=True))
    print_table(
        ["study", "tuned", "untuned", "gain on unseen, each seed", "gain in area, each seed"],
        (
            [
                f"`{name}`",
                *(triple([runs[name, is_tuned]], "model") for is_tuned in (True, False)),
                *(
                    gains(runs[name, True]["model"], runs[name, False]["model"], key)
                    for key in ("unseen", "area")
                ),
            ]
            for name in STUDIES
        ),
    )


if __name__ == "__main__":
    main()
