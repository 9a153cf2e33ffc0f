"""From a user's inputs to rows before any projection: stored inputs, or an encoder's layers."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.dataset import Inputs
from recombo.data.lazy import AnyRows, blocks, collect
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
        bundle = self._bundle
        inputs = convert_inputs(given, bundle.schema.input, self._reads_paths)
        if bundle.encoder is None or bundle.projection is None:
            return inputs, inputs.stored
        layers = bundle.projection.view.layers
        if inputs.originals is None:
            return inputs, self._store_beside(given).rows(inputs.ids, layers)
        found = map(self._encoder, chunked(bundle.encoder, inputs.originals))
        return inputs, collect(np.hstack([as_stored(own[n]) for n in layers]) for own in found)

    def _store_beside(self, given: Any) -> FeatureStore:
        """A split's file has only small copies, but its study has their features."""
        for study in Path(given).absolute().parents if isinstance(given, str | os.PathLike) else ():
            store = FeatureStore(study / "outputs/embed")
            if (store.folder / DESCRIPTION).is_file() and store.encoder == self._bundle.encoder:
                return store
        raise RecomboError(
            f"This model reads its inputs through {self._bundle.encoder}, and these were "
            "converted already. Give it the raw files, or a split that lies in its study."
        )


def chunks_of(rows: AnyRows) -> Iterator[np.ndarray]:
    return blocks(rows, _CHUNK_ROWS)
