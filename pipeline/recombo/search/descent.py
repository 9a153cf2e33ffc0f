"""The two ways of moving the slots down the objective. Each row moves on its own."""

import torch
from torch import Tensor

from recombo.search.kernels import Kernel
from recombo.search.objective import SearchSpec

# The learning rates worth trying. The first is the default.
RATES = {"adam": (0.2, 0.4), "newton": (1.0, 0.5)}
_MOMENTUM = 0.5


class Descent:
    def __init__(self, kernel: Kernel, start: Tensor, inputs: Tensor, spec: SearchSpec) -> None:
        self._kernel, self._spec, self._inputs = kernel, spec, inputs
        self.slots, self.step = start, 0
        self._mean, self._square = torch.zeros_like(start), torch.zeros_like(start)

    def advance(self) -> Tensor:
        """Takes a step, and returns the reconstruction errors from before it."""
        errors, gradient = self._kernel.gradient(self.slots, self._inputs, self._spec)
        self.step += 1
        self.slots = self.slots.sub(self._move(gradient, self.step), alpha=self._spec.learning_rate)
        return errors

    def _move(self, gradient: Tensor, step: int | Tensor) -> Tensor:
        is_newton = self._spec.optimizer == "newton"
        return self._newton(gradient) if is_newton else self._adam(gradient, step)

    def _adam(self, gradient: Tensor, step: int | Tensor) -> Tensor:
        """Written out, because importing torch.optim costs an actor seconds."""
        self._mean.lerp_(gradient, 0.1)
        self._square.lerp_(gradient.square_(), 0.001)
        spread = (self._square / (1 - 0.999**step)).sqrt_().add_(1e-8)
        return self._mean / spread.mul_(1 - 0.9**step)

    def _newton(self, gradient: Tensor) -> Tensor:
        """Gauss-Newton with one curvature for all rows, so a step costs no more than Adam's."""
        move = (gradient.flatten(1) @ self._kernel.inverse_curvature(self._spec)).view_as(gradient)
        # A row of far higher curvature than the mean must not fly off.
        move *= (self._kernel.slot_spread / (move.norm(dim=2, keepdim=True) + 1e-9)).clamp_(max=1)
        return self._mean.mul_(_MOMENTUM).add_(move)

    def keep(self, rows: Tensor) -> None:
        state = (self.slots, self._inputs, self._mean, self._square)
        self.slots, self._inputs, self._mean, self._square = (
            t.index_select(0, rows) for t in state
        )
