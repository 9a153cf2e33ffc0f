"""A fine-tuned encoder as a model stores it, and the functions that actors run with one."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property

import numpy as np

from recombo.core.journal import Result
from recombo.core.results import digest_of
from recombo.data.dataset import Originals
from recombo.data.pretrained.weights import EncoderSpec
from recombo.finetuning.backbones import load_backbone
from recombo.finetuning.features import BackboneRunner
from recombo.finetuning.row_file import RowFile
from recombo.models.network import Weights

# The name of the one layer in a `FeatureStore` of fine-tuned features.
FEATURE_LAYER = "finetuned"


@dataclass(frozen=True)
class FinetunedEncoder:
    """A pretrained encoder, and the weights that replace those of its top `layers`."""

    spec: EncoderSpec
    layers: int
    weights: Weights = field(repr=False)

    def stored(self) -> Result:
        return Result(self.weights, {"encoder": asdict(self.spec), "layers": self.layers})

    @classmethod
    def from_stored(cls, stored: Result) -> "FinetunedEncoder":
        return cls(EncoderSpec(**stored.notes["encoder"]), stored.notes["layers"], stored.arrays)

    @cached_property
    def digest(self) -> str:
        return digest_of(Result(self.weights))

    def runner(
        self, device: str, is_cached: bool = False, max_rows: int | None = None
    ) -> BackboneRunner:
        """Loads the network, which computes in the precision of the frozen encoder."""
        backbone = load_backbone(self.spec, self.layers, device, self.weights)
        bf16 = self.spec.options["precision"] == "bf16"
        return BackboneRunner(backbone, bf16, is_cached, max_rows)


def make_row_converter(
    encoder: FinetunedEncoder, is_cached: bool, max_rows: int | None, device: str
) -> Callable[[Originals], list[np.ndarray]]:
    """The function from inputs to what a `RowFile` holds of them."""
    runner = encoder.runner(device, max_rows=max_rows)

    def convert(originals: Originals) -> list[np.ndarray]:
        arrays = runner.to_arrays(originals)
        return runner.frozen_states(arrays) if is_cached else arrays

    return convert


def make_feature_function(
    encoder: FinetunedEncoder, file: RowFile, is_cached: bool, max_rows: int | None, device: str
) -> Callable[[np.ndarray], np.ndarray]:
    """The function from indices of rows in `file` to their features."""
    runner = encoder.runner(device, is_cached, max_rows)

    def compute(indices: np.ndarray) -> np.ndarray:
        with file.open() as read:
            return runner.features(read(indices))

    return compute
