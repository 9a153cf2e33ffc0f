"""The settings of one network's architecture, loss, training and latent search, as plain values."""

import math
from dataclasses import dataclass, replace

from recombo.core.serialization import Storable


@dataclass(frozen=True)
class ModelSpec(Storable):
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
    # The import path of a user's own f, which replaces the linear one.
    predictor: str | None = None
    # What Y is: "labels", "input", "image" or "sequence".
    target: str = "labels"
    target_shape: tuple[int, ...] = ()
    # How f composes an image or a sequence. None is the unstructured baseline.
    structure: str | None = None
    # The factors whose order does not matter.
    unordered: tuple[int, ...] = ()
    # The rank of the product term of an interacting h. With one, the search can be exact.
    product_rank: int = 0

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


@dataclass(frozen=True)
class LossSpec(Storable):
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
class TrainConfig(Storable):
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


@dataclass(frozen=True)
class SearchSpec(Storable):
    """The settings of a search that minimises reconstruction_weight·‖h(H) − X‖² + weight·R(H).

    With zero steps, the slots stay at g(X).
    """

    steps: int = 0
    objective: str = "memory"  # The regularizer R: "memory", "prior", or "reconstruction" for none.
    weight: float = 0.2
    reconstruction_weight: float = 1.0
    learning_rate: float = 0.1
    # f predicts from this fraction of the way from g(X) to the last iterate. Below 1, it keeps
    # g's confident predictions, and still corrects those that h strongly contradicts.
    stride: float = 1.0
    # Early stopping (Appendix C). A row whose error at g(X) is below `skip_below` is not searched.
    # Any other stops when its error falls by less than the fraction `tolerance`, or when f's
    # probability exceeds `confidence` for every factor.
    skip_below: float = 0.0
    tolerance: float | None = None
    confidence: float | None = None
    optimizer: str = "adam"  # Or "newton".
    # Whether h decides among the combinations of the levels' centres. f then only proposes them.
    is_exact: bool = False

    @property
    def stops_early(self) -> bool:
        return (self.skip_below, self.tolerance, self.confidence) != (0, None, None)

    def __str__(self) -> str:
        if self.is_exact:
            proposals = replace(self, is_exact=False)
            return f"the exact search, after {proposals}" if self.steps else "the exact search"
        if not self.steps:
            return "no search"
        text = f"{self.steps} search steps" if self.steps > 1 else f"{self.steps} search step"
        if self.stops_early:
            text = f"up to {text}"
        if self.objective != "reconstruction":
            text += f", {self.objective} × {self.weight:.3g}"
        if self.stride != 1:
            text += f", stride {self.stride:g}"
        if self.optimizer == "newton":
            text += ", Gauss-Newton"
        return text
