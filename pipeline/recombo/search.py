"""Latent search: start at H = g(X), and move H until h(H) explains X."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from recombo.models.entropy import squared_norm
from recombo.models.predictors import squared_distances
from recombo.models.slot_model import SlotModel

# Rows go through in chunks of one fixed size, whoever runs them, so that the rounding and
# hence the answers do not depend on the number of actors.
CHUNK_ROWS = 250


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

    def __str__(self) -> str:
        term = (
            "" if self.objective == "reconstruction" else f", {self.objective} × {self.weight:.3g}"
        )
        stride = f", stride {self.stride:g}" * (self.stride != 1)
        return f"{self.steps} search steps{term}{stride}" if self.steps else "no search"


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


def search_objective(
    model: SlotModel, slots: Tensor, inputs: Tensor, spec: SearchSpec, bf16: bool = False
) -> Tensor:
    assert model.h is not None
    with torch.autocast(slots.device.type, torch.bfloat16, enabled=bf16):
        value = spec.reconstruction_weight * model.h.error(slots, inputs)
    if spec.objective == "memory":
        return value + spec.weight * memory_term(slots, model.memory)
    if spec.objective == "prior":
        return value + spec.weight * prior_term(model.f(slots))
    return value


def _descend(
    model: SlotModel, start: Tensor, inputs: Tensor, spec: SearchSpec, bf16: bool
) -> Iterator[Tensor]:
    """Yields the slots after each step of Adam, without end."""
    slots = start.clone().requires_grad_()
    mean, square = torch.zeros_like(slots), torch.zeros_like(slots)
    for step in count(1):
        with torch.enable_grad():
            # A sum, not a mean: a row's gradient must not depend on its batch mates.
            total = search_objective(model, slots, inputs, spec, bf16).sum()
            (gradient,) = torch.autograd.grad(total, slots)
        # Written out, because importing torch.optim's machinery costs an actor seconds.
        mean.lerp_(gradient, 0.1)
        square.lerp_(gradient.square(), 0.001)
        spread = (square / (1 - 0.999**step)).sqrt() + 1e-8
        slots.data.addcdiv_(mean, spread, value=-spec.learning_rate / (1 - 0.9**step))
        yield slots.detach()


def latent_search(
    model: SlotModel, inputs: Tensor, specs: Sequence[SearchSpec], bf16: bool = False
) -> list[Tensor]:
    """The slots that each spec ends at. Specs that differ only in steps and stride share a path."""
    start = model.g(inputs).detach()
    paths = defaultdict(list)
    for spec in specs:
        paths[replace(spec, steps=0, stride=1.0)].append(spec)
    ends = {}
    for shared, own in paths.items():
        path, slots, step = _descend(model, start, inputs, shared, bf16), start, 0
        for spec in sorted(own, key=lambda spec: spec.steps):
            while step < spec.steps:
                slots, step = next(path), step + 1
            ends[spec] = start.lerp(slots, spec.stride)
    return [ends[spec] for spec in specs]


@dataclass(frozen=True)
class Answers:
    """Level indices and their probabilities, each of shape (specs, rows, factors)."""

    labels: np.ndarray
    confidence: np.ndarray

    @staticmethod
    def joined(chunks: Sequence["Answers"]) -> "Answers":
        return Answers(
            np.concatenate([chunk.labels for chunk in chunks], 1),
            np.concatenate([chunk.confidence for chunk in chunks], 1),
        )


def chunks_of(stored: np.ndarray) -> list[np.ndarray]:
    """At least one chunk, even of no rows."""
    return [stored[at : at + CHUNK_ROWS] for at in range(0, max(len(stored), 1), CHUNK_ROWS)]


def predict(
    model: SlotModel,
    stored: np.ndarray,
    specs: Sequence[SearchSpec] = (SearchSpec(),),
    bf16: bool = False,
) -> Answers:
    """f(H) after the search. Each factor is predicted on its own, with no combination masked."""
    if not len(stored):
        shape = (len(specs), 0, model.spec.slots)
        return Answers(np.zeros(shape, np.int64), np.zeros(shape, np.float32))
    answers = []
    for chunk in chunks_of(stored):
        ends = latent_search(model, model.scaled(chunk), specs, bf16)
        best = [[z.softmax(1).max(1) for z in model.f(slots)] for slots in ends]
        labels = torch.stack([torch.stack([top.indices for top in end], 1) for end in best])
        confidence = torch.stack([torch.stack([top.values for top in end], 1) for end in best])
        answers.append(Answers(labels.cpu().numpy(), confidence.cpu().numpy()))
    return Answers.joined(answers)


def wants_bf16(precision: str, device: torch.device) -> bool:
    """`auto` takes bf16 only where it is native. Emulated, it is slower than fp32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, probe, bool)() for probe in probes)
