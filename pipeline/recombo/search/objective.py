"""What the latent search minimises, written plainly. `kernels` has the fast forms."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recombo.models.entropy import squared_norm
from recombo.models.predictors import squared_distances
from recombo.models.slot_model import SlotModel

# It takes two errors to see whether they still fall.
FIRST_STOP = 2


@dataclass(frozen=True)
class SearchSpec:
    """Minimise reconstruction_weight·‖h(H) − X‖² + weight·term(H). No steps leaves g(X)."""

    steps: int = 0
    objective: str = "memory"  # The term: "memory", "prior", or "reconstruction" for none.
    weight: float = 0.2
    reconstruction_weight: float = 1.0
    learning_rate: float = 0.1
    # The share of the way from g(X) to the last iterate that is taken. Stopping short keeps
    # the answers that g was sure of, and still overturns those that h contradicts firmly.
    stride: float = 1.0
    # Appendix C. A row whose error at g(X) is below `skip_below` is not searched. Any other stops
    # when its error falls by less than the share `tolerance`, or f is surer than `confidence`.
    skip_below: float = 0.0
    tolerance: float | None = None
    confidence: float | None = None
    optimizer: str = "adam"  # Or "newton".

    @property
    def stops_early(self) -> bool:
        return (self.skip_below, self.tolerance, self.confidence) != (0, None, None)

    def __str__(self) -> str:
        term = f", {self.objective} × {self.weight:.3g}" * (self.objective != "reconstruction")
        stride = f", stride {self.stride:g}" * (self.stride != 1)
        count = f"{self.steps} search step" + "s" * (self.steps > 1)
        text = f"{'up to ' * self.stops_early}{count}{term}{stride}"
        text += ", Gauss-Newton" * (self.optimizer == "newton")
        return text if self.steps else "no search"


def has_converged(spec: SearchSpec, before: Any, after: Any, confidence: Any) -> Any:
    """From two successive errors and f's least probability, as tensors or as arrays."""
    is_flat = after > (1 - spec.tolerance) * before if spec.tolerance is not None else False
    return is_flat | (confidence > (2.0 if spec.confidence is None else spec.confidence))


def memory_term(slots: Tensor, memory: Tensor) -> Tensor:
    """Σₖ minₘ ‖Hₖ − Memₖᵐ‖². Each slot finds its own neighbour, which permits new combinations."""
    with torch.no_grad():
        nearest = [
            memory[squared_distances(slots[:, k], memory[:, k]).argmin(1), k]
            for k in range(slots.shape[1])
        ]
    return squared_norm(slots - torch.stack(nearest, 1))


def prior_term(logits: list[Tensor]) -> Tensor:
    """The negative log density of the slots under the level prior's mixture."""
    return -torch.stack([z.logsumexp(1) for z in logits]).sum(0)


def search_objective(model: SlotModel, slots: Tensor, inputs: Tensor, spec: SearchSpec) -> Tensor:
    assert model.h is not None
    value = spec.reconstruction_weight * model.h.error(slots, inputs)
    if spec.objective == "memory":
        return value + spec.weight * memory_term(slots, model.memory)
    if spec.objective == "prior":
        return value + spec.weight * prior_term(model.f(slots))
    return value
