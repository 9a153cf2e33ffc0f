"""`recombo check`: reports on the data, leakage, the planned models and the resources."""

from collections import Counter
from typing import Any

from rich.console import Console

from recombo.data.generation import GeneratedSplits, generate_repeats
from recombo.data.kinds import KINDS
from recombo.data.loading.possible import read_possible
from recombo.data.possible import Possible
from recombo.data.schema import SPLITS, InputSpec, Schema
from recombo.report.grid import GridLayout, GridView
from recombo.study import Study
from recombo_stages.check_holes import describe_holes
from recombo_stages.check_outcomes import describe_outcomes
from recombo_stages.check_plan import describe_plan
from recombo_stages.check_resources import describe_resources
from recombo_stages.console import format_table

_ROLE_MARKS = {"training": " ", "validation": "v", "held out": "*"}
_MAX_WORD_PAIRS_SHOWN = 12
# In rows and columns. A larger grid is summarised.
_MAX_TABLE_SHAPE = (60, 12)
_SUMMARY_SHAPE = (10, 6)
_TITLE_LENGTH = 8


def check_study(study: Study, console: Console) -> None:
    """Print the report, and raise RecomboError if a run would fail. Trains nothing."""
    resources, resources_summary = describe_resources(study)
    # Generating a repeat's splits also checks them for leaks.
    leaks = "none"
    for repeat, generated in enumerate(generate_repeats(study.settings, study.folder)):
        if generated.facts.get("has_mirrors"):
            leaks = "held-out combinations are in training in another order (see data.unordered)"
        if repeat == 0 and study.settings.data.outcome:
            describe_outcomes(study, generated, console)
        elif repeat == 0:
            _describe_data(study, generated, console)
            describe_plan(study, generated, resources.trains_on_gpus(study.settings), console)
    console.print(f"Leaks: {leaks}, in {study.settings.repeats} repeat(s).")
    console.print(f"Resources: {resources_summary}")


def _describe_data(study: Study, generated: GeneratedSplits, console: Console) -> None:
    schema = generated.splits["train"].schema.crossed
    facts = generated.facts
    if schema.factors:
        path = study.possible_path
        possible = read_possible(path, generated.splits["train"].schema) if path else None
        _describe_grid(schema, facts, possible and possible.of_first(len(schema.factors)), console)
    else:
        _describe_sequences(schema, facts, console)
    console.print("Rows: " + ", ".join(f"{name} {facts['rows'][name]}" for name in SPLITS) + ".")
    if facts["rows"]["test_unseen"]:
        console.print(
            "How the unseen test rows differ from training, from 0 to 1: in their levels (atom "
            f"divergence {facts['atom_divergence']:.3f}) and in their combinations (compound "
            f"divergence {facts['compound_divergence']:.3f})."
        )
    console.print(f"Duplicates: {facts['duplicates']} row(s), each kept with its original.")
    for note in facts["notes"]:
        console.print(f"Note: {note}")


def _describe_sequences(schema: Schema, facts: dict[str, Any], console: Console) -> None:
    assert schema.target is not None
    for name, spec in (("Inputs", schema.input), ("Outputs", schema.target)):
        console.print(
            f"{name}: {len(spec.options['words'])} words, up to {spec.shape[0] - 1} long."
        )
    word_pairs = {
        "new in the test file": facts["new_pairs"],
        "for validation": facts["validation_pairs"],
    }
    for name, pairs in word_pairs.items():
        shown = ", ".join(pairs[:_MAX_WORD_PAIRS_SHOWN])
        if len(pairs) > _MAX_WORD_PAIRS_SHOWN:
            shown += ", …"
        console.print(f"Word pairs {name}: {shown or 'none'}.")


def _describe_conversion(spec: InputSpec) -> str:
    """Say how the input files were read and converted to arrays."""
    reading = spec.options.get("reading", {})
    choices = [
        f"{key} {reading[key]}"
        for key in ("sheet", "array", "column", "encoding")
        if key in reading
    ]
    conversion = KINDS[spec.kind].describe(spec)
    return f"Read with the {', '.join(choices)}. {conversion}" if choices else conversion


def _grid_table(grid: GridView) -> str:
    table = [[grid.corner, *(f"{title} " for title in grid.columns)]]
    for title, cells in grid.rows:
        counts = [f"{cell['rows']}{_ROLE_MARKS[cell['role']]}" if cell else "- " for cell in cells]
        table.append([title, *counts])
    return f"{format_table(table)}\nRows in each combination."


def _summary_table(layout: GridLayout) -> str:
    summary = layout.summary(*_SUMMARY_SHAPE)
    table = [[summary.corner, *(f"{title[:_TITLE_LENGTH]}…" for title in summary.column_titles)]]
    for title, shares in zip(summary.row_titles, summary.filled, strict=True):
        cells = ["-" if not s else "<1%" if s < 0.005 else f"{s:.0%}" for s in shares]
        table.append([f"{title[: 3 * _TITLE_LENGTH]}…", *cells])
    rows, columns = summary.shape
    return (
        f"{format_table(table)}\nThe share of each block's combinations that the data has. The "
        f"{rows:,} rows and {columns:,} columns are sorted with the fullest first."
    )


def _describe_grid(
    schema: Schema, facts: dict[str, Any], possible: Possible | None, console: Console
) -> None:
    factors = " × ".join(f"{name} ({len(levels)})" for name, levels in schema.factors.items())
    console.print(f"{factors}; {schema.input.kind} inputs of shape {schema.input.shape}.")
    if conversion := _describe_conversion(schema.input):
        console.print(conversion)
    layout = GridLayout(schema, facts["cells"])
    is_small = layout.fits(*_MAX_TABLE_SHAPE)
    console.print(_grid_table(layout.view()) if is_small else _summary_table(layout))
    marks = ("(*) ", " (v)") if is_small else ("", "")
    roles = Counter(combination["role"] for combination in facts["cells"])
    console.print(
        f"Of {schema.grid_size:,} combinations, {roles['held out']:,} are held out {marks[0]}"
        f"and {roles['training'] + roles['validation']:,} are for training, of which "
        f"{roles['validation']:,} also serve for validation{marks[1]}."
    )
    for line in describe_holes(schema, facts, possible):
        console.print(line)
    console.print(
        "The training combinations are connected by shared levels."
        if facts["blocks"] == 1
        else f"The training combinations are not connected: they form {facts['blocks']} blocks, "
        "which share no level. Combinations across blocks will be hard to predict."
    )
