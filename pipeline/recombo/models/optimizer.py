"""The optimizer and its schedule."""

import math

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

WARM_UP = 0.1


def one_cycle(progress: float) -> float:
    """The share of the peak learning rate: a linear rise, then half a cosine."""
    if progress < WARM_UP:
        return progress / WARM_UP
    return 0.5 * (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP)))


class AdamW:
    """PyTorch's fused update. Its Optimizer class imports the compiler: seconds in each worker."""

    def __init__(self, parameters: list[nn.Parameter], weight_decay: float) -> None:
        self._parameters, self._weight_decay = parameters, weight_decay
        self._moments = {
            "mean": [torch.zeros_like(p) for p in parameters],
            "square": [torch.zeros_like(p) for p in parameters],
            "steps": [torch.zeros((), device=p.device) for p in parameters],
        }

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by name."""
        return {
            f"optimizer.{name}.{index}": tensor
            for name, tensors in self._moments.items()
            for index, tensor in enumerate(tensors)
        }

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor) -> None:
        """A graph needs its rate as a tensor on the device."""
        gradients = {i: p.grad for i, p in enumerate(self._parameters) if p.grad is not None}
        mean, square, steps = ([own[i] for i in gradients] for own in self._moments.values())
        adamw(
            [self._parameters[i] for i in gradients],
            list(gradients.values()),
            mean,
            square,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
