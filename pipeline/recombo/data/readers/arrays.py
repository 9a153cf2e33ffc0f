"""Reads NumPy and HDF5 files. Nothing is unpickled, and an array is read only if it is used."""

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

from recombo.core.errors import RecomboError, wrap_parse_errors
from recombo.data import lazy
from recombo.data.lazy import AnyRows, LazyRows
from recombo.data.limits import check_disk_space
from recombo.data.readers.cells import to_arrow
from recombo.data.readers.source import Source
from recombo.data.readers.table import Request, Table, format_names, match_globs, normalize_name

HDF5_SUFFIXES = {".h5", ".hdf5", ".hdf", ".h5ad"}
ARRAY_SUFFIXES = {".npy", ".npz", *HDF5_SUFFIXES}
_INPUT_NAMES = ("imgs", "images", "x", "inputs", "features", "data", "embeddings")
_LABEL_NAMES = ("labels", "y", "factors", "targets")
_DSPRITES_FACTORS = ("color", "shape", "scale", "orientation", "posX", "posY")
_SHAPES3D_FACTORS = ("floor_hue", "wall_hue", "object_hue", "scale", "shape", "orientation")


@dataclass(frozen=True)
class _StoredArray:
    """An array in a file, whose values have not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], AnyRows]


def open_arrays(path: Path, request: Request, factors: Sequence[str]) -> Source:
    """Open the array of inputs in a file, with any label arrays that the file also holds."""
    with wrap_parse_errors(path, "array file"):
        arrays = _list_arrays(path)
        name = _select_input_array(arrays, request, path)
        n_rows = arrays[name].shape[0] if arrays[name].shape else 0
        candidates = _label_candidates(name, arrays)
        table = _read_label_table(candidates, n_rows, request, factors, str(path))
        inputs = arrays[name].read()
        require_numbers(inputs, f"{path}: {name}")
        return Source(str(path), table, inputs, reading={"array": name})


def read_label_arrays(
    path: Path, n_rows: int, request: Request, factors: Sequence[str]
) -> Table | None:
    """Read a separate array file of labels. Returns None if no array in it has `n_rows` labels."""
    with wrap_parse_errors(path, "array file"):
        # The only array of an .npy file is listed as "x", but here it holds labels.
        arrays = {"y" if name == "x" else name: array for name, array in _list_arrays(path).items()}
        return _read_label_table(arrays, n_rows, request, factors, str(path))


def require_numbers(array: AnyRows, name: str) -> None:
    """Raise an error unless the array is numeric, has at least one axis and is not empty."""
    if array.dtype.kind not in "biuf" or not array.shape or not math.prod(array.shape):
        raise RecomboError(
            f"{name} should hold rows of numbers, but is {array.dtype} {array.shape}."
        )


def to_lazy_rows(matrix: Any, name: object) -> LazyRows:
    """Wrap anything that supports row slices, such as an HDF5 dataset or a sparse matrix."""

    def read(rows: np.ndarray) -> np.ndarray:
        with wrap_parse_errors(name, "array"):
            block = matrix[int(rows.min()) : int(rows.max()) + 1][rows - rows.min()]
            return np.asarray(block.toarray() if hasattr(block, "toarray") else block)

    shape = tuple(map(int, matrix.shape))
    return LazyRows(read, np.arange(shape[0]), shape[1:], matrix.dtype)


def _list_arrays(path: Path) -> dict[str, _StoredArray]:
    if path.suffix.lower() in HDF5_SUFFIXES:
        import h5py

        file = h5py.File(path, "r")
        names: list[str] = []
        file.visit(names.append)
        datasets = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
        return {
            name: _StoredArray(dataset.shape or (), dataset.dtype, partial(_read_h5, dataset, path))
            for name, dataset in datasets.items()
        }
    if path.suffix.lower() == ".npy":
        with path.open("rb") as stream:
            return {"x": _parse_npy_header(stream, path, entry=None)}
    with zipfile.ZipFile(path) as archive:
        return {
            entry.removesuffix(".npy"): _parse_npy_header(archive.open(entry), path, entry)
            for entry in archive.namelist()
            if entry.endswith(".npy")
        }


def _read_h5(dataset: Any, path: Path) -> AnyRows:
    check_disk_space(dataset.nbytes, path)
    return to_lazy_rows(dataset, path) if dataset.nbytes > lazy.SPILL_BYTES else dataset[()]


def _parse_npy_header(stream: Any, path: Path, entry: str | None) -> _StoredArray:
    """Describe an .npy file, or one `entry` of an .npz file. Large arrays are memory-mapped."""
    major_version, _ = np.lib.format.read_magic(stream)
    if major_version == 1:
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)

    def read() -> np.ndarray:
        if dtype.hasobject:
            raise RecomboError(
                f"{path}: {entry or 'it'} holds pickled Python objects, which recombo never loads. "
                "Save it as numbers, or as text with .astype(str)."
            )
        n_bytes = math.prod(shape) * dtype.itemsize
        check_disk_space(n_bytes, path)
        is_large = n_bytes > lazy.SPILL_BYTES
        if entry is None:
            return np.asarray(np.load(path, mmap_mode="r" if is_large else None))
        with zipfile.ZipFile(path) as archive, archive.open(entry) as member:
            if not is_large:
                return np.lib.format.read_array(member)
            # The memory map stays valid after its temporary file is deleted.
            with tempfile.NamedTemporaryFile() as copy:
                shutil.copyfileobj(member, copy)
                copy.flush()
                return np.asarray(np.load(copy.name, mmap_mode="r"))

    return _StoredArray(shape, dtype, read)


def _basename(name: str) -> str:
    return name.rpartition("/")[2]


def _select_input_array(arrays: dict[str, _StoredArray], request: Request, path: Path) -> str:
    """Return the name of the array of inputs, from data.features or else by conventional names."""
    names = [name for name, array in arrays.items() if len(array.shape) > 1]
    if len(arrays) == 1:
        names = list(arrays)
    elif request.features and not request.for_prediction:
        names = match_globs(names, request.features, path)
    elif used_in_training := [name for name in names if name in (request.features or ())]:
        names = used_in_training
    elif len(names) > 1:
        non_labels = [name for name in names if _basename(name).lower() not in _LABEL_NAMES]
        names = [name for name in names if _basename(name).lower() in _INPUT_NAMES] or non_labels
    if len(names) != 1:
        remedy = (
            "Call it x." if request.for_prediction else "Name it in data.features, or call it x."
        )
        raise RecomboError(
            f"{path} should hold one array of inputs, with a row on its first axis, but has "
            f"{format_names(names) or 'none'}. {remedy}"
        )
    return names[0]


def _label_candidates(input_name: str, arrays: dict[str, _StoredArray]) -> dict[str, _StoredArray]:
    """Return the arrays that may label the inputs, those with the most similar path first.

    Groups that have their own inputs are excluded: train/kind does not label test/x.
    """
    input_path = set(input_name.split("/"))
    other_groups: set[str] = set()
    for name in arrays:
        if _basename(name) == _basename(input_name):
            other_groups |= set(name.split("/")) - input_path
    names = [
        name for name in arrays if name != input_name and other_groups.isdisjoint(name.split("/"))
    ]
    names.sort(key=lambda name: -len(input_path.intersection(name.split("/"))))
    return {name: arrays[name] for name in names}


def _read_label_table(
    arrays: dict[str, _StoredArray],
    n_rows: int,
    request: Request,
    factors: Sequence[str],
    name: str,
) -> Table | None:
    """Build a table from the arrays of `n_rows` rows that hold requested columns or ids."""
    requested = {"id", *map(normalize_name, request.columns)}
    columns: dict[str, Any] = {}
    for key, stored in arrays.items():
        titles = _column_titles(key, stored, factors)
        is_pickled_id = stored.dtype.hasobject and name.endswith("npz") and titles == ["id"]
        if is_pickled_id or requested.isdisjoint(map(normalize_name, titles)):
            continue
        if stored.shape[:1] == (n_rows,):
            array = np.asarray(stored.read())
            if titles is _SHAPES3D_FACTORS:
                array = array.round(4)
            for index, title in enumerate(titles):
                values = array[title] if array.dtype.names else array.reshape(n_rows, -1)[:, index]
                columns.setdefault(title, _numpy_to_arrow(values))
        elif stored.dtype.hasobject:
            # Raises the error about pickles. Otherwise the column would only seem to be missing.
            stored.read()
    reading = {"encoding": request.encoding} if request.encoding else {}
    return Table.from_columns(name, columns, reading=reading) if columns else None


def _column_titles(key: str, stored: _StoredArray, factors: Sequence[str]) -> Sequence[str]:
    """Name an array's columns: by its fields, its own name, a known dataset, or the factors."""
    width = math.prod(stored.shape[1:])
    if stored.dtype.names or width == 1:
        return stored.dtype.names or [_basename(key)]
    if key in ("latents_classes", "latents/classes") and width == 6:
        return _DSPRITES_FACTORS
    if key == "labels" and width == 6 and factors and set(factors) <= set(_SHAPES3D_FACTORS):
        return _SHAPES3D_FACTORS
    return factors if _basename(key).lower() in _LABEL_NAMES and width == len(factors) else ()


def _numpy_to_arrow(values: np.ndarray) -> pa.Array:
    if values.dtype.kind in "biuf" and values.ndim == 1 and values.itemsize <= 8:
        return pa.array(values.astype(values.dtype.newbyteorder("=")))
    return to_arrow(values.tolist())
