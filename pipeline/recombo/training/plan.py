"""The hyperparameters of one training run, as plain values that can be stored as JSON."""

from dataclasses import dataclass
from typing import Any

from recombo.models.spec import ModelSpec


@dataclass(frozen=True)
class LossSpec:
    """The weights and switches of the loss. The defaults give plain cross-entropy."""

    # Entropy regularization: α scales the noise on the slots, and λ weighs their squared norm.
    alpha: float = 0.0
    norm_weight: float = 0.0  # λ
    reconstruction_weight: float = 0.0
    prediction_weight: float = 1.0
    # Normalise the softmax over the training combinations, instead of over each factor's levels.
    seen_softmax: bool = False
    # Also train g on new combinations that h generates.
    replay: bool = False
    # For sequences: weigh each word's outputs by `alignment_prior`.
    alignment: bool = False


@dataclass(frozen=True)
class FitPlan:
    """The model, loss and optimizer settings of one training run."""

    model: ModelSpec
    loss: LossSpec
    seed: int
    steps: int
    batch_size: int = 128
    learning_rate: float = 2e-3
    weight_decay: float = 0.01
    # How many training rows have their slots stored, for the search's memory term.
    memory: int = 1000
    augment: bool = False
    # The maximum gradient norm. None turns clipping off.
    clip: float | None = None
    precision: str = "fp32"
    # Whether g, h and f start from the additive model instead of from random weights.
    warm_start: bool = False

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "FitPlan":
        """Rebuilds a plan that was stored as JSON with `dataclasses.asdict`."""
        model: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored["model"].items()}
        return cls(**{**stored, "model": ModelSpec(**model), "loss": LossSpec(**stored["loss"])})
