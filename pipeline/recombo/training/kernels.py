"""The gradient and curvature of the search objective, hand-written where autograd is slower."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from recombo.core.precision import without_tf32
from recombo.nn.compositions import SIGMOID_OFFSET, BoundedSum, Sum
from recombo.nn.search import Objective
from recombo.training.config import SearchSpec
from recombo.training.networks import SlotNetwork

_aten = torch.ops.aten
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
        with torch.autocast(slots.device.type, torch.bfloat16, self._bf16):
            return self.h.error(slots, x)

    @cached_property
    def _centred_memory(self) -> tuple[Tensor, Tensor, Tensor]:
        """The memory's mean, its points m around that as (slots, slot size, rows), and ‖m‖²."""
        # Without centring, points far from the origin would lose their differences to rounding.
        mean = self.memory.mean(0)
        points = (self.memory - mean).permute(1, 2, 0).contiguous()
        return mean, points, points.square().sum(1, keepdim=True)

    def nearest(self, slots: Tensor) -> Tensor:
        """Minimises ‖m‖² − 2·q·m for each slot q, with one matmul for all the factors."""
        mean, points, norms = self._centred_memory
        distances = torch.baddbmm(norms, (slots - mean).transpose(0, 1), points, alpha=-2)
        # NumPy's argmin is vectorised, and PyTorch's is not.
        indices = distances.numpy().argmin(2) if distances.is_cpu else distances.argmin(2)
        return self.memory[indices.T, torch.arange(slots.shape[1], device=slots.device)]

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


class _HiddenLayer(NamedTuple):
    """The parameters of a Linear and its LayerNorm, stacked over the slots."""

    weight: Tensor
    bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor


class StackedKernel(Kernel):
    """Hand-written backpropagation for a sum of MLP decoders, in place and batched over slots."""

    def __init__(self, model: SlotNetwork, bf16: bool) -> None:
        super().__init__(model, bf16)
        self._is_bounded = isinstance(model.h, BoundedSum)
        self._dtype = torch.bfloat16 if bf16 else torch.float32
        per_slot = [decoder.parameters() for decoder in model.h.decoders]
        stacked = [torch.stack(tensors).to(self._dtype) for tensors in zip(*per_slot, strict=True)]
        # Vectors become (slots, 1, size), to broadcast over the rows.
        stacked = [tensor if tensor.ndim == 3 else tensor[:, None] for tensor in stacked]
        first, second = _HiddenLayer(*stacked[0:4]), _HiddenLayer(*stacked[4:8])
        self._layers = [first, second]
        self._output_weight, self._output_bias = stacked[8:10]
        if self._is_bounded:
            self._output_bias = self._output_bias - SIGMOID_OFFSET
        # Last layer first. Each LayerNorm's weight is folded into the Linear that follows it.
        self._backward_weights = [
            self._output_weight * second.norm_weight,
            second.weight * first.norm_weight,
        ]

    def error_gradient(self, slots: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        # Forward pass. Activations are (slots, rows, size).
        hidden = slots.transpose(0, 1).to(self._dtype)
        saved = []
        for weight, bias, norm_weight, norm_bias in self._layers:
            linear = torch.baddbmm(bias, hidden, weight.mT)
            normed, mean, rstd = torch.native_layer_norm(
                linear, bias.shape[2:], weight=None, bias=None, eps=1e-5
            )
            hidden = torch.addcmul(norm_bias, normed, norm_weight, out=normed).relu_()
            saved.append((linear, mean, rstd, hidden))
        parts = torch.baddbmm(self._output_bias, hidden, self._output_weight.mT)
        part_weight = 1 / len(parts) if self._is_bounded else 1.0
        if self._is_bounded:
            parts.sigmoid_()
        residual = x.flatten(1).to(self._dtype).sub(parts[0], alpha=part_weight)
        for part in parts[1:]:
            residual.sub_(part, alpha=part_weight)
        errors = torch.linalg.vector_norm(residual.float(), dim=1).square()

        # Backward pass. The constant factor is applied last, where the tensor is smallest.
        grad = residual.expand_as(parts)
        if self._is_bounded:
            grad = _aten.sigmoid_backward(grad, parts, grad_input=parts)
        for weight in self._backward_weights:
            linear, mean, rstd, hidden = saved.pop()
            grad = torch.bmm(grad, weight)
            _aten.threshold_backward(grad, hidden, 0, grad_input=grad)  # ReLU.
            # The mask asks for the input's gradient only, as there is no weight or bias.
            grad = _aten.native_layer_norm_backward(
                grad, linear, linear.shape[2:], mean, rstd, None, None, [True, False, False]
            )[0]
        grad = torch.bmm(grad, self._layers[0].weight).transpose(0, 1).float()
        return errors, grad.mul(-2 * part_weight).contiguous()


def kernel_for(model: SlotNetwork, bf16: bool = False) -> Kernel:
    """The hand-written kernel if h is a sum of MLPs, or else the one that uses autograd."""
    is_stacked = isinstance(model.h, Sum) and model.spec.decoder == "mlp"
    return (StackedKernel if is_stacked else Kernel)(model, bf16)
