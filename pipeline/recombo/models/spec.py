"""Everything needed to build a slot model, as plain values that a bundle can store."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSpec:
    kind: str
    shape: tuple[int, ...]
    levels: tuple[int, ...]
    encoder: str = "mlp"
    decoder: str = "mlp"
    # None builds no h: the plain network, and the "no h" ablation.
    composition: str | None = "sum"
    slot_size: int = 16
    hidden: int = 256
    # The level prior's logit scale. None makes f a linear layer, as in the paper.
    prior_scale: float | None = None

    @property
    def slots(self) -> int:
        return len(self.levels)
