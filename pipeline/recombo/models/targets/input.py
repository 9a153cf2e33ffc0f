"""Y = X. Training reads no label, and probes that are fitted afterwards name what a slot holds."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from recombo.data.kinds.base import Preset
from recombo.data.schema import InputSpec, Samples
from recombo.models.predictors import Probes, fit_probes
from recombo.models.scaler import total_variance
from recombo.models.spec import ModelSpec
from recombo.models.targets.base import SEARCH_ABLATIONS, Target
from recombo.models.targets.labels import Labels, LevelTarget

# A search can always lower the error of X, by adding detail that training kept out of the slots.
# So on unseen rows it must gain _DETAIL_PENALTY times its change on seen ones, plus _MIN_GAIN.
_DETAIL_PENALTY = 2
_MIN_GAIN = 0.01


class Input(LevelTarget):
    """An autoencoder: only g and h are trained."""

    name = "input"
    scores_errors = True
    ablations = SEARCH_ABLATIONS

    def supervised(self) -> Target:
        return Labels()

    def preset(self, inputs: InputSpec, recipe: str) -> Preset:
        return replace(
            super().preset(inputs, recipe), reconstruction_scale=10, norm_weight=0.05, alpha=1.0
        )

    def values(self, samples: Samples) -> np.ndarray:
        return np.zeros((len(samples), 0), np.int64)

    def head(self, spec: ModelSpec) -> nn.Module:
        return Probes(spec).requires_grad_(False)

    def finish(self, model: Any, training: Samples, seed: int) -> None:
        fit_probes(model, training, seed)

    def validation_scores(self, results: Any, model: ModelSpec, examples: Any) -> np.ndarray:
        variance = total_variance(model.kind, examples.inputs)
        return np.asarray(1 - results.errors.mean(1) / (variance or 1.0))

    def search_cost(self, lost_on_seen: float, steps: int) -> float:
        return _DETAIL_PENALTY * abs(lost_on_seen) + (_MIN_GAIN if steps else 0.0)
