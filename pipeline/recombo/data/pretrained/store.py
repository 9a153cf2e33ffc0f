"""Write and read the output of the `embed` stage: pretrained features, indexed by row id."""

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
from recombo.core.progress import Progress, no_progress
from recombo.data.lazy import LazyRows
from recombo.data.pretrained.weights import EncoderSpec

DESCRIPTION_FILE = "encoder.json"
_IDS_FILE = "ids.parquet"
_MAX_FLOAT16 = float(np.finfo(np.float16).max)


def to_float16(features: np.ndarray) -> np.ndarray:
    """Cast features to finite float16. Prediction does so too, to round as training did."""
    return np.nan_to_num(features).clip(-_MAX_FLOAT16, _MAX_FLOAT16).astype(np.float16)


def write_features(
    folder: Path,
    ids: Sequence[str],
    chunks: Iterable[dict[str, np.ndarray]],
    progress: Progress = no_progress,
) -> list[str]:
    """Write one .npy file of shape (ids, features) per layer, and return the layer names."""
    folder.mkdir(exist_ok=True)
    pq.write_table(pa.table({"id": pa.array(ids, pa.string())}), folder / _IDS_FILE)
    memmaps: dict[str, Any] = {}
    start = 0
    for chunk in chunks:
        for layer, features in chunk.items():
            if layer not in memmaps:
                shape = (len(ids), features.shape[1])
                path = folder / f"{layer}.npy"
                memmaps[layer] = np.lib.format.open_memmap(path, "w+", np.float16, shape)
            memmaps[layer][start : start + len(features)] = to_float16(features)
        start += len(features)
        progress(start, len(ids))
    for memmap in memmaps.values():
        memmap.flush()
    return list(memmaps)


@dataclass(frozen=True)
class FeatureStore:
    """Memory-mapped access to a folder written by `write_features`."""

    folder: Path

    @cached_property
    def description(self) -> dict[str, Any]:
        """The contents of encoder.json."""
        return dict(read_json(self.folder / DESCRIPTION_FILE))

    @property
    def encoder(self) -> EncoderSpec | None:
        fields = self.description["encoder"]
        return EncoderSpec(**fields).found_near(self.folder) if fields else None

    @property
    def layers(self) -> list[str]:
        return list(self.description["layers"])

    @cached_property
    def _ids(self) -> pa.Array:
        return pq.read_table(self.folder / _IDS_FILE)["id"].combine_chunks()

    def rows(self, ids: Sequence[str] | np.ndarray, layers: Sequence[str]) -> LazyRows:
        """Return the features of `layers`, concatenated: float16 (len(ids), total features)."""
        indices = pc.index_in(pa.array(ids, pa.string()), self._ids)
        if indices.null_count:
            raise RecomboError(
                f"{self.folder} lacks features for some of these rows. Run `recombo run`."
            )
        memmaps = [np.load(self.folder / f"{layer}.npy", "r") for layer in layers]
        return LazyRows(
            lambda rows: np.hstack([memmap[rows] for memmap in memmaps]),
            indices.to_numpy(),
            (sum(memmap.shape[1] for memmap in memmaps),),
            np.dtype(np.float16),
        )
