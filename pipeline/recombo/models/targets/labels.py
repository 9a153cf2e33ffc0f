"""Y is a level of each factor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from recombo.data.schema import Samples, Schema
from recombo.models.compositions import take_from
from recombo.models.predictors import LevelPrior, LinearPredictor
from recombo.models.spec import ModelSpec
from recombo.models.targets.base import Target


def factor_cross_entropy(logits: list[Tensor], labels: Tensor) -> Tensor:
    per_factor = [cross_entropy(z, labels[:, k], reduction="none") for k, z in enumerate(logits)]
    return torch.stack(per_factor).sum(0)


class Labels(Target):
    name = "labels"
    names_levels = True
    measure = "accuracy"
    uses_labels = True
    tuning_reach = 3.0

    def values(self, samples: Samples) -> np.ndarray:
        return samples.labels

    def head(self, spec: ModelSpec) -> nn.Module:
        return LevelPrior(spec, spec.prior_scale) if spec.prior_scale else LinearPredictor(spec)

    def loss(self, f: Any, slots: Tensor, wanted: Tensor) -> Tensor | None:
        return factor_cross_entropy(f(slots), wanted)

    def recombined(self, f: Any, wanted: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        return take_from(donors, wanted)

    def answer(self, f: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
        best = [logits.softmax(1).max(1) for logits in f(slots)]
        return torch.stack([b.indices for b in best], 1), torch.stack([b.values for b in best], 1)

    def columns(self, schema: Schema, found: np.ndarray, chances: np.ndarray) -> dict[str, Any]:
        columns = {}
        for k, (factor, levels) in enumerate(schema.factors.items()):
            columns[f"{factor}_pred"] = np.array(levels, object)[found[:, k]]
            columns[f"{factor}_confidence"] = chances[:, k].astype(float)
        return columns
