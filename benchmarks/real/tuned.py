"""What the default search gains: each study with it and without it, over three seeds."""

from itertools import product

from figures import record_studies
from suite import FOLDER, data_settings, process_pool, run_once

STUDIES = {
    "default": {},
    "default-paper": {"model.recipe": "paper"},
    "colored": {"data.task": "colored-digits"},
    "gas-drift": data_settings("gas-drift"),
    "activities": data_settings("activities"),
}


def run_study(name: str, kind: str) -> dict:
    settings = STUDIES[name] | {"repeats": 3} | ({} if kind == "tuned" else {"tune.trials": 0})
    return run_once(FOLDER.with_name(f"{name}-{kind}"), settings)


def main() -> None:
    with process_pool() as processes:
        cases = product(STUDIES, ("tuned", "untuned"))
        futures = {case: processes.submit(run_study, *case) for case in cases}
    for case, future in futures.items():
        record_studies("-".join(case), [future.result()])


if __name__ == "__main__":
    main()
