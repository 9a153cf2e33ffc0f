"""The gradient and curvature of the search's objective, by hand where autograd is slower."""

from functools import cached_property

import torch
from torch import Tensor

from recombo.models.compositions import INK_BIAS, Sum
from recombo.models.precision import without_tf32
from recombo.models.predictors import LevelPrior
from recombo.models.slot_model import SlotModel
from recombo.search.nearest import NearestMemory
from recombo.search.objective import SearchSpec

_aten = torch.ops.aten
_CURVATURE_ROWS, _NUDGE = 32, 0.02


class Kernel:
    """Works for any h, by autograd."""

    def __init__(self, model: SlotModel, bf16: bool) -> None:
        self.model, self._bf16 = model, bf16
        self._nearest = NearestMemory(model.memory, bf16)
        self._inverses: dict[tuple[float, float], Tensor] = {}

    @cached_property
    def slot_spread(self) -> Tensor:
        """The root mean square distance between two training rows, in each slot."""
        return (2 * self.model.memory.var(0, correction=0).sum(1, keepdim=True)).sqrt()

    @cached_property
    @without_tf32()
    def _gram(self) -> Tensor:
        """JᵀJ of h by finite differences, as a mean over some of the memory."""
        assert self.model.h is not None
        points = self.model.memory[:: -(-len(self.model.memory) // _CURVATURE_ROWS)]
        nudges = _NUDGE * torch.eye(points[0].numel(), device=points.device)
        total = torch.zeros_like(nudges)
        for point in points:
            outputs = self.model.h(torch.cat([point[None], point + nudges.view(-1, *point.shape)]))
            slopes = (outputs[1:] - outputs[0]).flatten(1) / _NUDGE
            total += slopes @ slopes.T
        return total / len(points)

    def inverse_curvature(self, spec: SearchSpec) -> Tensor:
        """The inverse of the objective's mean Gauss-Newton matrix, over all slots together."""
        scales = {"memory": 1.0, "prior": self.model.spec.prior_scale or 0.0, "reconstruction": 0.0}
        key = weight, pull = spec.reconstruction_weight, spec.weight * scales[spec.objective]
        if key not in self._inverses:
            # Without a pull, a direction that h ignores would have no curvature at all.
            floor = max(pull, 0.05 * weight * float(self._gram.diagonal().mean()), 1e-6)
            identity = torch.eye(len(self._gram), device=self._gram.device)
            self._inverses[key] = torch.linalg.inv(2 * (weight * self._gram + floor * identity))
        return self._inverses[key]

    def gradient(self, slots: Tensor, inputs: Tensor, spec: SearchSpec) -> tuple[Tensor, Tensor]:
        """Each row's reconstruction error, and the gradient of its whole objective."""
        errors, gradient = self.reconstruction(slots, inputs)
        gradient *= spec.reconstruction_weight
        if spec.objective == "memory":
            gradient.add_(slots - self._nearest(slots), alpha=2 * spec.weight)
        elif spec.objective == "prior":
            prior = self.model.f
            assert isinstance(prior, LevelPrior)
            pulls = [z.softmax(1) @ own for z, own in zip(prior(slots), prior.centres, strict=True)]
            gradient.add_(slots - torch.stack(pulls, 1), alpha=2 * spec.weight * prior.scale)
        return errors, gradient

    def reconstruction(self, slots: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        assert self.model.h is not None
        slots = slots.detach().requires_grad_()
        with torch.enable_grad(), torch.autocast(slots.device.type, torch.bfloat16, self._bf16):
            errors = self.model.h.error(slots, inputs)
            # A sum, not a mean: a row's gradient must not depend on its batch mates.
            total = errors.sum()
        return errors.detach(), torch.autograd.grad(total, slots)[0]


class StackedKernel(Kernel):
    """For sums of MLP painters: all slots in one batched matmul, in place, and with no graph."""

    def __init__(self, model: SlotModel, bf16: bool) -> None:
        super().__init__(model, bf16)
        assert isinstance(model.h, Sum)
        self._is_bounded = model.h.kernel == "bounded_sum"
        self._dtype = torch.bfloat16 if bf16 else torch.float32
        own = [list(painter.parameters()) for painter in model.h.painters]
        # Weight, bias, gain and shift of two hidden layers, then the last weight and bias.
        stacked = [torch.stack(same).to(self._dtype) for same in zip(*own, strict=True)]
        stacked = [t if t.ndim == 3 else t[:, None] for t in stacked]
        self._layers = [stacked[0:4], stacked[4:8]]
        self._last, self._last_bias = stacked[8], stacked[9] - INK_BIAS * self._is_bounded
        # On the way back, a layer's gain folds into the weights above it.
        self._backwards = [stacked[4] * stacked[2], stacked[8] * stacked[6]]

    def reconstruction(self, slots: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        flow, saved = slots.transpose(0, 1).to(self._dtype), []
        for weight, bias, gain, shift in self._layers:
            before = torch.baddbmm(bias, flow, weight.mT)
            normed, mean, scale = torch.native_layer_norm(before, bias.shape[2:], None, None, 1e-5)
            flow = torch.addcmul(shift, normed, gain, out=normed).relu_()
            saved.append((before, mean, scale, flow))
        parts = torch.baddbmm(self._last_bias, flow, self._last.mT)
        share = 1 / len(parts) if self._is_bounded else 1.0
        if self._is_bounded:
            parts.sigmoid_()
        residual = inputs.flatten(1).to(self._dtype).sub(parts[0], alpha=share)
        for part in parts[1:]:
            residual.sub_(part, alpha=share)
        errors = torch.linalg.vector_norm(residual.float(), dim=1).square()
        flow = residual.expand_as(parts)
        if self._is_bounded:
            flow = _aten.sigmoid_backward(flow, parts, grad_input=parts)
        for weight, (before, mean, scale, active) in zip(
            self._backwards[::-1], saved[::-1], strict=True
        ):
            flow = torch.bmm(flow, weight)
            _aten.threshold_backward(flow, active, 0, grad_input=flow)
            flow = _aten.native_layer_norm_backward(
                flow, before, before.shape[2:], mean, scale, None, None, [True, False, False]
            )[0]
        gradient = torch.bmm(flow, self._layers[0][0]).transpose(0, 1).float()
        return errors, gradient.mul(-2 * share).contiguous()


KERNELS: dict[str | None, type[Kernel]] = {
    None: Kernel,
    "sum": StackedKernel,
    "bounded_sum": StackedKernel,
}


def kernel_for(model: SlotModel, bf16: bool = False) -> Kernel:
    return KERNELS[None if model.h is None else model.h.kernel](model, bf16)
