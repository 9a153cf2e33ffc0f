"""The pipeline. Each step is a function of a `Study`, a `Backend` and a progress callback.

A study runs the steps as DVC stages over its folder, and an estimator runs them over memory.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from recombo.core.errors import RecomboError
from recombo.core.progress import Record

if TYPE_CHECKING:
    from recombo.core.settings import Settings

# The stages in order, each with the module that has its function.
_MODULES = {
    "generate": "steps.prepare",
    "embed": "steps.prepare",
    "project": "steps.project",
    "tune": "steps.tuning",
    "finetune": "steps.finetune",
    "train": "steps.slots",
    "baselines": "steps.validation",
    "infer": "steps.infer",
    "evaluate": "report.evaluate",
}
# Outcomes are predicted from the levels alone, so there is nothing to embed or to project.
_OUTCOME_MODULES = {
    "generate": _MODULES["generate"],
    "train": "steps.outcomes",
    "infer": _MODULES["infer"],
    "evaluate": _MODULES["evaluate"],
}
STAGES = tuple(_MODULES)
# tune writes this file if the encoder stays frozen only because there is no GPU.
LACKED_GPU = "tune/lacked_gpu.json"


def stage_names(settings: "Settings") -> tuple[str, ...]:
    return tuple(_OUTCOME_MODULES) if settings.data.outcome else STAGES


def load_step(name: str, settings: "Settings") -> Callable[..., Record]:
    """Imports the stage's function. Its module is imported no sooner, since that takes seconds."""
    modules = _OUTCOME_MODULES if settings.data.outcome else _MODULES
    if name not in modules:
        raise RecomboError(
            f"This study has no stage {name}. Run `recombo check` to bring dvc.yaml up to date."
        )
    step: Callable[..., Record] = getattr(importlib.import_module(f"recombo.{modules[name]}"), name)
    return step
