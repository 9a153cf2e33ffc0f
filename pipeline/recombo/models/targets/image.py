"""Y is an image, which f composes as h composes X."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from recombo.data.kinds.base import Preset, data_uri
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.models.compositions import Unstructured, build_composition
from recombo.models.spec import ModelSpec
from recombo.models.targets.base import SEARCH_ABLATIONS, ScorablePredictions, Target


class Image(Target):
    """Image-to-image regression. Outputs are flat uint8 pixels."""

    name = "image"
    ablations = (*SEARCH_ABLATIONS, "no_h")

    def preset(self, inputs: InputSpec, recipe: str) -> Preset:
        return Preset(
            encoder="conv",
            hidden=128,
            slot_size=16,
            batch_size=64,
            steps=1500,
            trial_steps=400,
            reconstruction_scale=4,
            norm_weight=0.1,
            alpha=1.0,
            prediction_weight=1.0,
        )

    def complete_spec(self, spec: ModelSpec, schema: Schema) -> ModelSpec:
        assert schema.target is not None
        return replace(spec, target_shape=schema.target.shape, structure=schema.composition)

    def values(self, samples: Samples) -> np.ndarray:
        assert samples.schema.target is not None
        width = np.prod(samples.schema.target.shape)
        return np.asarray(samples.targets).reshape(len(samples), width)

    def head(self, spec: ModelSpec) -> nn.Module:
        output_spec = replace(spec, kind="image", shape=spec.target_shape)
        if spec.structure:
            return build_composition(spec.structure, output_spec)
        return Unstructured(output_spec)

    def scaled(self, values: Tensor, spec: ModelSpec) -> Tensor:
        return values.unflatten(1, spec.target_shape) / 255

    def loss(self, f: Any, slots: Tensor, targets: Tensor) -> Tensor | None:
        return f.error(slots, targets)

    def recombined(self, f: Any, targets: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        return f.recombine(targets, slots, donors)

    def predict(self, f: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
        pixels = (255 * f(slots)).round().clamp(0, 255).byte().flatten(1)
        return pixels, slots.new_zeros(len(slots), 0)

    def validation_scores(self, results: Any, model: ModelSpec, examples: Any) -> np.ndarray:
        targets = examples.targets.astype(np.float32)
        errors = np.array([np.square(outputs - targets).mean() for outputs in results.outputs])
        return 1 - errors / (float(targets.var(0).mean()) or 1.0)

    def scorable(
        self, outputs: np.ndarray, test: Samples, all_tests: Samples
    ) -> ScorablePredictions:
        """An image counts as the combination, seen or unseen, whose target is nearest to it."""
        combinations, first_rows = np.unique(all_tests.labels, axis=0, return_index=True)
        targets = self.values(all_tests.take(first_rows)).astype(float)
        distances = np.square(targets).sum(1) - 2 * outputs @ targets.T
        error = np.square((outputs.astype(np.int32) - self.values(test)) / 255).mean()
        return ScorablePredictions(combinations[distances.argmin(1)], float(error))

    def columns(
        self, schema: Schema, outputs: np.ndarray, probabilities: np.ndarray
    ) -> dict[str, Any]:
        assert schema.target is not None
        return {"target_pred": [data_uri(row.reshape(schema.target.shape)) for row in outputs]}
