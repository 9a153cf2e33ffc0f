"""The gradient and the Gauss-Newton curvature of a trained network's search objective."""

import math
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor

from recombo.core.precision import without_tf32
from recombo.nn.search import Objective
from recombo.training.config import SearchSpec
from recombo.training.networks import SlotNetwork

_MAX_CURVATURE_ROWS = 32
_FINITE_DIFFERENCE_STEP = 0.02


class Kernel(Objective):
    """The search objective of a network, with the level prior, bf16 and the curvature."""

    def __init__(self, model: SlotNetwork, bf16: bool) -> None:
        super().__init__(model.h, model.memory)
        self.model = model
        self._bf16 = bf16
        self._inverse_cache: dict[tuple[float, float], Tensor] = {}

    @cached_property
    def rms_slot_distance(self) -> Tensor:
        """The root mean square distance between two training rows in each slot: (slots, 1)."""
        return (2 * self.memory.var(0, correction=0).sum(1, keepdim=True)).sqrt()

    @cached_property
    @without_tf32()
    def _gram(self) -> Tensor:
        """JᵀJ for the Jacobian J of h, by finite differences, averaged over some memory rows."""
        points = self.memory[:: math.ceil(len(self.memory) / _MAX_CURVATURE_ROWS)]
        deltas = _FINITE_DIFFERENCE_STEP * torch.eye(points[0].numel(), device=points.device)
        total = torch.zeros_like(deltas)
        for point in points:
            outputs = self.h(torch.cat([point[None], point + deltas.view(-1, *point.shape)]))
            slopes = (outputs[1:] - outputs[0]).flatten(1) / _FINITE_DIFFERENCE_STEP
            total += slopes @ slopes.T
        return total / len(points)

    def inverse_curvature(self, spec: SearchSpec) -> Tensor:
        """The inverse of the objective's mean Gauss-Newton matrix, over the flattened slots."""
        scales = {"memory": 1.0, "prior": self.model.spec.prior_scale or 0.0, "reconstruction": 0.0}
        regularization = spec.weight * scales[spec.objective]
        weight = spec.reconstruction_weight
        key = (weight, regularization)
        if key not in self._inverse_cache:
            # Without damping, a direction that h ignores could have no curvature at all.
            damping = max(regularization, 0.05 * weight * float(self._gram.diagonal().mean()), 1e-6)
            identity = torch.eye(len(self._gram), device=self._gram.device)
            curvature = 2 * (weight * self._gram + damping * identity)
            self._inverse_cache[key] = torch.linalg.inv(curvature)
        return self._inverse_cache[key]

    def error(self, slots: Tensor, x: Tensor) -> Tensor:
        with torch.autocast(slots.device.type, torch.bfloat16) if self._bf16 else nullcontext():
            return self.h.error(slots, x)

    def gradient_for(self, spec: SearchSpec, slots: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """`gradient`. The prior's term is the negative log density of `LevelPrior`'s mixture."""
        memory_weight = spec.weight if spec.objective == "memory" else 0.0
        errors, gradient = self.gradient(slots, x, spec.reconstruction_weight, memory_weight)
        if spec.objective == "prior":
            prior = self.model.f
            mean_centres = [
                logits.softmax(1) @ centres
                for logits, centres in zip(prior(slots), prior.centres, strict=True)
            ]
            gradient.add_(slots - torch.stack(mean_centres, 1), alpha=2 * spec.weight * prior.scale)
        return errors, gradient


def kernel_for(model: SlotNetwork, bf16: bool = False) -> Kernel:
    return Kernel(model, bf16)
