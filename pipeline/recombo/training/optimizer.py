"""AdamW and its learning rate schedule."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_WARM_UP_FRACTION = 0.1


def one_cycle(step: int, steps: int) -> float:
    """The learning rate multiplier of a step: linear warm-up, then cosine decay."""
    progress = (step + 0.5) / steps
    if progress < _WARM_UP_FRACTION:
        return progress / _WARM_UP_FRACTION
    angle = math.pi * (progress - _WARM_UP_FRACTION) / (1 - _WARM_UP_FRACTION)
    return 0.5 * (1 + math.cos(angle))


class AdamW:
    """PyTorch's fused AdamW, without `torch.optim.Optimizer`.

    That class imports the compiler, which takes seconds in each worker.
    """

    def __init__(self, parameters: Sequence[Tensor], weight_decay: float) -> None:
        self.parameters = parameters
        self._weight_decay = weight_decay
        self._state = {
            "mean": [torch.zeros_like(p) for p in parameters],
            "square": [torch.zeros_like(p) for p in parameters],
            "steps": [torch.zeros((), device=p.device) for p in parameters],
        }

    def state(self) -> dict[str, Tensor]:
        """The state tensors by name. They are not copies, so writing to them restores a state."""
        return {
            f"{name}.{index}": tensor
            for name, tensors in self._state.items()
            for index, tensor in enumerate(tensors)
        }

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor) -> None:
        """Updates the parameters. In a CUDA graph, the rate must be a tensor on the device."""
        gradients = {i: p.grad for i, p in enumerate(self.parameters) if p.grad is not None}
        adamw(
            params=[self.parameters[i] for i in gradients],
            grads=list(gradients.values()),
            exp_avgs=[self._state["mean"][i] for i in gradients],
            exp_avg_sqs=[self._state["square"][i] for i in gradients],
            max_exp_avg_sqs=[],
            state_steps=[self._state["steps"][i] for i in gradients],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
