"""The encoder g, the decoder h and the predictor f, and their loss with entropy regularization."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from recombo.nn.search import (
    SearchResult,
    evaluating,
    latent_search,
    reconstruction_error,
    squared_norm,
)


class EntropyRegularizer(nn.Module):
    """Noise and a norm penalty, which together bound the information that a slot can hold.

    In training mode it computes the paper's EntReg(H) = H + α·N(0, I), and otherwise the identity.

    Parameters
    ----------
    alpha : float
        The standard deviation α of the noise.
    weight : float
        The weight λ of the norm penalty.

    Examples
    --------
    >>> import torch
    >>> from recombo.nn import EntropyRegularizer
    >>> regularizer, slots = EntropyRegularizer(alpha=0.3, weight=0.5), torch.ones(8, 2, 4)
    >>> regularizer(slots).equal(slots), regularizer.eval()(slots).equal(slots)
    (False, True)
    >>> regularizer.penalty(slots)
    tensor(4.)
    """

    def __init__(self, alpha: float, weight: float) -> None:
        super().__init__()
        if not (alpha >= 0 and weight >= 0):
            raise ValueError(f"alpha and weight must be 0 or more, not {alpha} and {weight}.")
        self.alpha = alpha
        self.weight = weight

    def forward(self, slots: Tensor, noise: Tensor | None = None) -> Tensor:
        """Add the noise, in training mode. `noise` replaces a fresh standard normal draw."""
        if not self.training:
            return slots
        return slots + self.alpha * (torch.randn_like(slots) if noise is None else noise)

    def penalty(self, slots: Tensor) -> Tensor:
        """Return λ·‖H‖² as a mean over the rows, to add to the loss."""
        return self.weight * squared_norm(slots).mean()

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, weight={self.weight}"


class SlotEncoders(nn.ModuleList):
    """A g with one network for each slot. Each reads the whole input, and they share no weights."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([encoder(x) for encoder in self], 1)


class SlotHeads(nn.ModuleList):
    """An f with one network for each factor, which reads that factor's slot alone."""

    def forward(self, slots: Tensor) -> list[Tensor]:
        if slots.ndim < 3 or slots.shape[1] < len(self):
            raise ValueError(f"f reads {len(self)} slot(s), and g gives shape {(*slots.shape,)}.")
        return [head(slots[:, k]) for k, head in enumerate(self)]


def factor_cross_entropy(logits: Sequence[Tensor], labels: Tensor) -> Tensor:
    """(rows,): the sum of each factor's cross-entropy. `labels` is (rows, factors)."""
    if labels.shape[1:] != (len(logits),):
        raise ValueError(f"f predicts {len(logits)} factor(s), and y has shape {(*labels.shape,)}.")
    per_factor = [cross_entropy(z, labels[:, k], reduction="none") for k, z in enumerate(logits)]
    return torch.stack(per_factor).sum(0)


class SlotModel(nn.Module):
    """The paper's model, from any modules. Train it on `loss`, then call `remember` and `predict`.

    Parameters
    ----------
    g : Module or list of Module
        The encoder, from inputs to slots of shape (rows, slots, slot_size). In a list, each module
        gives one slot, of shape (rows, slot_size).
    h : Module or None
        The decoder, from slots to inputs. Its structure, such as a sum of one part for each slot,
        is what keeps the slots apart. None leaves out the reconstruction and the search.
    f : Module or list of Module
        The predictor, from slots to a list of (rows, levels) logits, or to a tensor of shape
        (rows, factors, levels). In a list, module k reads slot k alone, as in the paper.
    regularizer : EntropyRegularizer, default=None
        None means `EntropyRegularizer(alpha=0.3, weight=0.02)`.
    reconstruction_weight : float, default=1.0
        The weight of ‖h(H) − X‖², in the loss and in the search.
    prediction_weight : float, default=1.0
        The weight of the cross-entropy.

    Attributes
    ----------
    memory : Tensor of shape (kept, slots, slot_size)
        What `remember` stored. It is part of the state dict.

    Examples
    --------
    >>> import torch
    >>> from recombo.nn import SlotModel
    >>> from torch import nn
    >>> g, f = [nn.Linear(6, 4), nn.Linear(6, 4)], [nn.Linear(4, 3), nn.Linear(4, 5)]
    >>> model = SlotModel(g, nn.Sequential(nn.Flatten(), nn.Linear(8, 6)), f)
    >>> x, y = torch.randn(10, 6), torch.randint(3, (10, 2))
    >>> model.loss(x, y).backward()
    >>> model.remember(x)
    >>> model.predict(x).shape
    torch.Size([10, 2])
    """

    memory: Tensor

    def __init__(
        self,
        g: nn.Module | Sequence[nn.Module],
        h: nn.Module | None,
        f: nn.Module | Sequence[nn.Module],
        regularizer: EntropyRegularizer | None = None,
        *,
        reconstruction_weight: float = 1.0,
        prediction_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.g: Any = SlotEncoders(g) if _is_list(g) else g
        self.f: Any = SlotHeads(f) if _is_list(f) else f
        self.h: Any = h
        self.regularizer = regularizer or EntropyRegularizer(alpha=0.3, weight=0.02)
        self.reconstruction_weight = reconstruction_weight
        self.prediction_weight = prediction_weight
        self.register_buffer("memory", torch.zeros(0))
        self.register_load_state_dict_pre_hook(_resize_memory)

    def forward(self, x: Tensor, y: Tensor | None = None) -> Any:
        """Return f(g(x)) as a list of logits or, given `y`, the `loss`, as DDP needs."""
        return self.logits(self.g(x)) if y is None else self.loss(x, y)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """Return c·CE(f(EntReg(H)), Y) + λ·‖H‖² + w·‖h(EntReg(H)) − X‖², where H = g(X).

        `y` holds level indices, of shape (rows, factors). The loss is a mean over the rows.
        """
        return torch.stack([*self._loss_terms(x, y, self.g(x)).values()]).sum()

    def _loss_terms(
        self, x: Tensor, y: Tensor, slots: Tensor, noise: Tensor | None = None
    ) -> dict[str, Tensor]:
        noisy = self.regularizer(slots, noise)
        terms = self._supervised_terms(slots, noisy, y)
        if self.h is not None:
            # If x is a trained encoder's output, it must not be simplified to suit h.
            errors = self._reconstruction_error(noisy, x.detach())
            terms["reconstruction"] = self.reconstruction_weight * errors.mean()
        return terms

    def _supervised_terms(self, slots: Tensor, noisy: Tensor, y: Tensor) -> dict[str, Tensor]:
        losses = factor_cross_entropy(self.logits(noisy), y[:, None] if y.ndim == 1 else y)
        prediction = self.prediction_weight * losses.mean()
        return {"prediction": prediction, "norm": self.regularizer.penalty(slots)}

    def _reconstruction_error(self, slots: Tensor, x: Tensor) -> Tensor:
        return reconstruction_error(self.h(slots), x)

    def logits(self, slots: Tensor) -> list[Tensor]:
        """Return f(slots) as a list, with (rows, levels) logits for each factor."""
        logits = self.f(slots)
        if isinstance(logits, Tensor):
            return [logits] if logits.ndim == 2 else list(logits.unbind(1))
        return list(logits)

    @torch.no_grad()
    def remember(self, x: Tensor) -> None:
        """Store the slots of some training rows, about a thousand, as the search's memory."""
        with evaluating(self):
            self.memory = self.g(x)

    @torch.no_grad()
    def search(self, x: Tensor, steps: int = 25, **options: float) -> SearchResult:
        """Run `latent_search` from g(x), with the memory and the weights of the loss.

        `options` are further arguments of `latent_search`, such as `learning_rate`.
        """
        if self.h is None:
            raise ValueError("This model has no decoder h, so it cannot search.")
        weights = {
            "memory_weight": self.regularizer.weight,
            "reconstruction_weight": self.reconstruction_weight,
        }
        memory = self.memory if len(self.memory) else None
        with evaluating(self):
            return latent_search(self.h, x, self.g(x), memory, steps, **(weights | options))

    @torch.no_grad()
    def predict(self, x: Tensor, steps: int | None = None, **options: float) -> Tensor:
        """Return the (rows, factors) level indices that f reads after `steps` steps of `search`.

        By default it takes 25 once `remember` has been called, and none before: without a memory,
        a search may leave the region of slots on which f was trained.
        """
        if steps is None:
            steps = 25 if len(self.memory) and self.h is not None else 0
        with evaluating(self):
            slots = self.search(x, steps, **options).slots if steps else self.g(x)
            return torch.stack([logits.argmax(1) for logits in self.logits(slots)], 1)


def _is_list(modules: Any) -> TypeGuard[Sequence[nn.Module]]:
    return isinstance(modules, list | tuple) or type(modules) is nn.ModuleList


def _resize_memory(model: SlotModel, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Lets a new model load a state dict whose memory has been filled."""
    if (stored := state.get(f"{prefix}memory")) is not None:
        model.memory = model.memory.new_zeros(stored.shape)
