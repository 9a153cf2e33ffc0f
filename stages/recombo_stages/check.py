"""`recombo check`: the grid, the leaks, the feasibility and the resources. It trains nothing."""

import math
from collections import Counter
from typing import Any

from rich.console import Console

from recombo.data.generation import Generated, generate_repeats
from recombo.data.kinds import KINDS
from recombo.data.schema import SPLITS, InputSpec, Schema
from recombo.experiment.study import Study
from recombo.report.grid import lay_out
from recombo_stages.check_holes import describe_holes
from recombo_stages.check_plan import describe_plan
from recombo_stages.check_resources import describe_resources
from recombo_stages.console import aligned

_MARKS = {"training": " ", "validation": "v", "held out": "*"}


def check_study(study: Study, console: Console) -> None:
    resources = describe_resources(study)
    for repeat, generated in enumerate(generate_repeats(study.settings, study.folder)):
        if repeat == 0:
            _describe(generated, console)
            describe_plan(study, generated, console)
    console.print(f"Leaks: none, in {study.settings.repeats} repeat(s).")
    console.print(f"Resources: {resources}")


def _describe(generated: Generated, console: Console) -> None:
    schema, facts = generated.splits["train"].schema.scored, generated.facts
    (_describe_grid if schema.factors else _describe_sequences)(schema, facts, console)
    console.print("Rows: " + ", ".join(f"{name} {facts['rows'][name]}" for name in SPLITS) + ".")
    if facts["rows"]["test_unseen"]:
        console.print(
            f"Atom divergence {facts['atom_divergence']:.3f}, compound divergence "
            f"{facts['compound_divergence']:.3f}, between training and unseen test rows."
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
    for name, key in (
        ("new in the test file", "new_pairs"),
        ("for validation", "validation_pairs"),
    ):
        shown = ", ".join(facts[key][:12]) + ", …" * (len(facts[key]) > 12)
        console.print(f"Word pairs {name}: {shown or 'none'}.")


def _conversion(spec: InputSpec) -> str:
    reading = spec.options.get("reading", {})
    chosen = [
        f"{key} {reading[key]}"
        for key in ("sheet", "array", "column", "encoding")
        if key in reading
    ]
    return f"Read with the {', '.join(chosen)}. " * bool(chosen) + KINDS[spec.kind].describe(spec)


def _describe_grid(schema: Schema, facts: dict[str, Any], console: Console) -> None:
    factors = " × ".join(f"{name} ({len(levels)})" for name, levels in schema.factors.items())
    console.print(f"{factors}; {schema.input.kind} inputs of shape {schema.input.shape}.")
    if conversion := _conversion(schema.input):
        console.print(conversion)
    grid = lay_out(schema, facts["cells"], most_rows=60, most_columns=12)
    rows = [
        [title, *(f"{c['rows']}{_MARKS[c['role']]}" if c else "- " for c in combinations)]
        for title, combinations in grid.rows
    ]
    console.print(aligned([[grid.corner, *(f"{title} " for title in grid.columns)], *rows]))
    roles = Counter(combination["role"] for combination in facts["cells"])
    console.print(
        f"Rows in each combination. {grid.caveat}\n"
        f"Of {math.prod(schema.level_counts)} combinations, {roles['held out']} are held out (*) "
        f"and {roles['training'] + roles['validation']} are for training, of which "
        f"{roles['validation']} also serve for validation (v)."
    )
    for line in describe_holes(schema, facts):
        console.print(line)
    console.print(
        "The training combinations are connected."
        if facts["blocks"] == 1
        else f"The training combinations are not connected: they form {facts['blocks']} blocks, "
        "and only the decoder's structure can bridge them."
    )
