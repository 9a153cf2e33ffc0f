"""Everything needed to build a model, as plain values that a bundle can store."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSpec:
    kind: str
    shape: tuple[int, ...]
    # Of each factor. For sequences: the number of input tokens and of output tokens.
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
    # How f composes an image or a sequence. None is the unstructured rival.
    structure: str | None = None

    @property
    def slots(self) -> int:
        return len(self.levels)

    @property
    def function_size(self) -> int:
        """Of a word's function vector. Its primitive vector has `slot_size`."""
        return -(-self.slot_size // 2)

    @property
    def noise_shape(self) -> tuple[int, int]:
        """Of all that entropy regularization touches in one row."""
        if self.encoder == "lstm":
            return self.shape[0], self.slot_size + self.function_size
        return self.slots, self.slot_size
