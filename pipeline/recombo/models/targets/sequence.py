"""Y is a sentence. Its networks and their loss are the sequence models'."""

from dataclasses import replace
from typing import Any

import numpy as np

from recombo.data.schema import Samples, Schema
from recombo.data.tokens import decode, encode, token_count
from recombo.models.spec import ModelSpec
from recombo.models.targets.base import ENTROPY_ABLATIONS, Target

PRIMITIVE_FUNCTION = "primitive_function"


class Sequence(Target):
    name = "sequence"
    measure = "exact match"
    has_slots = False
    clip = 1.0
    ablations = ENTROPY_ABLATIONS

    def completed(self, spec: ModelSpec, schema: Schema) -> ModelSpec:
        assert schema.target is not None
        return replace(
            spec,
            levels=(token_count(schema.input), token_count(schema.target)),
            composition=None,
            target_shape=schema.target.shape,
            structure=PRIMITIVE_FUNCTION,
        )

    def values(self, samples: Samples) -> np.ndarray:
        assert samples.schema.target is not None
        return encode(samples.targets, samples.schema.target)

    def truth(self, samples: Samples) -> np.ndarray:
        return self.values(samples)

    def columns(self, schema: Schema, found: np.ndarray, chances: np.ndarray) -> dict[str, Any]:
        assert schema.target is not None
        texts = decode(found, schema.target)
        return {"target_pred": texts, "target_confidence": chances[:, 0].astype(float)}

    def test_columns(self, tested: Samples, found: np.ndarray) -> dict[str, Any]:
        assert tested.schema.target is not None
        texts = decode(found, tested.schema.target)
        return {"text": tested.sources[:, 0], "target": tested.targets, "target_pred": texts}
