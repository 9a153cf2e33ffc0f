"""Latent search: start at H = g(X), and optimize H until h(H) reconstructs X."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Maps slots and inputs to each row's reconstruction error, and the gradient of its objective.
Gradient = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def squared_norm(values: Tensor) -> Tensor:
    """‖·‖² of each row, summed over all other axes."""
    return values.square().reshape(len(values), math.prod(values.shape[1:])).sum(1)


def pairwise_squared_distances(rows: Tensor, points: Tensor) -> Tensor:
    """The (rows, points) squared Euclidean distances."""
    return rows.square().sum(1, keepdim=True) - 2 * rows @ points.T + points.square().sum(1)


def reconstruction_error(decoded: Tensor, x: Tensor) -> Tensor:
    """‖h(H) − X‖² of each row, where `decoded` is h(H)."""
    if decoded.shape != x.shape:
        raise ValueError(f"h gives shape {tuple(decoded.shape)}, and x has {tuple(x.shape)}.")
    return squared_norm(decoded - x)


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Puts a module in evaluation mode for the block, and then restores each submodule's mode."""
    modes = {m: m.training for m in module.modules()} if isinstance(module, nn.Module) else {}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


class Objective:
    """What the search minimises for each row: w·‖h(H) − X‖² + γ·Σₖ minₘ ‖Hₖ − Memₖᵐ‖².

    The second term is the paper's manifold regularization. Each slot has its own nearest neighbour
    in `memory`, (rows, slots, slot size), which permits new combinations.
    """

    def __init__(self, h: Any, memory: Tensor) -> None:
        self.h = h
        self.memory = memory

    def error(self, slots: Tensor, x: Tensor) -> Tensor:
        return reconstruction_error(self.h(slots), x)

    def error_gradient(self, slots: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's `error`, and its gradient with respect to the slots."""
        slots = slots.detach().requires_grad_()
        with torch.enable_grad():
            errors = self.error(slots, x)
            # A sum, not a mean: a row's gradient must not depend on the rest of the batch.
            total = errors.sum()
        return errors.detach(), torch.autograd.grad(total, slots)[0]

    def nearest(self, slots: Tensor) -> Tensor:
        """Each slot's nearest neighbour among the memory's slots of the same factor."""
        pairs = zip(slots.unbind(1), self.memory.unbind(1), strict=True)
        nearest = [kept[pairwise_squared_distances(slot, kept).argmin(1)] for slot, kept in pairs]
        return torch.stack(nearest, 1)

    def gradient(
        self, slots: Tensor, x: Tensor, reconstruction_weight: float, memory_weight: float
    ) -> tuple[Tensor, Tensor]:
        """Each row's reconstruction error, and the gradient of its whole objective."""
        errors, gradient = self.error_gradient(slots, x)
        gradient = gradient * reconstruction_weight
        if memory_weight:
            gradient.add_(slots - self.nearest(slots), alpha=2 * memory_weight)
        return errors, gradient


class Descent:
    """Adam on the slots. It is written out, so that each row keeps a state of its own."""

    def __init__(self, gradient: Gradient, x: Tensor, slots: Tensor, learning_rate: float) -> None:
        self.gradient = gradient
        self.x = x
        self.slots = slots
        self.learning_rate = learning_rate
        self.step = 0
        self.exp_avg = torch.zeros_like(slots)
        self.exp_avg_sq = torch.zeros_like(slots)

    def advance(self) -> Tensor:
        """Takes a step, and returns each row's reconstruction error from before it."""
        errors, gradient = self.gradient(self.slots, self.x)
        self.step += 1
        self.slots = self.slots.sub(self.update(gradient, self.step), alpha=self.learning_rate)
        return errors

    def update(self, gradient: Tensor, step: int) -> Tensor:
        """What to subtract from the slots, before it is scaled by the learning rate."""
        self.exp_avg.lerp_(gradient, 0.1)
        self.exp_avg_sq.lerp_(gradient.square_(), 0.001)
        denominator = (self.exp_avg_sq / (1 - 0.999**step)).sqrt_().add_(1e-8)
        return self.exp_avg / denominator.mul_(1 - 0.9**step)


@dataclass(frozen=True)
class SearchResult:
    """Where a latent search ended.

    Attributes
    ----------
    slots : Tensor of shape (rows, slots, slot_size)
        The slots after the last step.
    errors : Tensor of shape (steps + 1, rows)
        ‖h(H) − X‖² at the start, and after each step.
    """

    slots: Tensor
    errors: Tensor


def latent_search(
    h: Callable[[Tensor], Tensor],
    x: Tensor,
    slots: Tensor,
    memory: Tensor | None = None,
    steps: int = 25,
    *,
    learning_rate: float = 0.1,
    memory_weight: float = 0.02,
    reconstruction_weight: float = 1.0,
) -> SearchResult:
    """Optimize the slots with Adam, so that `h` reconstructs `x` from them.

    Each row is searched on its own. A module runs in evaluation mode, and no argument is changed.

    Parameters
    ----------
    h : callable
        Any differentiable decoder, from slots to the shape of `x`.
    x : Tensor of shape (rows, ...)
        The inputs.
    slots : Tensor of shape (rows, slots, slot_size)
        Where the search starts, usually `g(x)`.
    memory : Tensor of shape (kept, slots, slot_size), default=None
        The slots of some training rows. Each slot is pulled towards its nearest one there.
    steps : int, default=25
        The number of steps.
    learning_rate : float, default=0.1
        Adam's step size, in the units of the slots.
    memory_weight : float, default=0.02
        The weight γ of the squared distance to the memory.
    reconstruction_weight : float, default=1.0
        The weight of ‖h(H) − X‖².

    Returns
    -------
    result : SearchResult
        The `slots`, and the `errors` of each step.

    Examples
    --------
    >>> import torch
    >>> from recombo.nn import latent_search
    >>> x, start = torch.ones(5, 3), torch.zeros(5, 2, 3)
    >>> result = latent_search(lambda slots: slots.sum(1), x, start, steps=100)
    >>> result.errors[[0, -1], 0].round(decimals=2)
    tensor([3., 0.])
    """
    if steps < 0 or len(slots) != len(x):
        raise ValueError("steps must be 0 or more, and slots must have a row for each row of x.")
    if memory is None:
        memory, memory_weight = slots[:0], 0.0
    elif memory.ndim != 3 or memory.shape[1:] != slots.shape[1:] or not len(memory):
        raise ValueError(
            f"memory has shape {tuple(memory.shape)}, and slots {tuple(slots.shape)}. Both must be "
            "(rows, slots, slot size), with at least one row of memory."
        )
    objective = Objective(h, memory)
    gradient = partial(
        objective.gradient, reconstruction_weight=reconstruction_weight, memory_weight=memory_weight
    )
    with evaluating(h), torch.inference_mode(False), torch.no_grad():
        descent = Descent(gradient, x, slots.clone(), learning_rate)
        errors = [descent.advance() for _ in range(steps)]
        errors.append(objective.error(descent.slots, x))
    return SearchResult(descent.slots, torch.stack(errors))
