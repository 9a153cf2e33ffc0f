"""The report's error analysis: where the model is wrong, and what the latent search changed."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from recombo.data.grid import count_combinations
from recombo.data.schema import TESTS
from recombo.data.splitting.sequences import word_pairs
from recombo.report.charts import grid_chart
from recombo.report.grid import GridLayout, GridView
from recombo.report.metrics import wilson_interval
from recombo.report.scoring import Tests
from recombo.report.verdict import Table, percent

_MAX_WORST_ROWS = 8
_MAX_LENGTH_BINS = 8
_MAX_TABLE_ROWS = 30
_MAX_TABLE_CHARACTERS = 105
_MAX_CHART_SIDE = 100


def by_combination(
    combinations: list[dict[str, Any]], holes: list[dict[str, Any]], tests: Tests
) -> dict[str, Any]:
    """Break the first repeat's test accuracy down by combination.

    Returns the `grid` of accuracies, a `chart` of it if it is too large for a table, and a table
    of the `worst` combinations. `holes` are those that the data lacks.
    """
    schema = tests[0]["test_unseen"].rows.schema
    labels = np.concatenate([tests[0][split].truth for split in TESTS])
    predictions = np.concatenate([tests[0][split].predictions["model"].values for split in TESTS])
    is_correct = (labels == predictions).all(1)
    row_counts = count_combinations([labels])
    correct_counts = count_combinations([labels[is_correct]])
    cells = []
    for combination in combinations:
        levels = tuple(combination["levels"])
        accuracy = correct_counts[levels] / row_counts[levels] if row_counts[levels] else None
        cells.append({**combination, "tested": row_counts[levels], "accuracy": accuracy})
    hole_cells = [{**hole, "role": "hole", "accuracy": None} for hole in holes]
    grid = GridLayout(schema, cells + hole_cells).view(_MAX_CHART_SIDE, _MAX_CHART_SIDE)

    failing = [cell for cell in cells if cell["tested"] and cell["accuracy"] < 1]
    # Sort by the upper confidence limit: one error in one row is weaker evidence than four in five.
    failing.sort(key=lambda cell: wilson_interval(cell["accuracy"], cell["tested"])[1])
    worst: Table = [("combination", "held out", "test rows", "right %", "most often taken for")]
    for cell in failing[:_MAX_WORST_ROWS]:
        errors = predictions[~is_correct & (labels == cell["levels"]).all(1)]
        most_common_error = count_combinations([errors]).most_common(1)[0][0]
        name = " / ".join(schema.names_of(cell["levels"]))
        error_name = " / ".join(schema.names_of(most_common_error))
        held_out = "yes" if cell["role"] == "held out" else "no"
        worst.append((name, held_out, str(cell["tested"]), percent(cell["accuracy"]), error_name))
    return {"grid": grid, "chart": None if _fits_table(grid) else grid_chart(grid), "worst": worst}


def _fits_table(grid: GridView) -> bool:
    # Column titles wrap, so a column is as wide as its longest word, plus padding.
    width = sum(2 + max(4, *map(len, title.split())) for title in grid.columns)
    width += max(len(title) for title, _ in grid.rows)
    return len(grid.rows) <= _MAX_TABLE_ROWS and width <= _MAX_TABLE_CHARACTERS


def sequences(new_pairs: list[str], tests: Tests) -> dict[str, Table]:
    """Break the first repeat's unseen accuracy down by output length and by input word pair.

    `new_pairs` are the word pairs that were held out of training.
    """
    test = tests[0]["test_unseen"]
    lengths = [len(target.split()) for target in test.rows.targets]
    shortest = min(lengths)
    bin_width = math.ceil((max(lengths) - shortest + 1) / _MAX_LENGTH_BINS)
    correct_by_bin, correct_by_pair = defaultdict(list), defaultdict(list)
    for length, text, is_correct in zip(
        lengths, test.rows.sources[:, 0], test.is_correct("model").tolist(), strict=True
    ):
        correct_by_bin[length - (length - shortest) % bin_width].append(is_correct)
        for pair in set(word_pairs(text)):
            correct_by_pair[pair].append(is_correct)

    by_length: Table = [("output length", "test rows", "right %")]
    for start, correct in sorted(correct_by_bin.items()):
        title = f"{start} to {start + bin_width - 1}" if bin_width > 1 else str(start)
        by_length.append((title, *_count_and_accuracy(correct)))

    failing = [pair for pair, correct in correct_by_pair.items() if not all(correct)]
    failing.sort(key=lambda pair: (np.mean(correct_by_pair[pair]), pair))
    worst: Table = [("word pair", "held out", "test rows", "right %")]
    for pair in failing[:_MAX_WORST_ROWS]:
        held_out = "yes" if pair in new_pairs else "no"
        worst.append((pair, held_out, *_count_and_accuracy(correct_by_pair[pair])))
    return {"lengths": by_length, "worst": worst}


def _count_and_accuracy(is_correct: list[bool]) -> tuple[str, str]:
    return str(len(is_correct)), percent(float(np.mean(is_correct)))


def search_effects(tests: Tests) -> Table:
    """Count the predictions that the latent search fixed and broke, over all repeats."""
    table: Table = [("", "rows", "fixed", "broke", "steps a row", "skipped %")]
    for split in reversed(TESTS):
        was_correct = np.concatenate([repeat[split].is_correct("encoder_only") for repeat in tests])
        is_correct = np.concatenate([repeat[split].is_correct("slots") for repeat in tests])
        steps = np.concatenate([repeat[split].search_steps for repeat in tests])
        if len(steps):
            row = (
                split.removeprefix("test_"),
                f"{len(steps):,}",
                f"{(is_correct & ~was_correct).sum():,}",
                f"{(was_correct & ~is_correct).sum():,}",
                f"{steps.mean():.1f}",
                percent(float((steps == 0).mean())),
            )
            table.append(row)
    return table


def why_search_is_off(search: dict[str, Any]) -> str:
    """The validation scores that decided against a search, from its entry in searches.json."""
    if search["on_folds"]:
        with_search, without = search["on_folds"]
        return (
            "It won on the tuning split, which the chart shows, but that has few combinations, so "
            f"the folds decide. Their mean of unseen and seen accuracy was {with_search:.1%} with "
            f"the search, and {without:.1%} without it."
        )
    if len(search["curve"]) < 2:
        return ""
    without, *points = search["curve"]
    best = max(points, key=lambda point: point["unseen"])
    changes = [
        f"from {without[kind]:.1%} to {best[kind]:.1%} on {kind} combinations"
        for kind in ("unseen", "seen")
        if best.get(kind) is not None
    ]
    return (
        f"In validation, the best search moved the score {', and '.join(changes)}. Its gain must "
        "outweigh any loss on seen ones, and the cost of its steps."
    )
