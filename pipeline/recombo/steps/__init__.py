"""The pipeline. Each step is a function of a `Study`, a `Backend` and a progress callback.

A study runs the steps as DVC stages over its folder, and an estimator runs them over memory.
"""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING

from recombo.core.errors import RecomboError
from recombo.core.progress import Record

if TYPE_CHECKING:
    from recombo.core.settings import Settings

# The stages in order, each with its function.
_STEPS = {
    "generate": "steps.prepare:generate",
    "embed": "steps.prepare:embed",
    "project": "steps.project:project",
    "tune": "steps.tuning:tune",
    "finetune": "steps.finetune:finetune",
    "train": "steps.slots:train",
    "baselines": "steps.baselines:fit_methods",
    "infer": "steps.infer:infer",
    "evaluate": "report.evaluate:evaluate",
}
# Outcomes are predicted from the levels alone, so they need no features, and no g, h and f.
_OUTCOME_STEPS = {
    "generate": _STEPS["generate"],
    "train": _STEPS["baselines"],
    "infer": _STEPS["infer"],
    "evaluate": _STEPS["evaluate"],
}
STAGES = tuple(_STEPS)
# tune writes this file if the encoder stays frozen only because there is no GPU.
LACKED_GPU = "tune/lacked_gpu.json"


def stage_names(settings: "Settings") -> tuple[str, ...]:
    return tuple(_OUTCOME_STEPS) if settings.data.outcome else STAGES


def load_step(name: str, settings: "Settings") -> Callable[..., Record]:
    """Imports the stage's function. Its module is imported no sooner, since that takes seconds."""
    steps = _OUTCOME_STEPS if settings.data.outcome else _STEPS
    if name not in steps:
        raise RecomboError(
            f"This study has no stage {name}. Run `recombo check` to bring dvc.yaml up to date."
        )
    step: Callable[..., Record] = pkgutil.resolve_name(f"recombo.{steps[name]}")
    return step
