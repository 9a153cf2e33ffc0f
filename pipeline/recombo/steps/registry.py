"""Which stages a study has, and where the function of each one is."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from recombo.core.errors import RecomboError
from recombo.core.record import Record

if TYPE_CHECKING:
    from recombo.core.settings import Settings

STAGES = (
    *("generate", "embed", "project", "finetune", "tune"),
    *("train", "baselines", "infer", "evaluate"),
)
# Outcomes are predicted from the levels alone, so there is nothing to embed or to project.
_OUTCOME_STAGES = ("generate", "train", "infer", "evaluate")


def stage_names(settings: "Settings") -> tuple[str, ...]:
    return _OUTCOME_STAGES if settings.data.outcome else STAGES


def step_module(name: str, settings: "Settings") -> str:
    """The dotted path, within recombo, of the module that has the stage's function."""
    if name not in stage_names(settings):
        raise RecomboError(
            f"This study has no stage {name}. Run `recombo check` to bring dvc.yaml up to date."
        )
    is_shared = name == "generate" or not settings.data.outcome
    return f"steps.{name}" if is_shared else f"steps.outcomes.{name}"


def load_step(name: str, settings: "Settings") -> Callable[..., Record]:
    """Imports the stage's function, and none of the other stages'."""
    step: Callable[..., Record]
    step = getattr(importlib.import_module(f"recombo.{step_module(name, settings)}"), name)
    return step
