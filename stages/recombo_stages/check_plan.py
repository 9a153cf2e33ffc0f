"""The part of `recombo check` that says what a run would fit, and fetches the encoder."""

from collections.abc import Iterator

import numpy as np
from rich.console import Console

from recombo.core.errors import RecomboError
from recombo.data.generation import Generated
from recombo.data.kinds import KINDS
from recombo.data.pretrained import ENCODERS
from recombo.data.projection import Projection, View, views_of
from recombo.data.schema import Samples
from recombo.experiment.contest import JOINED
from recombo.experiment.embedding import encoder_of, try_out
from recombo.experiment.own_methods import check_methods
from recombo.experiment.planner import Planner
from recombo.experiment.study import Study
from recombo.experiment.view_choice import needs_raw_inputs, networks_read_features, projected
from recombo.methods import METHODS
from recombo.models.plugins import importable_from, is_plugin

_ROWS = 200


def describe_plan(study: Study, generated: Generated, console: Console) -> None:
    rows = generated.splits["train"]
    with importable_from(study.plugin_folders):
        check_methods(study.settings)
    has_encoder = _describe_encoder(study, rows.schema.input.kind, console)
    planners = dict(_planners(study, rows, has_encoder))
    for reading, planner in planners.items():
        with importable_from(study.plugin_folders):
            planner.check()
        console.print(f"Variants to try on {reading}: {'; '.join(map(str, planner.variants()))}.")
    if len(planners) > 1:
        console.print("Validation chooses between the two kinds of input.")
    console.print(f"Methods: {', '.join(_methods(study, planner))}.")


def _methods(study: Study, planner: Planner) -> list[str]:
    """Those that apply to this data."""
    given, setting = study.settings.methods, planner.setting(0)
    rivals = [name for name, method in METHODS.items() if method.candidates(setting)]
    names = list(dict.fromkeys(["slots", *rivals, *filter(is_plugin, given.compare)]))
    allowed = ["auto", *([*names, JOINED] if study.target.names_levels else ["slots"])]
    if given.choose not in allowed:
        raise RecomboError(
            f"methods.choose: {given.choose} does not apply to this data. Use one of "
            f"{', '.join(allowed)}."
        )
    return names


def _describe_encoder(study: Study, kind: str, console: Console) -> bool:
    spec, notes = encoder_of(study, kind)
    if spec:
        try_out(spec)
        console.print(
            f"Encoder: {spec}. Its weights are on this machine, so a run needs no network."
        )
        if needs_raw_inputs(study.settings):
            notes.append("These model settings need raw inputs. embed.model: none saves time.")
    elif kind in ENCODERS and not notes:
        console.print("Encoder: none.")
    for note in notes:
        console.print(f"Note: {note}")
    return spec is not None


def _planners(study: Study, rows: Samples, has_encoder: bool) -> Iterator[tuple[str, Planner]]:
    """One for each form in which the networks may get their inputs."""
    settings, spec = study.settings, rows.schema.input
    views = views_of(spec, ["any"] * has_encoder)
    for is_projected in dict.fromkeys(networks_read_features(settings, spec, v) for v in views):
        if is_projected:
            # Nothing is embedded here. The variants are the same for features of any origin.
            few = rows.at_most(_ROWS)
            projection = Projection.fit(View(), np.asarray(few.inputs), KINDS[spec.kind].has_units)
            features = projected(few, lambda own, _: own.inputs, projection).sample()
            yield "features", Planner(settings, features)
        else:
            yield "the raw inputs", Planner(settings, rows)
