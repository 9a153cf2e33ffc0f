"""From stored inputs to answers, a chunk at a time, so that memory is flat in the rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from recombo.core.errors import RecomboError
from recombo.data.lazy import AnyRows, blocks
from recombo.models.build import Model, frozen
from recombo.models.network import Weights
from recombo.models.precision import wants_bf16, without_tf32
from recombo.models.sequence import SequenceModel
from recombo.models.spec import ModelSpec
from recombo.search.kernels import kernel_for
from recombo.search.latent import latent_search
from recombo.search.objective import SearchSpec
from recombo.search.static import static_descents_for

# Rows go through in chunks of one fixed size, whoever runs them, so that the rounding and
# hence the answers do not depend on the number of actors. A CPU's chunk fits its cache. A GPU's is
# as large as its memory comfortably allows.
CHUNK_ROWS = 250
_GPU_CHUNK_VALUES, _MOST_GPU_ROWS = 1 << 24, 1 << 14
NO_SEARCH = (SearchSpec(),)


@dataclass(frozen=True)
class Answers:
    """Each has an entry for every spec and row."""

    # Level indices, pixels or tokens.
    outputs: np.ndarray
    confidence: np.ndarray
    steps: np.ndarray
    # ‖h(H) − X‖² at the search's last iterate, if it was asked for.
    errors: np.ndarray
    # Where it ended.
    slots: np.ndarray

    @staticmethod
    def joined(chunks: Sequence["Answers"]) -> "Answers":
        columns = zip(*(vars(chunk).values() for chunk in chunks), strict=True)
        return Answers(*(np.concatenate(column, 1) for column in columns))

    @property
    def has_diverged(self) -> np.ndarray:
        """For each spec, whether it lost any row."""
        own = zip(self.slots, self.confidence, self.errors, strict=True)
        return np.array([not all(np.isfinite(values).all() for values in spec) for spec in own])


class Searcher(Protocol):
    def __call__(
        self,
        stored: AnyRows,
        specs: Sequence[SearchSpec] = ...,
        with_errors: bool = ...,
        may_diverge: bool = ...,
    ) -> Answers:
        """A search that diverges is an error, unless the caller looks at `has_diverged` itself."""


def chunks_of(stored: AnyRows, on_gpu: bool = False) -> Iterator[np.ndarray]:
    """At least one chunk, even of no rows."""
    fitting = min(_GPU_CHUNK_VALUES // math.prod(stored.shape[1:]), _MOST_GPU_ROWS)
    rows = max(fitting * on_gpu, CHUNK_ROWS)
    return blocks(stored, rows) if len(stored) else iter([np.asarray(stored)])


class LocalSearcher:
    """f(H) after the search. Each factor is predicted on its own, with no combination masked."""

    def __init__(self, model: Model, bf16: bool = False) -> None:
        self._model = model
        self._kernel = None if isinstance(model, SequenceModel) else kernel_for(model, bf16)
        self.static = static_descents_for(self._kernel) if self._kernel else None

    @without_tf32()
    def __call__(
        self,
        stored: AnyRows,
        specs: Sequence[SearchSpec] = NO_SEARCH,
        with_errors: bool = False,
        may_diverge: bool = False,
    ) -> Answers:
        if not len(stored):
            # One made-up row gives the shapes.
            shaped = self(np.ones((1, *stored.shape[1:]), stored.dtype), specs, with_errors, True)
            return Answers(*(column[:, :0] for column in vars(shaped).values()))
        found = []
        for chunk in chunks_of(stored, self._model.device.type != "cpu"):
            with torch.no_grad():
                columns = self._answer(self._model.scaled(chunk), specs, with_errors)
            found.append(
                Answers(*(c.unflatten(0, (len(specs), len(chunk))).cpu().numpy() for c in columns))
            )
            if not may_diverge:
                _refuse_divergence(found[-1], specs)
        return Answers.joined(found)

    def _answer(
        self, inputs: Tensor, specs: Sequence[SearchSpec], with_errors: bool
    ) -> list[Tensor]:
        model, nothing = self._model, torch.zeros(len(specs) * len(inputs))
        if isinstance(model, SequenceModel):
            tokens, confidence, _ = model.decode(inputs)
            same = [own.repeat(len(specs), 1) for own in (tokens.int(), confidence)]
            return [*same, nothing.int(), nothing, nothing]
        assert self._kernel is not None
        ends = latent_search(self._kernel, inputs, specs, self.static)
        errors = nothing
        if with_errors and model.h is not None:
            errors = torch.cat([model.h.error(end.iterate, inputs) for end in ends])
        slots = torch.cat([end.slots for end in ends])
        return [*model.answer(slots), torch.cat([end.steps for end in ends]).int(), errors, slots]


def _refuse_divergence(found: Answers, specs: Sequence[SearchSpec]) -> None:
    for spec, has_diverged in zip(specs, found.has_diverged, strict=True):
        if has_diverged and spec.steps:
            raise RecomboError(
                f"The search diverged ({spec}): its slots are no longer numbers. Lower "
                f"search.learning_rate (now {spec.learning_rate:g}) or search.weight."
            )


def local_searcher(spec: ModelSpec, weights: Weights, precision: str, device: str) -> LocalSearcher:
    model = frozen(spec, weights).to(device)
    return LocalSearcher(model, wants_bf16(precision, torch.device(device)))
