"""Y = X. Training reads no label; probes that are fitted afterwards name what a slot holds."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from recombo.data.kinds.base import Preset
from recombo.data.schema import Samples, Schema
from recombo.models.predictors import Probes
from recombo.models.probes import fit_probes
from recombo.models.scaler import total_variance
from recombo.models.spec import ModelSpec
from recombo.models.targets.base import SEARCH_ABLATIONS, Target
from recombo.models.targets.labels import Labels

# A search can always lower the error of X, by adding detail that training kept out of the slots.
# It must gain on unseen rows so many times what it changes on seen ones, and then some.
_DETAIL_PENALTY, _LEAST_REPAIR = 2, 0.01


class Input(Target):
    name = "input"
    names_levels = True
    needs_errors = True
    ablations = SEARCH_ABLATIONS
    rivals_target = "labels"

    def preset(self, of_inputs: Preset) -> Preset:
        return replace(of_inputs, fidelity=10, norm_weight=0.05, alpha=1.0)

    def values(self, samples: Samples) -> np.ndarray:
        return np.zeros((len(samples), 0), np.int64)

    def head(self, spec: ModelSpec) -> nn.Module:
        return Probes(spec).requires_grad_(False)

    def answer(self, f: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
        return Labels().answer(f, slots)

    def finish(self, model: Any, training: Samples, seed: int) -> None:
        fit_probes(model, training, seed)

    def validation_scores(self, found: Any, model: ModelSpec, examples: Any) -> np.ndarray:
        variance = total_variance(model.kind, examples.inputs)
        return np.asarray(1 - found.errors.mean(1) / (variance or 1.0))

    def search_cost(self, lost_on_seen: float, steps: int) -> float:
        return _DETAIL_PENALTY * abs(lost_on_seen) + _LEAST_REPAIR * bool(steps)

    def columns(self, schema: Schema, found: np.ndarray, chances: np.ndarray) -> dict[str, Any]:
        return Labels().columns(schema, found, chances)
