"""`recombo check`: reports on the data, leakage, the planned models and the resources."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console

from recombo.backends.resources import Resources, cluster_address
from recombo.core.errors import RecomboError, error_message, format_names
from recombo.core.params import load_settings, save_settings
from recombo.core.plugins import importable_from
from recombo.core.precision import wants_bf16
from recombo.data.design import Design
from recombo.data.generation import GeneratedSplits
from recombo.data.holes import MAX_LISTED_HOLES, Possible, find_holes, held_out_notes
from recombo.data.kinds import KINDS
from recombo.data.loading.possible import read_possible, read_possible_for_outcomes
from recombo.data.pretrained import ENCODERS, build_encoder
from recombo.data.pretrained.encoders import VisionEncoder
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.projection import JOINT_LAYER, View, candidate_views
from recombo.data.schema import SPLITS, Samples, Schema
from recombo.data.splitting.outcomes import OUTCOME_SPLITS, combination_folds
from recombo.data.study import Study
from recombo.methods import FINETUNED_METHODS, JOINED, JOINED_FROZEN, check_methods, study_methods
from recombo.methods.networks import SLOTS
from recombo.model.hole_prior import FillPattern
from recombo.model.suggest import unmeasured_combinations
from recombo.report.grid import GridLayout
from recombo.steps.context import (
    final_splits,
    fit_projection,
    needs_refit,
    networks_read_features,
    project_rows,
)
from recombo.steps.finetune import FinetuneDecision, decide_finetuning, may_finetune
from recombo.steps.outcome_selection import Measurements
from recombo.training.embedding import configure_encoder, find_input_encoder
from recombo.training.planner import Planner
from recombo.training.targets import TARGETS
from recombo_stages.console import format_table, preserve_terminal, redirect_output
from recombo_stages.graph import refresh_graph

_ROLE_MARKS = {"training": " ", "validation": "v", "held out": "*"}
_READING_CHOICES = ("sheet", "array", "column", "encoding")
# In rows and columns. Of a larger grid, only a part is shown.
_MAX_TABLE_SHAPE = (60, 12)
_PART_SHAPE = (10, 6)
_MAX_COMBINATIONS_SHOWN = 15
_ROWS = 200
# Of one core, for each photo.
_LARGER_ENCODER_SECONDS = {"bf16": 0.2, "fp32": 0.45}


def check_study(study: Study, console: Console) -> None:
    """Print the report, and raise RecomboError if a run would fail. Trains nothing."""
    with importable_from(study.plugin_folders):
        for line in _report(study):
            console.print(line)


def _report(study: Study) -> Iterator[str]:
    resources, resources_summary = _check_resources(study)
    check_methods(study.settings)
    # Generating a repeat's splits also checks them for leaks.
    leaks = "none"
    for repeat, generated in enumerate(study.generate()):
        if generated.facts.get("has_mirrors"):
            leaks = "held-out combinations are in training in another order (see data.unordered)"
        if repeat == 0:
            is_outcome = bool(study.settings.data.outcome)
            yield from (_describe_outcomes if is_outcome else _describe_data)(study, generated)
            yield from (f"Note: {note}" for note in generated.facts["notes"])
            if not is_outcome:
                yield from _describe_plan(
                    study, generated, resources.trains_on_gpus(study.settings)
                )
    yield f"Leaks: {leaks}, in {study.settings.repeats} repeat(s)."
    yield " ".join([f"Resources: {resources_summary}", *resources.notes])


def _describe_data(study: Study, generated: GeneratedSplits) -> Iterator[str]:
    schema, facts = generated.splits["train"].schema.crossed, generated.facts
    if schema.factors:
        path = study.possible_path
        possible = read_possible(path, generated.splits["train"].schema) if path else None
        yield from _describe_grid(
            schema, facts, possible and possible.of_first(len(schema.factors))
        )
    else:
        assert schema.target is not None
        for name, spec in (("Inputs", schema.input), ("Outputs", schema.target)):
            yield f"{name}: {len(spec.options['words'])} words, up to {spec.shape[0] - 1} long."
        for name, key in (("new in the test file", "new"), ("for validation", "validation")):
            yield f"Word pairs {name}: {format_names(facts[f'{key}_pairs'], 12) or 'none'}."
    yield "Rows: " + ", ".join(f"{name} {facts['rows'][name]}" for name in SPLITS) + "."
    yield f"Duplicates: {facts['duplicates']} row(s), each kept with its original."


def _describe_grid(
    schema: Schema, facts: dict[str, Any], possible: Possible | None
) -> Iterator[str]:
    spec, reading = schema.input, schema.input.options.get("reading", {})
    factors = " × ".join(f"{name} ({len(levels)})" for name, levels in schema.factors.items())
    yield f"{factors}; {spec.kind} inputs of shape {spec.shape}."
    if choices := [f"{key} {reading[key]}" for key in _READING_CHOICES if key in reading]:
        yield f"Read with the {', '.join(choices)}."
    if conversion := KINDS[spec.kind].describe(spec):
        yield conversion
    layout = GridLayout(schema, facts["cells"])
    grid = layout.view(*(_MAX_TABLE_SHAPE if layout.fits(*_MAX_TABLE_SHAPE) else _PART_SHAPE))
    table = [[grid.corner, *(f"{title} " for title in grid.columns)]]
    for title, cells in grid.rows:
        counts = [f"{cell['rows']}{_ROLE_MARKS[cell['role']]}" if cell else "- " for cell in cells]
        table.append([title, *counts])
    yield f"{format_table(table)}\nRows in each combination. {grid.note}".rstrip()
    roles = Counter(combination["role"] for combination in facts["cells"])
    yield (
        f"Of {schema.grid_size:,} combinations, {roles['held out']:,} are held out (*) "
        f"and {roles['training'] + roles['validation']:,} are for training, of which "
        f"{roles['validation']:,} also serve for validation (v)."
    )
    yield from describe_holes(schema, facts, possible)
    yield (
        "The training combinations are connected by shared levels."
        if facts["blocks"] == 1
        else f"The training combinations are not connected: they form {facts['blocks']} blocks, "
        "which share no level. Combinations across blocks will be hard to predict."
    )


def describe_holes(
    schema: Schema, facts: dict[str, Any], possible: Possible | None
) -> Iterator[str]:
    """List the missing combinations, and those that cannot be predicted."""
    yield from held_out_notes(schema, facts["cells"], possible)
    present = np.array([cell["levels"] for cell in facts["cells"]])

    def plausibility(holes: np.ndarray) -> np.ndarray:
        return np.asarray(FillPattern(present, schema.level_counts).features(holes).sum(-1))

    ranking = plausibility if schema.grid_size - len(present) > MAX_LISTED_HOLES else None
    holes = find_holes(
        present, schema.level_counts, schema.unordered, possible, ranking, bool(schema.prompt)
    )
    if holes.count:
        names = _format_combinations(holes.combinations, schema)
        kind = "possible combination(s)" if possible else "combination(s)"
        lead = ". The likeliest, judged by the filled cells" if ranking else ""
        yield f"The data lacks {holes.count:,} {kind}, the holes (-){lead}: {names}."
        if names := _format_combinations(holes.combinations[~holes.is_reachable], schema):
            yield f"No model can predict these, as the data does not link their levels: {names}."


def _format_combinations(combinations: np.ndarray, schema: Schema) -> str:
    """Name the first few rows of an (n_combinations, n_factors) array of level indices."""
    names = [" / ".join(schema.names_of(row)) for row in combinations[:_MAX_COMBINATIONS_SHOWN]]
    if len(combinations) > _MAX_COMBINATIONS_SHOWN:
        names.append("…")
    return "; ".join(names)


def _describe_outcomes(study: Study, generated: GeneratedSplits) -> Iterator[str]:
    settings, facts = study.settings, generated.facts
    rows = Samples.concatenate([generated.splits[name] for name in OUTCOME_SPLITS])
    design, possible = Design(rows.schema), None
    if path := study.possible_path:
        design, possible = read_possible_for_outcomes(path, design)
    for factors in design.level_sets:
        yield _describe_factor(design, factors, rows.labels)
    for outcome, name in enumerate(design.outcomes):
        values = Measurements.of(rows, outcome, settings.data).values
        yield f"{name}: {len(values):,} values, from {values.min():g} to {values.max():g}."
        # Raises if the groups leave nothing to validate on.
        training = Measurements.of(generated.splits["train"], outcome, settings.data).rows
        combination_folds(training, settings.methods.folds, settings.seed)
    counts, holes = facts["combinations"], unmeasured_combinations(design, rows.labels, possible)
    yield (
        f"{counts['train']:,} combinations are for training, in {facts['rows']['train']:,} rows, "
        f"and {counts['test_unseen']:,} are held out, in {facts['rows']['test_unseen']:,} rows. "
        f"{'' if holes.is_complete else 'Over '}{len(holes.labels):,} possible ones are unmeasured."
    )
    yield f"Methods: {', '.join(study_methods(settings))}, and their weighted average."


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


def _check_resources(study: Study) -> tuple[Resources, str]:
    """Check the machine or the cluster's nodes. Return their cores and GPUs, and a summary."""
    if not cluster_address(study.settings):
        found = Resources.detect()
        found.check(study.settings)
        return found, f"{found.cpus} CPU core(s) and {found.gpus} GPU(s), which is enough."
    from recombo.backends.cluster.runtime import Cluster

    with preserve_terminal(), Cluster(study) as cluster:
        redirect_output(study.scratch / "logs/check.log")
        found = cluster.start()
    return found, (
        f"the cluster now has {found.cpus} CPU core(s) and {found.gpus} GPU(s). "
        f"Every node runs this recombo and sees {study.storage}."
    )


def _describe_plan(study: Study, generated: GeneratedSplits, has_gpu: bool) -> Iterator[str]:
    """Describe the encoder, the hyperparameter search and the methods that a run would have."""
    settings, rows = study.settings, generated.splits["train"]
    kind, has_prompt = rows.schema.input.kind, bool(rows.schema.prompt)
    encoder, notes = find_input_encoder(settings, kind, study.folder, has_gpu, has_prompt)
    if encoder:
        build_encoder(encoder)
        yield (
            f"Encoder: {encoder}, which reads the original inputs. Its weights are on this "
            "machine, so a run needs no network."
        )
        if settings.needs_raw_inputs:
            notes.append("These model settings need raw inputs. embed.model: none saves time.")
        elif encoder.name == VisionEncoder.default:
            yield _larger_encoder_advice(rows.schema, sum(map(len, generated.splits.values())))
    elif kind in ENCODERS and not notes:
        yield "Encoder: none."
    yield from (f"Note: {note}" for note in notes)
    methods, ensembles = list(study_methods(settings)), [JOINED]
    if encoder and may_finetune(settings, encoder):
        decision = _finetuning_decision(study, generated, encoder, has_gpu)
        yield decision.description
        if decision.layers:
            methods, ensembles = [*methods, *FINETUNED_METHODS], [JOINED, JOINED_FROZEN]
    planners = dict(_planners(study, rows, encoder is not None))
    for inputs, planner in planners.items():
        planner.check()
        if settings.tune.trials:
            searched = planner.variants()[0] | planner.space()
            yield f"On {inputs}, tuning searches {', '.join(searched)}."
    if len(planners) > 1:
        yield "Validation chooses between the two kinds of input."
    choices = [*methods, *ensembles] if TARGETS[settings.target].predicts_levels else [SLOTS]
    if settings.methods.choose not in ("auto", *choices):
        raise RecomboError(
            f"methods.choose: {settings.methods.choose} does not apply to this data. Use one of "
            f"auto, {', '.join(choices)}."
        )
    yield f"Methods: {', '.join(methods)}."


def _larger_encoder_advice(schema: Schema, rows: int) -> str:
    """The larger encoder learnt from captions, so it helps most where the levels are words."""
    named = [
        f"{{{factor}}}"
        for factor, levels in schema.scored.factors.items()
        if 2 * sum(bool(re.search(r"[^\W\d_]{3}", level)) for level in levels) > len(levels)
    ]
    seconds = _LARGER_ENCODER_SECONDS["bf16" if wants_bf16("auto", torch.device("cpu")) else "fp32"]
    verdict = "may not pay, since no factor's levels are words"
    if named:
        verdict = f"is likely to pay. Try it with embed.prompt: a photo of {' '.join(named)}"
    return (
        f"The larger encoder {VisionEncoder.larger} {verdict}. It would download 1.5 GB, and take "
        f"about {math.ceil(rows * seconds / 60):,} minute(s) of one core, once."
    )


def _finetuning_decision(
    study: Study, generated: GeneratedSplits, encoder: EncoderSpec, has_gpu: bool
) -> FinetuneDecision:
    settings, dataset = study.settings, study.dataset(generated.splits["train"].schema.input)
    assert dataset.originals is not None
    encoder = configure_encoder(encoder, dataset.samples.schema.input, dataset.originals, "fp32")
    ids = np.concatenate([generated.splits[name].ids for name in final_splits(study)])
    is_refitted = needs_refit(settings, generated.facts, dataset.samples.schema)
    refit_rows = len(dataset.samples) if is_refitted else 0
    return decide_finetuning(settings, encoder, dataset, ids, refit_rows, has_gpu)


def _planners(study: Study, rows: Samples, has_encoder: bool) -> Iterator[tuple[str, Planner]]:
    """A planner for each form in which the networks may get their inputs."""
    settings, spec = study.settings, rows.schema.input
    views = candidate_views(spec, [JOINT_LAYER] if has_encoder else [], bool(rows.schema.prompt))
    for is_projected in dict.fromkeys(networks_read_features(settings, spec, v) for v in views):
        if is_projected:
            # Nothing is embedded here. The search is the same for features of any origin.
            sample = rows.subsample(_ROWS)
            projected = project_rows(sample, fit_projection(sample, View(), None), None)
            yield "features", Planner(settings, projected.sample())
        else:
            yield "the raw inputs", Planner(settings, rows)


def upgrade_study(folder: Path, console: Console) -> None:
    """Regenerate dvc.yaml, and add missing keys to params.yaml with their defaults."""
    params = folder / "params.yaml"
    pipeline = folder / "dvc.yaml"
    if not pipeline.exists():
        return
    old_contents = {path: path.read_bytes() for path in (params, pipeline)}
    try:
        study = Study(folder, load_settings(params))
        with study.locked():
            save_settings(params, study.settings)
            refresh_graph(study)
    except (RecomboError, OSError) as error:
        console.print(f"Note: dvc.yaml may be out of date. {error_message(error)}")
    changed = [path.name for path, content in old_contents.items() if path.read_bytes() != content]
    if changed:
        console.print(f"Brought {' and '.join(changed)} up to date.")
