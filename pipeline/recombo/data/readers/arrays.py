"""NumPy and HDF5 files. Nothing is ever unpickled."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data import lazy
from recombo.data.lazy import AnyRows, blocks, collect
from recombo.data.limits import MAX_FACTORS, check_room
from recombo.data.readers import images
from recombo.data.readers.features import matching
from recombo.data.readers.table import Table
from recombo.data.schema import InputSpec

ARRAY_SUFFIXES = {".npy", ".npz", ".h5", ".hdf5", ".hdf"}
_INPUT_NAMES = ("imgs", "images", "x", "inputs", "features", "data", "embeddings")
_LABEL_NAMES = ("labels", "y", "factors", "targets")
_DSPRITES = ("color", "shape", "scale", "orientation", "posX", "posY")
_SHAPES3D = ("floor_hue", "wall_hue", "object_hue", "scale", "shape", "orientation")


def read_arrays(path: Path) -> dict[str, AnyRows]:
    """Every array of plain values. dSprites' pickled `metadata` and its like are passed over.

    A large one stays on disk, to be read a block at a time.
    """
    with _damage_explained(path):
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                size = _plain_size(file)
            if size is None:
                raise RecomboError(
                    f"{path} holds pickled Python objects, which recombo never loads. "
                    "Save an array of numbers or of str."
                )
            check_room(size, path)
            return {"x": np.load(path, "r" if size > lazy.SPILL_BYTES else None)}
        return _read_npz(path) if path.suffix.lower() == ".npz" else _read_hdf5(path)


@contextmanager
def _damage_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise RecomboError(f"{path} is not a readable array file ({error}).") from error


def _plain_size(file: Any) -> int | None:
    major, _ = np.lib.format.read_magic(file)
    formats = np.lib.format
    read = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
    shape, _, dtype = read(file)
    return None if dtype.hasobject else math.prod(shape) * dtype.itemsize


def _read_npz(path: Path) -> dict[str, AnyRows]:
    with zipfile.ZipFile(path) as archive:
        sizes = {}
        for entry in archive.namelist():
            if entry.endswith(".npy"):
                with archive.open(entry) as file:
                    sizes[entry.removesuffix(".npy")] = _plain_size(file)
    check_room(sum(size or 0 for size in sizes.values()), path)
    pickled = [name for name, size in sizes.items() if size is None and name != "metadata"]
    if pickled:
        raise RecomboError(
            f"{path}: {pickled[0]} holds pickled Python objects, which recombo never loads. "
            "Save it as numbers, or as text with .astype(str)."
        )
    with np.load(path, allow_pickle=False) as arrays:
        return {
            name: _unpacked(arrays.zip, f"{name}.npy") if size > lazy.SPILL_BYTES else arrays[name]
            for name, size in sizes.items()
            if size is not None
        }


def _unpacked(archive: zipfile.ZipFile, entry: str) -> np.ndarray:
    """The mapping outlives its temporary file."""
    with tempfile.NamedTemporaryFile() as copy, archive.open(entry) as packed:
        shutil.copyfileobj(packed, copy)
        copy.flush()
        return np.asarray(np.load(copy.name, "r"))


def _read_hdf5(path: Path) -> dict[str, AnyRows]:
    import h5py

    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        sets = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
        check_room(sum(dataset.nbytes for dataset in sets.values()), path)
        return {
            name: collect(blocks(own)) if own.nbytes > lazy.SPILL_BYTES else np.asarray(own[()])
            for name, own in sets.items()
        }


def input_name(arrays: dict[str, np.ndarray], globs: list[str] | None, path: Path) -> str:
    names = [name for name, array in arrays.items() if len(array.shape) > 1]
    if globs and len(arrays) > 1:
        names = matching(names, globs, str(path))
    elif len(names) > 1:
        others = [name for name in names if name.lower() not in _LABEL_NAMES]
        names = [name for name in names if name.lower() in _INPUT_NAMES] or others
    if len(names) != 1:
        raise RecomboError(
            f"{path} should hold one array of inputs, with a row on its first axis, but has "
            f"{', '.join(names) or 'none'}. Name it in data.features, or call it x."
        )
    return names[0]


def label_table(arrays: dict[str, np.ndarray], rows: int, factors: list[str], name: str) -> Table:
    """Each flat array is a column. A matrix of labels takes its layout's names, or the factors'."""
    columns: dict[str, list[Any]] = {}
    for key, stored in arrays.items():
        if stored.shape[:1] != (rows,) or math.prod(stored.shape[1:]) > MAX_FACTORS:
            continue
        array = np.asarray(stored)
        if array.dtype.names:
            columns |= {field: list(array[field]) for field in array.dtype.names}
        elif array.size == rows:
            columns[key.rpartition("/")[2]] = list(array.ravel())
        elif array.ndim == 2:
            titles: Any = ()
            if key in ("latents_classes", "latents/classes") and array.shape[1] == 6:
                titles = _DSPRITES
            elif key == "labels" and array.shape[1] == 6 and set(factors) <= set(_SHAPES3D):
                titles, array = _SHAPES3D, array.round(4)
            elif key.lower() in _LABEL_NAMES and array.shape[1] == len(factors):
                titles = factors
            columns |= {title: list(array[:, i]) for i, title in enumerate(titles)}
    return Table(name, columns, range(1, rows + 1), "row")


def learn_array(array: AnyRows, side: int | str, name: str) -> tuple[InputSpec, AnyRows]:
    """Images if the shape and the values are those of images, and otherwise flat features."""
    _require_numbers(array, name)
    pixels = images.channels_last(np.asarray(array[:1]))
    white = None if pixels is None else images.white_level(array)
    if pixels is not None and white is not None:
        spec = images.image_spec([pixels.shape[1:3]], side, min(pixels.shape[3], 3))
        spec = InputSpec("image", spec.shape, {"white": white})
        return images.without_idle_color(spec, apply_array(array, spec, name))
    width = math.prod(array.shape[1:])
    options = {"columns": [{"name": "x", "width": width}], "decimal": "auto"}
    spec = InputSpec("table", (width,), options)
    return spec, apply_array(array, spec, name)


def apply_array(array: AnyRows, spec: InputSpec, name: str) -> AnyRows:
    _require_numbers(array, name)
    if len(array.shape) > 1:
        if spec.kind == "image" and images.channels_last(np.asarray(array[:1])) is not None:
            return collect(_pixels(block, spec, name) for block in blocks(array))
        if spec.kind == "table" and math.prod(array.shape[1:]) == spec.shape[0]:
            return collect(_features(array, name))
    wanted = {"table": f"{spec.shape[0]} features a row", "image": "a stack of images"}
    raise RecomboError(
        f"{name} has shape {array.shape}, and the model takes "
        f"{wanted.get(spec.kind, f'{spec.kind}, not arrays')}."
    )


def _pixels(block: np.ndarray, spec: InputSpec, name: str) -> np.ndarray:
    # The scale must not depend on which rows happen to come together.
    white = spec.options.get("white", 1.0 if block.dtype.kind in "fb" else 255.0)
    if not 0 <= block.min() <= block.max() <= white:
        raise RecomboError(f"{name}: pixels of type {block.dtype} must be 0 to {white:g}.")
    pixels = images.channels_last(block)
    assert pixels is not None
    return images.from_pixels(pixels, white, spec)


def _features(array: AnyRows, name: str) -> Iterator[np.ndarray]:
    before = 0
    for block in blocks(array):
        with np.errstate(over="ignore"):
            values = block.reshape(len(block), -1).astype(np.float32)
        if np.isinf(values).any():
            row = before + np.isinf(values).any(1).argmax() + 1
            raise RecomboError(f"{name}, row {row}: a value is infinite. Use NaN for a gap.")
        before += len(block)
        yield values


def _require_numbers(array: AnyRows, name: str) -> None:
    if array.dtype.kind not in "biuf" or not math.prod(array.shape):
        raise RecomboError(f"{name} should hold numbers, but is {array.dtype} {array.shape}.")
