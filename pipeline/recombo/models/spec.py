"""The architecture of a model, as plain values that can be stored as JSON."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSpec:
    """Everything needed to build a model."""

    # The kind of input (a key of `KINDS`), and the shape of one row.
    kind: str
    shape: tuple[int, ...]
    # The number of levels of each factor. For sequences: the input and output vocabulary sizes.
    levels: tuple[int, ...]
    encoder: str = "mlp"
    decoder: str = "mlp"
    # None builds no h: the plain network, the "no h" ablation, and any sequence model.
    composition: str | None = "sum"
    slot_size: int = 16
    hidden: int = 256
    # The level prior's logit scale. None makes f a linear layer, as in the paper.
    prior_scale: float | None = None
    # What Y is: "labels", "input", "image" or "sequence".
    target: str = "labels"
    target_shape: tuple[int, ...] = ()
    # How f composes an image or a sequence. None is the unstructured baseline.
    structure: str | None = None
    # The factors whose order does not matter.
    unordered: tuple[int, ...] = ()

    @property
    def slots(self) -> int:
        return len(self.levels)

    @property
    def function_size(self) -> int:
        """The size of a word's function vector. Its primitive vector has size `slot_size`."""
        return math.ceil(self.slot_size / 2)

    @property
    def noise_shape(self) -> tuple[int, int]:
        """The shape of the noise that entropy regularization adds to one row."""
        if self.encoder == "lstm":
            return self.shape[0], self.slot_size + self.function_size
        return self.slots, self.slot_size
