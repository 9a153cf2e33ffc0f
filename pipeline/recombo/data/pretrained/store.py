"""The features of every row of a study, by its id: the outputs of `embed`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recombo.core.errors import RecomboError
from recombo.core.files import read_json
from recombo.data.lazy import LazyRows
from recombo.data.pretrained.weights import EncoderSpec

DESCRIPTION, _IDS = "encoder.json", "ids.parquet"
_LARGEST = float(np.finfo(np.float16).max)


def as_stored(features: np.ndarray) -> np.ndarray:
    """Prediction rounds in the same way."""
    return np.nan_to_num(features).clip(-_LARGEST, _LARGEST).astype(np.float16)


def write_features(
    folder: Path, ids: Sequence[str], chunks: Iterable[dict[str, np.ndarray]]
) -> list[str]:
    """One array file for each layer. Returns the layers."""
    folder.mkdir(exist_ok=True)
    pq.write_table(pa.table({"id": pa.array(ids, pa.string())}), folder / _IDS)
    files: dict[str, Any] = {}
    done = 0
    for chunk in chunks:
        for layer, features in chunk.items():
            if layer not in files:
                shape = (len(ids), features.shape[1])
                path = folder / f"{layer}.npy"
                files[layer] = np.lib.format.open_memmap(path, "w+", np.float16, shape)
            files[layer][done : done + len(features)] = as_stored(features)
        done += len(features)
    for file in files.values():
        file.flush()
    return list(files)


@dataclass(frozen=True)
class FeatureStore:
    folder: Path

    @cached_property
    def description(self) -> dict[str, Any]:
        return dict(read_json(self.folder / DESCRIPTION))

    @property
    def encoder(self) -> EncoderSpec | None:
        stored = self.description["encoder"]
        return EncoderSpec(**stored) if stored else None

    @property
    def layers(self) -> list[str]:
        return list(self.description["layers"])

    @cached_property
    def _ids(self) -> pa.Array:
        return pq.read_table(self.folder / _IDS)["id"].combine_chunks()

    def rows(self, ids: Sequence[str] | np.ndarray, layers: Sequence[str]) -> LazyRows:
        """The layers' features side by side."""
        places = pc.index_in(pa.array(ids, pa.string()), self._ids)
        if places.null_count:
            raise RecomboError(f"{self.folder} is of other rows than these. Run `recombo run`.")
        files = [np.load(self.folder / f"{layer}.npy", "r") for layer in layers]
        return LazyRows(
            lambda rows: np.hstack([file[rows] for file in files]),
            places.to_numpy(),
            (sum(file.shape[1] for file in files),),
            np.dtype(np.float16),
        )
