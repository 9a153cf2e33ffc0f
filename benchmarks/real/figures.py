"""Records the benchmarks' figures in docs/figures, from which tables.py makes the manual's tables.

Each file has a row for each run, with the commit that gave it. Accuracies are in per cent.
"""

import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

FOLDER = Path(__file__).parents[2] / "docs/figures"


def record(name: str, rows: Iterable[dict]) -> None:
    """Adds the rows to NAME.csv. They replace the earlier ones of the same set and measure."""
    commit = subprocess.check_output(["git", "log", "-1", "--format=%h"], cwd=FOLDER, text=True)
    new, path = pd.DataFrame(rows).round(3).assign(commit=commit.strip()), FOLDER / f"{name}.csv"
    old = pd.read_csv(path, dtype={"run": str, "commit": str})
    keys = [key for key in ("measure", "set") if key in new]
    is_replaced = old.set_index(keys).index.isin(new.set_index(keys).index)
    table = pd.concat([old[~is_replaced], new]).sort_values(keys, kind="stable")
    table.to_csv(path, index=False)


def record_measures(runs: Iterable[tuple[str, object, dict[str, float]]]) -> None:
    """Records (set, run, values by measure) triples."""
    rows = (
        {"measure": measure, "set": name, "run": run, "value": float(value)}
        for name, run, values in runs
        for measure, value in values.items()
    )
    record("measures", rows)


def record_studies(name: str, studies: Iterable[dict]) -> None:
    """Records every method of these metrics.json files. Each repeat of each study is a run."""
    record("studies", (row for n, s in enumerate(studies) for row in _study_rows(name, n, s)))


def _study_rows(name: str, number: int, metrics: dict) -> Iterator[dict]:
    repeats = len(metrics["model"]["chosen"])
    for method, scores in metrics.items():
        for repeat in scores["unseen_by_repeat"]:
            shares = {key: scores[f"{key}_by_repeat"][repeat] for key in ("unseen", "seen", "area")}
            if repeats == 1:
                shares["closed_area"] = scores.get("closed_world", {}).get("area")
            yield {
                "set": name,
                "run": number * repeats + int(repeat),
                "method": method,
                "role": scores["role"],
                **{key: 100 * share for key, share in shares.items() if share is not None},
                **{
                    f"{key}_per_million": 1e6 * scores[f"{key}_by_repeat"][repeat]
                    for key in ("unseen_error", "seen_error")
                    if key in scores
                },
            }
