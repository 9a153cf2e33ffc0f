"""The part of `recombo check` that says what a run would fit, and fetches the encoder."""

from collections.abc import Iterator

import numpy as np
from rich.console import Console

from recombo.core.errors import RecomboError
from recombo.core.plugins import importable_from
from recombo.data.generation import GeneratedSplits
from recombo.data.loading.files import load_dataset
from recombo.data.pretrained import ENCODERS
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.projection import View, candidate_views
from recombo.data.schema import Samples
from recombo.execution.embedding import configure_encoder, find_study_encoder, validate_encoder
from recombo.methods import FINETUNED_METHODS, get_method, staged_methods
from recombo.selection.checks import check_methods, method_names
from recombo.selection.choice import JOINED, JOINED_FROZEN
from recombo.selection.features import (
    fit_projection,
    needs_raw_inputs,
    networks_read_features,
    project_rows,
)
from recombo.selection.finetuning_inputs import decide_finetuning, may_finetune
from recombo.steps.study_data import final_splits, needs_refit
from recombo.study import Study
from recombo.tuning.planner import Planner

_ROWS = 200


def describe_plan(
    study: Study, generated: GeneratedSplits, has_gpu: bool, console: Console
) -> None:
    rows = generated.splits["train"]
    with importable_from(study.plugin_folders):
        check_methods(study.settings)
        encoder = _describe_encoder(study, rows.schema.input.kind, console)
        is_finetuned = _describe_finetuning(study, generated, encoder, has_gpu, console)
    planners = dict(_planners(study, rows, encoder is not None))
    for inputs, planner in planners.items():
        with importable_from(study.plugin_folders):
            planner.check()
        variants = "; ".join(map(str, planner.variants()))
        console.print(f"Network variants to try on {inputs} (recipe, composition): {variants}.")
    if len(planners) > 1:
        console.print("Validation chooses between the two kinds of input.")
    names = _applicable_methods(study, rows.schema.level_counts, is_finetuned)
    console.print(f"Methods: {', '.join(names)}.")


def _applicable_methods(
    study: Study, level_counts: tuple[int, ...], is_finetuned: bool
) -> list[str]:
    """Refuses a `methods.choose` that is not among them."""
    names = [*method_names(study.settings), *(FINETUNED_METHODS if is_finetuned else ())]
    names = [name for name in names if get_method(name).applies_to(study.target, level_counts)]
    ensembles = [JOINED, JOINED_FROZEN] if is_finetuned else [JOINED]
    allowed = (
        ["auto", *names, *ensembles]
        if study.target.predicts_levels
        else ["auto", *staged_methods()]
    )
    if study.settings.methods.choose not in allowed:
        raise RecomboError(
            f"methods.choose: {study.settings.methods.choose} does not apply to this data. Use one "
            f"of {', '.join(allowed)}."
        )
    return names


def _describe_encoder(study: Study, kind: str, console: Console) -> EncoderSpec | None:
    spec, notes = find_study_encoder(study, kind)
    if spec:
        validate_encoder(spec)
        console.print(
            f"Encoder: {spec}, which reads the original inputs. Its weights are on this machine, "
            "so a run needs no network."
        )
        if needs_raw_inputs(study.settings):
            notes.append("These model settings need raw inputs. embed.model: none saves time.")
    elif kind in ENCODERS and not notes:
        console.print("Encoder: none.")
    for note in notes:
        console.print(f"Note: {note}")
    return spec


def _describe_finetuning(
    study: Study,
    generated: GeneratedSplits,
    encoder: EncoderSpec | None,
    has_gpu: bool,
    console: Console,
) -> bool:
    """Returns whether the encoder would be trained."""
    settings = study.settings
    if not may_finetune(settings, encoder):
        return False
    assert encoder is not None
    dataset = load_dataset(settings.data, None, study.folder)
    assert dataset.originals is not None
    encoder = configure_encoder(encoder, dataset.samples.schema.input, dataset.originals, "fp32")
    ids = np.concatenate([generated.splits[name].ids for name in final_splits(study)])
    is_refitted = needs_refit(settings, generated.facts, dataset.samples.schema)
    refit_rows = len(dataset.samples) if is_refitted else 0
    decision = decide_finetuning(settings, encoder, dataset, ids, refit_rows, has_gpu)
    console.print(decision.description)
    return decision.layers > 0


def _planners(study: Study, rows: Samples, has_encoder: bool) -> Iterator[tuple[str, Planner]]:
    """A planner for each form in which the networks may get their inputs."""
    settings, spec = study.settings, rows.schema.input
    views = candidate_views(spec, ["any"] if has_encoder else [])
    for is_projected in dict.fromkeys(networks_read_features(settings, spec, v) for v in views):
        if is_projected:
            # Nothing is embedded here. The variants are the same for features of any origin.
            sample = rows.subsample(_ROWS)
            projected = project_rows(sample, fit_projection(sample, View(), None), None)
            yield "features", Planner(settings, projected.sample())
        else:
            yield "the raw inputs", Planner(settings, rows)
