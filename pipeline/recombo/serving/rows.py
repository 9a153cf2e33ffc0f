"""From a user's inputs to the rows that a stored model's networks read."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.dataset import Inputs
from recombo.data.lazy import AnyRows, LazyRows, blocks, collect
from recombo.data.pretrained.base import Encoder
from recombo.data.pretrained.store import DESCRIPTION, FeatureStore, as_stored
from recombo.data.readers.new_inputs import convert_inputs
from recombo.experiment.embedding import chunked, load_encoder
from recombo.serving.bundle import Bundle

_CHUNK_ROWS = 1000


class RowReader:
    def __init__(self, bundle: Bundle, reads_paths: bool = True) -> None:
        self._bundle, self._reads_paths = bundle, reads_paths

    @cached_property
    def _encoder(self) -> Encoder:
        assert self._bundle.encoder is not None
        return load_encoder(self._bundle.encoder, "cpu")

    def __call__(self, given: Any) -> tuple[Inputs, AnyRows]:
        bundle, projection = self._bundle, self._bundle.projection
        inputs = convert_inputs(given, bundle.schema.input, self._reads_paths)
        if projection is None or not bundle.reads_features:
            return inputs, inputs.stored
        if bundle.encoder and inputs.originals is not None:
            layers = projection.view.layers
            found = map(self._encoder, chunked(bundle.encoder, inputs.originals))
            parts = (np.hstack([as_stored(own[layer]) for layer in layers]) for own in found)
            return inputs, collect(map(projection, parts))
        source = self._embedded_split(given, inputs) if bundle.encoder else inputs.stored
        shape, rows = (projection.width,), np.arange(len(source))
        return inputs, LazyRows(lambda at: projection(source[at]), rows, shape, np.dtype("f"))

    def _embedded_split(self, given: Any, inputs: Inputs) -> AnyRows:
        """A split's file has only small copies, but its study has their features."""
        assert self._bundle.projection is not None
        for study in Path(given).absolute().parents if isinstance(given, str | os.PathLike) else ():
            store = FeatureStore(study / "outputs/embed")
            if (store.folder / DESCRIPTION).is_file() and store.encoder == self._bundle.encoder:
                return store.rows(inputs.ids, self._bundle.projection.view.layers)
        raise RecomboError(
            f"This model reads its inputs through {self._bundle.encoder}, and these were "
            "converted already. Give it the raw files, or a split that lies in its study."
        )


def chunks_of(rows: AnyRows) -> Iterator[np.ndarray]:
    return blocks(rows, _CHUNK_ROWS)
