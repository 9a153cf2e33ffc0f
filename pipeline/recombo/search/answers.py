"""Predicts from stored inputs in chunks, so that memory use does not grow with the rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from recombo.core.errors import RecomboError
from recombo.core.precision import wants_bf16, without_tf32
from recombo.data.lazy import AnyRows, blocks
from recombo.models.build import Model, frozen
from recombo.models.network import Weights
from recombo.models.sequence import SequenceModel
from recombo.models.spec import ModelSpec
from recombo.search.kernels import kernel_for
from recombo.search.latent import latent_search, static_descents_for
from recombo.search.objective import SearchSpec

# Chunks have a fixed size, so that rounding, and hence predictions, do not depend on the number of
# actors. On a CPU a chunk fits the cache. On a GPU it is as large as memory comfortably allows.
CHUNK_ROWS = 250
_MAX_GPU_CHUNK_VALUES = 1 << 24
_MAX_GPU_CHUNK_ROWS = 1 << 14
NO_SEARCH = (SearchSpec(),)


@dataclass(frozen=True)
class SearchPredictions:
    """Predictions after a search. The first two axes of every array are (specs, rows)."""

    # Level indices, pixels or tokens.
    outputs: np.ndarray
    # The probability of each predicted level, or of a whole predicted sequence.
    confidence: np.ndarray
    # The number of search steps taken.
    steps: np.ndarray
    # ‖h(H) − X‖² at the search's last iterate. Zero unless `with_errors` was set.
    errors: np.ndarray
    # The slots H that f predicted from.
    slots: np.ndarray

    @staticmethod
    def concatenate(chunks: Sequence["SearchPredictions"]) -> "SearchPredictions":
        """Concatenates chunks along the axis of rows."""
        fields = zip(*(vars(chunk).values() for chunk in chunks), strict=True)
        return SearchPredictions(*(np.concatenate(arrays, axis=1) for arrays in fields))

    @property
    def has_diverged(self) -> np.ndarray:
        """For each spec, whether any row has a NaN or an infinite value."""
        diverged = np.zeros(len(self.slots), bool)
        for array in (self.slots, self.confidence, self.errors):
            diverged |= [not np.isfinite(spec_values).all() for spec_values in array]
        return diverged


class Searcher(Protocol):
    """Runs a model and its latent search, in this process or on Ray actors."""

    def __call__(
        self,
        stored: AnyRows,
        specs: Sequence[SearchSpec] = ...,
        with_errors: bool = ...,
        may_diverge: bool = ...,
    ) -> SearchPredictions:
        """Predicts the unscaled rows `stored`, once for each spec.

        Divergence raises an error, unless `may_diverge` leaves the caller to check `has_diverged`.
        """


def chunks_of(stored: AnyRows, on_gpu: bool = False) -> Iterator[np.ndarray]:
    """Splits the rows into chunks. An empty input gives one empty chunk."""
    rows = CHUNK_ROWS
    if on_gpu:
        rows_that_fit = _MAX_GPU_CHUNK_VALUES // math.prod(stored.shape[1:])
        rows = max(min(rows_that_fit, _MAX_GPU_CHUNK_ROWS), CHUNK_ROWS)
    return blocks(stored, rows) if len(stored) else iter([np.asarray(stored)])


class LocalSearcher:
    """A `Searcher` in this process. It predicts each factor separately and masks no combination."""

    def __init__(self, model: Model, bf16: bool = False) -> None:
        self._model = model
        self._kernel = None if isinstance(model, SequenceModel) else kernel_for(model, bf16)
        self.static_descents = static_descents_for(self._kernel) if self._kernel else None

    @without_tf32()
    def __call__(
        self,
        stored: AnyRows,
        specs: Sequence[SearchSpec] = NO_SEARCH,
        with_errors: bool = False,
        may_diverge: bool = False,
    ) -> SearchPredictions:
        if not len(stored):
            # Predict one dummy row, to get empty arrays of the right shapes.
            dummy_row = np.ones((1, *stored.shape[1:]), stored.dtype)
            dummy = self(dummy_row, specs, with_errors, may_diverge=True)
            return SearchPredictions(*(array[:, :0] for array in vars(dummy).values()))
        results = []
        for chunk in chunks_of(stored, on_gpu=self._model.device.type != "cpu"):
            with torch.no_grad():
                tensors = self._predict(self._model.preprocess(chunk), specs, with_errors)
            shape = (len(specs), len(chunk))
            result = SearchPredictions(
                *(tensor.unflatten(0, shape).cpu().numpy() for tensor in tensors)
            )
            if not may_diverge:
                _check_divergence(result, specs)
            results.append(result)
        return SearchPredictions.concatenate(results)

    def _predict(
        self, inputs: Tensor, specs: Sequence[SearchSpec], with_errors: bool
    ) -> list[Tensor]:
        """The fields of `SearchPredictions` in order, each with a first axis of specs × rows."""
        model = self._model
        zeros = torch.zeros(len(specs) * len(inputs))
        if isinstance(model, SequenceModel):
            # There is no search, so every spec gives the same output.
            tokens, confidence, _ = model.decode(inputs)
            outputs = tokens.int().repeat(len(specs), 1)
            return [outputs, confidence.repeat(len(specs), 1), zeros.int(), zeros, zeros]
        assert self._kernel is not None
        results = latent_search(self._kernel, inputs, specs, self.static_descents)
        errors = zeros
        if with_errors and model.h is not None:
            errors = torch.cat([model.h.error(result.iterate, inputs) for result in results])
        slots = torch.cat([result.slots for result in results])
        steps = torch.cat([result.steps for result in results]).int()
        outputs, confidence = model.predict(slots)
        return [outputs, confidence, steps, errors, slots]


def _check_divergence(result: SearchPredictions, specs: Sequence[SearchSpec]) -> None:
    for spec, has_diverged in zip(specs, result.has_diverged, strict=True):
        if has_diverged and spec.steps:
            raise RecomboError(
                f"The search diverged ({spec}): its slots are NaN or infinite. Lower "
                f"search.learning_rate (now {spec.learning_rate:g}) or search.weight."
            )


def local_searcher(spec: ModelSpec, weights: Weights, precision: str, device: str) -> LocalSearcher:
    """Builds a `LocalSearcher` from stored weights."""
    model = frozen(spec, weights).to(device)
    return LocalSearcher(model, wants_bf16(precision, torch.device(device)))
