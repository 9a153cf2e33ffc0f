"""NumPy and HDF5 files. Nothing is ever unpickled, and an array is read only if it is used."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recombo.core.errors import RecomboError, damage_explained
from recombo.data import lazy
from recombo.data.lazy import AnyRows, LazyRows
from recombo.data.limits import check_room
from recombo.data.readers.cells import cells_of
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table import Table, folded, listed, matching

HDF5_SUFFIXES = {".h5", ".hdf5", ".hdf", ".h5ad"}
ARRAY_SUFFIXES = {".npy", ".npz", *HDF5_SUFFIXES}
_INPUT_NAMES = ("imgs", "images", "x", "inputs", "features", "data", "embeddings")
_LABEL_NAMES = ("labels", "y", "factors", "targets")
_DSPRITES = ("color", "shape", "scale", "orientation", "posX", "posY")
_SHAPES3D = ("floor_hue", "wall_hue", "object_hue", "scale", "shape", "orientation")


@dataclass(frozen=True)
class _Stored:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], AnyRows]


def open_arrays(path: Path, request: Request, factors: Sequence[str]) -> Source:
    with damage_explained(path, "array file"):
        arrays = _contents(path)
        name = _input_name(arrays, request, path)
        rows = arrays[name].shape[0] if arrays[name].shape else 0
        table = _label_table(_beside(name, arrays), rows, request, factors, str(path))
        require_numbers(array := arrays[name].read(), f"{path}: {name}")
        return Source(str(path), table, array, reading={"array": name})


def read_label_arrays(
    path: Path, rows: int, request: Request, factors: Sequence[str]
) -> Table | None:
    with damage_explained(path, "array file"):
        arrays = {"y" if name == "x" else name: own for name, own in _contents(path).items()}
        return _label_table(arrays, rows, request, factors, str(path))


def require_numbers(array: AnyRows, name: str) -> None:
    if array.dtype.kind not in "biuf" or not array.shape or not math.prod(array.shape):
        raise RecomboError(
            f"{name} should hold rows of numbers, but is {array.dtype} {array.shape}."
        )


def sliced_rows(matrix: Any, name: object) -> LazyRows:
    """Of anything that gives a slice of its rows: an HDF5 data set, or a sparse matrix."""

    def read(rows: np.ndarray) -> np.ndarray:
        with damage_explained(name, "array"):
            block = matrix[int(rows.min()) : int(rows.max()) + 1][rows - rows.min()]
            return np.asarray(block.toarray() if hasattr(block, "toarray") else block)

    shape = tuple(map(int, matrix.shape))
    return LazyRows(read, np.arange(shape[0]), shape[1:], matrix.dtype)


def _contents(path: Path) -> dict[str, _Stored]:
    if path.suffix.lower() in HDF5_SUFFIXES:
        import h5py

        file, names = h5py.File(path, "r"), list[str]()
        file.visit(names.append)
        sets = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
        return {
            n: _Stored(s.shape or (), s.dtype, partial(_from_hdf5, s, path))
            for n, s in sets.items()
        }
    if path.suffix.lower() == ".npy":
        with path.open("rb") as stream:
            return {"x": _described(stream, path, None)}
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.namelist() if entry.endswith(".npy")]
        return {e.removesuffix(".npy"): _described(archive.open(e), path, e) for e in entries}


def _from_hdf5(dataset: Any, path: Path) -> AnyRows:
    check_room(dataset.nbytes, path)
    return sliced_rows(dataset, path) if dataset.nbytes > lazy.SPILL_BYTES else dataset[()]


def _described(stream: Any, path: Path, entry: str | None) -> _Stored:
    formats = np.lib.format
    is_first = formats.read_magic(stream)[0] == 1
    shape, _, dtype = (
        formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
    )(stream)

    def read() -> np.ndarray:
        if dtype.hasobject:
            raise RecomboError(
                f"{path}: {entry or 'it'} holds pickled Python objects, which recombo never loads. "
                "Save it as numbers, or as text with .astype(str)."
            )
        check_room(size := math.prod(shape) * dtype.itemsize, path)
        is_large = size > lazy.SPILL_BYTES
        if entry is None:
            return np.asarray(np.load(path, "r" if is_large else None))
        with zipfile.ZipFile(path) as archive, archive.open(entry) as packed:
            if not is_large:
                return formats.read_array(packed)
            # The mapping outlives its temporary file.
            with tempfile.NamedTemporaryFile() as copy:
                shutil.copyfileobj(packed, copy)
                copy.flush()
                return np.asarray(np.load(copy.name, "r"))

    return _Stored(shape, dtype, read)


def _leaf(name: str) -> str:
    return name.rpartition("/")[2]


def _input_name(arrays: dict[str, _Stored], request: Request, path: Path) -> str:
    names = [name for name, array in arrays.items() if len(array.shape) > 1]
    if len(arrays) == 1:
        names = list(arrays)
    elif request.features and not request.is_new:
        names = matching(names, request.features, path)
    elif known := [name for name in names if name in (request.features or ())]:
        names = known
    elif len(names) > 1:
        others = [name for name in names if _leaf(name).lower() not in _LABEL_NAMES]
        names = [name for name in names if _leaf(name).lower() in _INPUT_NAMES] or others
    if len(names) != 1:
        mend = "Call it x." if request.is_new else "Name it in data.features, or call it x."
        raise RecomboError(
            f"{path} should hold one array of inputs, with a row on its first axis, but has "
            f"{listed(names) or 'none'}. {mend}"
        )
    return names[0]


def _beside(name: str, arrays: dict[str, _Stored]) -> dict[str, _Stored]:
    """Those that may label the inputs `name`, nearest first. train/kind does not label test/x."""
    own = set(name.split("/"))
    rivals = {part for n in arrays if _leaf(n) == _leaf(name) for part in n.split("/")} - own
    names = [n for n in arrays if n != name and rivals.isdisjoint(n.split("/"))]
    return {n: arrays[n] for n in sorted(names, key=lambda n: -len(own & set(n.split("/"))))}


def _label_table(
    arrays: dict[str, _Stored], rows: int, request: Request, factors: Sequence[str], name: str
) -> Table | None:
    """Each flat array is a column. A matrix of labels takes its layout's names, or the factors'."""
    wanted = {"id", *map(folded, request.columns)}
    columns: dict[str, Any] = {}
    for key, stored in arrays.items():
        titles = _column_titles(key, stored, factors)
        is_wanted = not wanted.isdisjoint(map(folded, titles))
        is_pickled_id = stored.dtype.hasobject and name.endswith("npz") and titles == ["id"]
        if is_wanted and not is_pickled_id and stored.shape[:1] == (rows,):
            array = np.asarray(stored.read())
            array = array.round(4) if titles is _SHAPES3D else array
            for at, title in enumerate(titles):
                own = array[title] if array.dtype.names else array.reshape(rows, -1)[:, at]
                columns.setdefault(title, column_of(own))
        elif is_wanted and stored.dtype.hasobject and not is_pickled_id:
            # This refuses a pickle by name, where the column would only seem to be missing.
            stored.read()
    reading = {"encoding": request.encoding} if request.encoding else {}
    return Table.of(name, columns, reading=reading) if columns else None


def _column_titles(key: str, stored: _Stored, factors: Sequence[str]) -> Sequence[str]:
    width = math.prod(stored.shape[1:])
    if stored.dtype.names or width == 1:
        return stored.dtype.names or [_leaf(key)]
    if key in ("latents_classes", "latents/classes") and width == 6:
        return _DSPRITES
    if key == "labels" and width == 6 and factors and set(factors) <= set(_SHAPES3D):
        return _SHAPES3D
    return factors if _leaf(key).lower() in _LABEL_NAMES and width == len(factors) else ()


def column_of(values: np.ndarray) -> pa.Array:
    if values.dtype.kind in "biuf" and values.ndim == 1 and values.itemsize <= 8:
        return pa.array(values.astype(values.dtype.newbyteorder("=")))
    return cells_of(values.tolist())
