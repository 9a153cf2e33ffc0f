"""From a user's inputs to rows before any projection: stored inputs, or an encoder's layers."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from warnings import warn

import numpy as np
import torch

from recombo.bundle import Bundle
from recombo.core.errors import RecomboError
from recombo.core.precision import wants_bf16
from recombo.data.dataset import Inputs
from recombo.data.lazy import AnyRows, blocks, collect
from recombo.data.loading.new_inputs import convert_inputs
from recombo.data.pretrained.base import Encoder
from recombo.data.pretrained.store import DESCRIPTION_FILE, FeatureStore, to_float16
from recombo.execution.embedding import load_encoder, split_into_chunks
from recombo.imagining.sampler import imagined_feature_spec

_CHUNK_ROWS = 1000


class RowReader:
    """Converts inputs as a model's training rows were converted, through its encoder if any."""

    def __init__(self, bundle: Bundle, reads_paths: bool = True) -> None:
        self._bundle = bundle
        self._reads_paths = reads_paths

    @cached_property
    def _encoder(self) -> Encoder:
        spec = self._bundle.encoder
        assert spec is not None
        if spec.options["precision"] == "bf16" and not wants_bf16("auto", torch.device("cpu")):
            warn(
                "This model's encoder computes in bf16, as it did in training. This CPU has to "
                "emulate bf16, which is several times slower. To avoid that, train the model with "
                "embed.precision: fp32.",
                stacklevel=2,
            )
        return load_encoder(spec, "cpu")

    def __call__(self, source: Any) -> tuple[Inputs, AnyRows]:
        """The converted inputs with their ids, and the rows that the projection reads."""
        bundle = self._bundle
        try:
            inputs = convert_inputs(source, bundle.schema.input, self._reads_paths)
        except RecomboError:
            if features := self._imagined_features(source):
                return features, features.stored
            raise
        for note in inputs.notes:
            warn(note, stacklevel=3)
        if bundle.encoder is None or bundle.projection is None:
            return inputs, inputs.stored
        layers = bundle.projection.view.layers
        if inputs.originals is None:
            return inputs, self._features_of_split(source).rows(inputs.ids, layers)
        chunks = map(self._encoder, split_into_chunks(bundle.encoder, inputs.originals))
        return inputs, collect(
            np.hstack([to_float16(c[layer]) for layer in layers]) for c in chunks
        )

    def _imagined_features(self, source: Any) -> Inputs | None:
        """Reads the features that `imagine` gives in place of photos, recordings or texts."""
        if spec := imagined_feature_spec(self._bundle):
            with suppress(RecomboError):
                return convert_inputs(source, spec, self._reads_paths)
        return None

    def _features_of_split(self, source: Any) -> FeatureStore:
        """A split's file has only small copies of the inputs, but its study has their features."""
        parents = Path(source).absolute().parents if isinstance(source, str | os.PathLike) else ()
        for folder in parents:
            store = FeatureStore(folder / "outputs/embed")
            if (
                store.folder / DESCRIPTION_FILE
            ).is_file() and store.encoder == self._bundle.encoder:
                return store
        raise RecomboError(
            f"This model reads its inputs through {self._bundle.encoder}, and these were "
            "converted already. Give it the raw files, or a split that lies in its study."
        )


def chunks_of(rows: AnyRows) -> Iterator[np.ndarray]:
    return blocks(rows, _CHUNK_ROWS)


def chunks_with_masks(rows: AnyRows, mask: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each chunk of rows with its part of `mask`."""
    return zip(chunks_of(rows), chunks_of(mask), strict=True)
