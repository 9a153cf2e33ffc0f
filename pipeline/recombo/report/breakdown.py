"""Where the first repeat's model is right and wrong, and what the search changed."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from recombo.data.grid import count_combinations
from recombo.data.schema import TESTS
from recombo.data.splitting.sequences import word_pairs
from recombo.evaluation.metrics import wilson_interval
from recombo.evaluation.scoring import Tests
from recombo.report.charts import grid_chart
from recombo.report.grid import lay_out
from recombo.report.verdict import percent

_WORST = 8
_TABLE_ROWS, _TABLE_LETTERS, _CHART_SIDE = 30, 105, 200
Table = list[tuple[str, ...]]


def by_combination(
    combinations: list[dict[str, Any]], holes: list[dict[str, Any]], tests: Tests
) -> dict[str, Any]:
    schema = tests[0]["test_unseen"].rows.schema
    labels = np.concatenate([tests[0][split].truth for split in TESTS])
    found = np.concatenate([tests[0][split].verdicts["model"].found for split in TESTS])
    is_right = (labels == found).all(1)
    tested, right = count_combinations([labels]), count_combinations([labels[is_right]])
    scored = []
    for combination in combinations:
        rows = tested[key := tuple(combination["levels"])]
        scored.append(
            {**combination, "tested": rows, "accuracy": right[key] / rows if rows else None}
        )
    missing = [{**hole, "role": "hole", "accuracy": None} for hole in holes]
    grid = lay_out(schema, scored + missing, _CHART_SIDE, _CHART_SIDE)
    letters = sum(2 + max(4, *map(len, title.split())) for title in grid.columns)
    letters += max(len(title) for title, _ in grid.rows)
    is_large = len(grid.rows) > _TABLE_ROWS or letters > _TABLE_LETTERS
    failing = [
        combination
        for combination in scored
        if combination["tested"] and combination["accuracy"] < 1
    ]
    worst: Table = [("combination", "held out", "test rows", "right %", "most often taken for")]
    # One wrong row of one says less than four of five.
    failing.sort(
        key=lambda combination: wilson_interval(combination["accuracy"], combination["tested"])[1]
    )
    for combination in failing[:_WORST]:
        wrong = found[~is_right & (labels == combination["levels"]).all(1)]
        names = (
            schema.names_of(own)
            for own in (combination["levels"], count_combinations([wrong]).most_common(1)[0][0])
        )
        truth, mistake = map(" / ".join, names)
        held_out = "yes" if combination["role"] == "held out" else "no"
        worst.append(
            (truth, held_out, str(combination["tested"]), percent(combination["accuracy"]), mistake)
        )
    return {"grid": grid, "chart": grid_chart(grid) if is_large else None, "worst": worst}


def sequences(new_pairs: list[str], tests: Tests) -> dict[str, Table]:
    unseen, is_right = tests[0]["test_unseen"].rows, tests[0]["test_unseen"].is_right("model")

    def outcomes(keys: Iterable[Iterable[Any]]) -> dict[Any, list[bool]]:
        found = defaultdict(list)
        for own, right in zip(keys, is_right.tolist(), strict=True):
            for key in own:
                found[key].append(right)
        return dict(sorted(found.items()))

    def scores(own: list[bool]) -> tuple[str, str]:
        return str(len(own)), percent(float(np.mean(own)))

    lengths = [len(target.split()) for target in unseen.targets]
    width = -(-(max(lengths) - min(lengths) + 1) // _WORST)
    by_length = outcomes([(n - min(lengths)) // width * width + min(lengths)] for n in lengths)
    by_pair = outcomes(set(word_pairs(text)) for text in unseen.sources[:, 0])
    failing = sorted((p for p in by_pair if not all(by_pair[p])), key=lambda p: np.mean(by_pair[p]))
    return {
        "lengths": [("output length", "test rows", "right %")]
        + [
            (f"{n}" + f" to {n + width - 1}" * (width > 1), *scores(own))
            for n, own in by_length.items()
        ],
        "worst": [("word pair", "held out", "test rows", "right %")]
        + [(p, "yes" if p in new_pairs else "no", *scores(by_pair[p])) for p in failing[:_WORST]],
    }


def search_effects(tests: Tests) -> Table:
    """Over all repeats."""
    table: Table = [("", "rows", "fixed", "broke", "steps a row", "skipped %")]
    for split in TESTS[::-1]:
        before, after = (
            np.concatenate([own[split].is_right(method) for own in tests])
            for method in ("encoder_only", "slots")
        )
        used = np.concatenate([own[split].search_steps for own in tests])
        if len(used):
            counts = (len(used), (after & ~before).sum(), (before & ~after).sum())
            costs = (f"{used.mean():.1f}", percent(float((used == 0).mean())))
            table.append((split.removeprefix("test_"), *(f"{n:,}" for n in counts), *costs))
    return table
