"""Y is a picture, which f composes as h composes X."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from recombo.data.kinds.base import Preset
from recombo.data.png import data_uri
from recombo.data.schema import Samples, Schema
from recombo.models.compositions import Unstructured, build_composition
from recombo.models.spec import ModelSpec
from recombo.models.targets.base import SEARCH_ABLATIONS, Target, Verdicts


class Image(Target):
    name = "image"
    ablations = (*SEARCH_ABLATIONS, "no_h")

    def preset(self, of_inputs: Preset) -> Preset:
        return Preset("conv", 128, 16, 64, 1500, 400, 4, 0.1, 1.0, 1.0)

    def completed(self, spec: ModelSpec, schema: Schema) -> ModelSpec:
        assert schema.target is not None
        return replace(spec, target_shape=schema.target.shape, structure=schema.composition)

    def values(self, samples: Samples) -> np.ndarray:
        assert samples.schema.target is not None
        width = np.prod(samples.schema.target.shape)
        return np.asarray(samples.targets).reshape(len(samples), width)

    def head(self, spec: ModelSpec) -> nn.Module:
        painted = replace(spec, kind="image", shape=spec.target_shape)
        if spec.structure:
            return build_composition(spec.structure, painted)
        return Unstructured(painted)

    def scaled(self, values: Tensor, spec: ModelSpec) -> Tensor:
        return values.unflatten(1, spec.target_shape) / 255

    def loss(self, f: Any, slots: Tensor, wanted: Tensor) -> Tensor | None:
        return f.error(slots, wanted)

    def recombined(self, f: Any, wanted: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        return f.recombine(wanted, slots, donors)

    def answer(self, f: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
        pixels = (255 * f(slots)).round().clamp(0, 255).byte().flatten(1)
        return pixels, slots.new_zeros(len(slots), 0)

    def validation_scores(self, found: Any, model: ModelSpec, examples: Any) -> np.ndarray:
        wanted = examples.targets.astype(np.float32)
        errors = np.array([np.square(own - wanted).mean() for own in found.outputs])
        return 1 - errors / (float(wanted.var(0).mean()) or 1.0)

    def judged(self, found: np.ndarray, tested: Samples, every: Samples) -> Verdicts:
        """An image counts as the combination, seen or unseen, whose target is nearest to it."""
        combinations, first = np.unique(every.labels, axis=0, return_index=True)
        targets = self.values(every.take(first)).astype(float)
        distances = np.square(targets).sum(1) - 2 * found @ targets.T
        error = np.square((found.astype(np.int32) - self.values(tested)) / 255).mean()
        return Verdicts(combinations[distances.argmin(1)], float(error))

    def columns(self, schema: Schema, found: np.ndarray, chances: np.ndarray) -> dict[str, Any]:
        assert schema.target is not None
        return {"target_pred": [data_uri(row.reshape(schema.target.shape)) for row in found]}
