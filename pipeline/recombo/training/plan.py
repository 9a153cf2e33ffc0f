"""What one fit does, as plain values."""

from dataclasses import dataclass
from typing import Any

from recombo.models.spec import ModelSpec


@dataclass(frozen=True)
class LossSpec:
    """The defaults are cross-entropy alone: the plain network."""

    alpha: float = 0.0
    norm_weight: float = 0.0  # λ
    reconstruction_weight: float = 0.0
    prediction_weight: float = 1.0
    seen_softmax: bool = False
    replay: bool = False
    alignment: bool = False


@dataclass(frozen=True)
class FitPlan:
    model: ModelSpec
    loss: LossSpec
    seed: int
    steps: int
    batch_size: int = 128
    learning_rate: float = 2e-3
    weight_decay: float = 0.01
    memory: int = 1000
    augment: bool = False
    # The largest norm of a gradient, if there is one.
    clip: float | None = None
    precision: str = "fp32"

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "FitPlan":
        """The inverse of `dataclasses.asdict` and a trip through JSON."""
        model: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored["model"].items()}
        return cls(**{**stored, "model": ModelSpec(**model), "loss": LossSpec(**stored["loss"])})
