"""The part of `recombo check` that says what a run would fit."""

from rich.console import Console

from recombo.data.generation import Generated
from recombo.experiment.planner import Planner
from recombo.experiment.study import Study
from recombo.models.plugins import importable_from


def describe_plan(study: Study, generated: Generated, console: Console) -> None:
    planner = Planner(study.settings, generated.splits["train"])
    with importable_from(study.plugin_folders):
        planner.check()
    console.print("Variants to try: " + "; ".join(map(str, planner.variants())) + ".")
