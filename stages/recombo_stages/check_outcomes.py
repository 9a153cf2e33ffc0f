"""The part of `recombo check` that describes a study of outcomes."""

import numpy as np
from rich.console import Console

from recombo.core.plugins import importable_from
from recombo.data.design import Design
from recombo.data.generation import GeneratedSplits
from recombo.data.loading.possible import read_possible_for_outcomes
from recombo.data.readers.table import format_names
from recombo.data.schema import Samples
from recombo.data.splitting.outcomes import OUTCOME_SPLITS, combination_folds
from recombo.outcomes.candidates import unmeasured_combinations
from recombo.selection.checks import check_methods, regressor_names
from recombo.selection.outcomes import Measurements
from recombo.study import Study


def describe_outcomes(study: Study, generated: GeneratedSplits, console: Console) -> None:
    settings, facts = study.settings, generated.facts
    rows = Samples.concatenate([generated.splits[name] for name in OUTCOME_SPLITS])
    design, possible = Design(rows.schema), None
    if path := study.possible_path:
        design, possible = read_possible_for_outcomes(path, design)
    for factors in design.level_sets:
        console.print(_describe_factor(design, factors, rows.labels))
    for outcome, name in enumerate(design.outcomes):
        values = Measurements.of(rows, outcome, settings.data).values
        console.print(f"{name}: {len(values):,} values, from {values.min():g} to {values.max():g}.")
        # Raises if the groups leave nothing to validate on.
        training = Measurements.of(generated.splits["train"], outcome, settings.data).rows
        combination_folds(training, settings.methods.folds, settings.seed)
    counts, holes = facts["combinations"], unmeasured_combinations(design, rows.labels, possible)
    console.print(
        f"{counts['train']:,} combinations are for training, in {facts['rows']['train']:,} rows, "
        f"and {counts['test_unseen']:,} are held out, in {facts['rows']['test_unseen']:,} rows. "
        f"{'' if holes.is_complete else 'Over '}{len(holes.labels):,} possible ones are unmeasured."
    )
    with importable_from(study.plugin_folders):
        check_methods(settings)
    console.print(f"Methods: {', '.join(regressor_names(settings))}, and their weighted average.")
    for note in facts["notes"]:
        console.print(f"Note: {note}")


def _describe_factor(design: Design, factors: list[int], measured: np.ndarray) -> str:
    first, names = factors[0], list(design.schema.factors)
    levels = design.schema.factors[names[first]]
    parts = [f"{len(levels):,} levels"]
    if len(factors) > 1:
        parts.append("shared, in any order")
    if quantities := design.quantities[first]:
        parts.append(
            f"read as numbers from {quantities.values.min():g} to {quantities.values.max():g}"
        )
    if design.descriptors[first].shape[1] > (quantities.descriptors.shape[1] if quantities else 0):
        parts.append("with descriptors")
    if unmeasured := np.array(levels, object)[~design.is_measured(measured)[first]].tolist():
        parts.append(f"never measured: {format_names(unmeasured, 5)}")
    return f"{' and '.join(names[factor] for factor in factors)}: {', '.join(parts)}."
