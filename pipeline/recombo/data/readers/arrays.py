"""Reads NumPy, HDF5 and AnnData files. Nothing is unpickled, and large arrays stay on disk."""

import math
import mmap
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from recombo.core.errors import RecomboError, format_names, wrap_parse_errors
from recombo.data import lazy
from recombo.data.lazy import AnyRows, LazyRows, check_disk_space
from recombo.data.readers.cells import to_arrow
from recombo.data.readers.table import (
    Request,
    Source,
    Table,
    deduplicate_names,
    frame_table,
    match_globs,
    normalize_name,
)

ARRAY_SUFFIXES = {".npy", ".npz", ".h5", ".hdf5", ".hdf", ".h5ad", ".zarr"}
_INPUT_NAMES = ("imgs", "images", "x", "inputs", "features", "data", "embeddings")
_LABEL_NAMES = ("labels", "y", "factors", "targets")
_DSPRITES_FACTORS = ("color", "shape", "scale", "orientation", "posX", "posY")
_SHAPES3D_FACTORS = ("floor_hue", "wall_hue", "object_hue", "scale", "shape", "orientation")
# A column of `var` holds other names of the variables if this share of its values are different.
_MIN_DISTINCT_SHARE = 0.9


@dataclass(frozen=True)
class _Stored:
    """An array in a file, whose values have not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], AnyRows]


def open_arrays(path: Path, request: Request, factors: Sequence[str]) -> Source:
    """Open the array of inputs in a file, with any labels that the file also holds."""
    import h5py

    with wrap_parse_errors(path, "array file"):
        is_hdf5 = path.is_file() and path.suffix.lower() not in (".npy", ".npz")
        keys = set(h5py.File(path, "r")) if is_hdf5 else set()
        if path.is_dir() or ("obs" in keys and (keys & {"var", "X"} or path.suffix == ".h5ad")):
            return replace(open_anndata(_read_anndata(path), request, str(path)), index=None)
        arrays = _list_arrays(path)
        name = _select_array(arrays, request, path)
        inputs = arrays.pop(name).read()
        require_numbers(inputs, f"{path}: {name}")
        # A group with inputs of its own has its own labels: train/kind does not label test/x.
        twins = [key for key in arrays if Path(key).name == Path(name).name]
        groups = {part for key in twins for part in key.split("/")} - set(name.split("/"))
        arrays = {key: arrays[key] for key in arrays if groups.isdisjoint(key.split("/"))}
        table = _label_table(arrays, len(inputs), request, factors, str(path))
        return Source(str(path), table, inputs, reading={"array": name})


def read_label_arrays(
    path: Path, n_rows: int, request: Request, factors: Sequence[str]
) -> Table | None:
    """Read a separate array file of labels. Returns None if no array in it has `n_rows` labels."""
    with wrap_parse_errors(path, "array file"):
        # The only array of an .npy file is listed as "x", but here it holds labels.
        arrays = {"y" if name == "x" else name: array for name, array in _list_arrays(path).items()}
        return _label_table(arrays, n_rows, request, factors, str(path))


def require_numbers(array: AnyRows, name: str) -> None:
    """Raise an error unless the array is numeric, has at least one axis and is not empty."""
    if array.dtype.kind not in "biuf" or not array.shape or not math.prod(array.shape):
        raise RecomboError(
            f"{name} should hold rows of numbers, but is {array.dtype} {array.shape}."
        )


def to_lazy_rows(matrix: Any, name: object) -> LazyRows:
    """Wrap anything that has slices of rows, such as an HDF5 dataset or a sparse matrix."""

    def read_span(start: int, stop: int) -> Any:
        if not hasattr(matrix, "group"):
            return matrix[start:stop]
        # The slices of anndata's on-disk CSR matrix fail with SciPy 1.17.
        indptr = matrix.group["indptr"][start : stop + 1]
        parts = [matrix.group[key][int(indptr[0]) : int(indptr[-1])] for key in ("data", "indices")]
        block = csr_array((*parts, indptr - indptr[0]), (stop - start, shape[1]))
        block.check_format()
        return block

    def read(rows: np.ndarray) -> np.ndarray:
        with wrap_parse_errors(name, "array"):
            block = read_span(int(rows.min()), int(rows.max()) + 1)[rows - rows.min()]
            return np.asarray(block.toarray() if hasattr(block, "toarray") else block)

    shape = tuple(map(int, matrix.shape))
    return LazyRows(read, np.arange(shape[0]), shape[1:], matrix.dtype)


def _list_arrays(path: Path) -> dict[str, _Stored]:
    import h5py

    if path.suffix.lower() == ".npy":
        return {"x": _describe_npy(path)}
    if path.suffix.lower() == ".npz":
        archive = zipfile.ZipFile(path)
        entries = [entry for entry in archive.namelist() if entry.endswith(".npy")]
        return {entry[:-4]: _describe_npy(zipfile.Path(archive, entry)) for entry in entries}

    def read(dataset: Any) -> AnyRows:
        check_disk_space(dataset.nbytes, path)
        return to_lazy_rows(dataset, path) if dataset.nbytes > lazy.SPILL_BYTES else dataset[()]

    items: dict[str, Any] = {}
    h5py.File(path, "r").visititems(items.__setitem__)
    datasets = {name: item for name, item in items.items() if isinstance(item, h5py.Dataset)}
    return {name: _Stored(d.shape or (), d.dtype, partial(read, d)) for name, d in datasets.items()}


def _describe_npy(file: Path | zipfile.Path) -> _Stored:
    """Describe an .npy file, which may be in an .npz file. Reading it gives a memory map."""
    npy = np.lib.format
    with file.open("rb") as stream:
        is_short = npy.read_magic(stream)[0] == 1
        read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)

    def read() -> AnyRows:
        if dtype.hasobject:
            raise RecomboError(
                f"{file} holds pickled Python objects, which recombo never loads. "
                "Save it as numbers, or as text with .astype(str)."
            )
        check_disk_space(math.prod(shape) * dtype.itemsize, file)
        if isinstance(file, Path):
            return _map_npy(file)
        # The memory map stays valid after its temporary file is deleted.
        with file.open("rb") as stream, tempfile.NamedTemporaryFile(buffering=0) as copy:
            shutil.copyfileobj(stream, copy)
            return _map_npy(Path(copy.name))

    return _Stored(shape, dtype, read)


def _map_npy(path: Path) -> AnyRows:
    """Memory-map a file. The pages of a large one are released after each read."""
    array = np.load(path, mmap_mode="r")

    def read(rows: np.ndarray) -> np.ndarray:
        block = np.asarray(array[rows])
        array.base.madvise(mmap.MADV_DONTNEED)
        return block

    if array.nbytes <= lazy.SPILL_BYTES:
        return np.asarray(array)
    return LazyRows(read, np.arange(len(array)), array.shape[1:], array.dtype)


def _select_array(arrays: dict[str, _Stored], request: Request, path: Path) -> str:
    """Return the name of the array of inputs, from data.features or else by conventional names."""
    names = [name for name in arrays if len(arrays[name].shape) > 1 or len(arrays) == 1]
    if request.features and not request.for_prediction and len(arrays) > 1:
        names = match_globs(names, request.features, path)
    elif len(names) > 1:
        names = (
            [name for name in names if name in (request.features or ())]
            or [name for name in names if Path(name).name.lower() in _INPUT_NAMES]
            or [name for name in names if Path(name).name.lower() not in _LABEL_NAMES]
        )
    if len(names) != 1:
        raise RecomboError(
            f"{path} should hold one array of inputs, with a row on its first axis, but has "
            f"{format_names(names) or 'none'}. Call it x, or name it in data.features."
        )
    return names[0]


def _label_table(
    arrays: dict[str, _Stored], n_rows: int, request: Request, factors: Sequence[str], name: str
) -> Table | None:
    """Build a table from the arrays of `n_rows` rows that hold requested columns or ids."""
    requested, columns = set(map(normalize_name, request.columns)), dict[str, Any]()
    for key, stored in arrays.items():
        titles = _column_titles(key, stored, factors)
        is_pickled = stored.dtype.hasobject and name.endswith("npz")
        wanted = requested if is_pickled else {"id", *requested}
        # Reading a pickle raises. Otherwise its column would only seem to be missing.
        if wanted & set(map(normalize_name, titles)) and (
            is_pickled or stored.shape[:1] == (n_rows,)
        ):
            array = np.asarray(stored.read())
            array = array.round(4) if titles is _SHAPES3D_FACTORS else array
            for index, title in enumerate(titles):
                if title in columns:
                    raise RecomboError(f"{name} has two arrays for {title}. Keep one.")
                values = array[title] if array.dtype.names else array.reshape(n_rows, -1)[:, index]
                columns[title] = to_arrow(list(values) if values.dtype == "f4" else values.tolist())
    reading = {"encoding": request.encoding} if request.encoding else {}
    return Table.from_columns(name, columns, reading=reading) if columns else None


def _column_titles(key: str, stored: _Stored, factors: Sequence[str]) -> Sequence[str]:
    """Name an array's columns: by its fields, its own name, a known dataset, or the factors."""
    width = math.prod(stored.shape[1:])
    if stored.dtype.names or width == 1:
        return stored.dtype.names or [Path(key).name]
    if key in ("latents_classes", "latents/classes") and width == 6:
        return _DSPRITES_FACTORS
    if key == "labels" and width == 6 and factors and set(factors) <= set(_SHAPES3D_FACTORS):
        return _SHAPES3D_FACTORS
    return factors if Path(key).name.lower() in _LABEL_NAMES and width == len(factors) else ()


def _read_anndata(path: Path) -> Any:
    """Return an AnnData whose matrices stay on disk. Backed mode would load every layer."""
    import anndata
    import h5py
    import zarr
    from anndata.io import read_elem, sparse_dataset

    def open_matrix(element: Any) -> Any:
        openers = {"csr_matrix": sparse_dataset, "array": lambda array: array}
        return openers.get(element.attrs.get("encoding-type"), read_elem)(element)

    with wrap_parse_errors(path, "AnnData file"), warnings.catch_warnings(action="ignore"):
        store: Any = zarr.open_group(path, mode="r") if path.is_dir() else h5py.File(path, "r")
        if "encoding-type" not in store.attrs:
            # Only anndata's own readers know the layouts before version 0.8.
            return anndata.read_zarr(path) if path.is_dir() else anndata.read_h5ad(path)
        parts = {key: open_matrix(store[key]) for key in ("obs", "var", "X") if key in store}
        for group in ("layers", "obsm"):
            parts[group] = {key: open_matrix(store[group][key]) for key in store.get(group, ())}
        if "raw/X" in store:
            parts["raw"] = {key: open_matrix(store["raw"][key]) for key in ("X", "var")}
        return anndata.AnnData(**parts)


def open_anndata(data: Any, request: Request, name: str = "The AnnData") -> Source:
    """Open an AnnData. Labels come from `obs`, and features from the matrix that is requested."""
    with wrap_parse_errors(name, "AnnData file"):
        # A backed view would read all its rows at once, so they are taken from its file.
        whole = _read_anndata(Path(data.filename)) if data.isbacked else data
        key, globs = _select_matrix(whole, request, name)
        group, _, entry = key.partition("/")
        owner = whole.raw if group == "raw" else whole
        matrix = getattr(whole, group)[entry] if group in ("layers", "obsm") else owner.X
        var = pd.DataFrame() if group == "obsm" else owner.var
        if isinstance(matrix, pd.DataFrame):
            matrix, var = matrix.to_numpy(), pd.DataFrame(index=matrix.columns)
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        array = to_lazy_rows(matrix.tocsr() if hasattr(matrix, "tocsr") else matrix, name)
        if data.isbacked and data.is_view:
            array = array[whole.obs_names.get_indexer(data.obs_names)]
            if group in ("X", "layers") and not var.index.equals(data.var_names):
                array, var = array.columns(var.index.get_indexer(data.var_names)), data.var
    var = var.set_axis(deduplicate_names(_to_texts(var.index))[0])
    if globs and not request.for_prediction:
        selected = match_globs(list(var.index), globs, f"{name}, which has {key}")
        array, var = array.columns(var.index.get_indexer(selected)), var.loc[selected]
    # Other columns of `var` may also name the variables, such as gene ids or symbols.
    texts = [_to_texts(column) for _, column in var.select_dtypes(exclude=["number", bool]).items()]
    aliases = [names for names in texts if len(set(names)) >= _MIN_DISTINCT_SHARE * len(var)]
    reading = {"array": key, "aliases": aliases} if aliases else {"array": key}
    table = frame_table(data.obs, name) if len(data.obs.columns) else None
    ids: list[str] | None = _to_texts(data.obs_names)
    if table and table.find("id") and ids == list(map(str, range(len(array)))):
        ids = None
    names = list(var.index) or None
    return Source(name, table, array, names, ids=ids, index=data.obs_names, reading=reading)


def _to_texts(values: Iterable[Any]) -> list[str]:
    return [v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v) for v in values]


def _select_matrix(data: Any, request: Request, name: str) -> tuple[str, list[str]]:
    """Return the matrix that data.features names, or "X". Its other entries select variables."""
    keys = [f"{group}/{key}" for group in ("layers", "obsm") for key in getattr(data, group) if key]
    keys = ["X"] * (data.X is not None) + keys + ["raw/X"] * (data.raw is not None)
    short_names = {key: "raw" if key == "raw/X" else key.partition("/")[2] for key in keys}
    globs = list(request.features or ())
    matches = [key for key in keys if key in globs] or [k for k in keys if short_names[k] in globs]
    missing = [g for g in globs if g not in keys and g.startswith(("layers/", "obsm/", "raw/"))]
    if missing or len(matches) > 1 or not (matches or "X" in keys):
        hint = f"It lacks {missing[0]}" if missing else "Name one in data.features"
        raise RecomboError(f"{name} has the matrices {format_names(keys) or '(none)'}. {hint}.")
    key = matches[0] if matches else "X"
    return key, [glob for glob in globs if glob not in (key, short_names[key])]


def write_anndata(
    path: Path, values: AnyRows, obs: pd.DataFrame, names: list[str], reading: dict[str, Any]
) -> None:
    """Write `values`, (n_rows, n_variables), as an .h5ad file, a block of rows at a time.

    They are X, and also the matrix that `reading` names. Its aliases go to `var`.
    """
    import h5py
    from anndata.io import write_elem

    aliases = {f"alias_{n}": column for n, column in enumerate(reading.get("aliases", ()), 1)}
    key = reading.get("array", "X")
    with h5py.File(path, "w") as file:
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        write_elem(file, "obs", _to_writable(obs))
        write_elem(file, "var", _to_writable(pd.DataFrame(aliases, names)))
        matrix = file.create_dataset("X", values.shape, values.dtype, compression="gzip")
        matrix.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
        start = 0
        for block in lazy.blocks(values):
            matrix[start : start + len(block)] = block
            start += len(block)
        # Hard links, so that nothing is stored twice.
        if key.startswith(("layers/", "obsm/")):
            write_elem(file, key.partition("/")[0], {})
            file[key] = matrix
        elif key == "raw/X":
            file.create_group("raw").attrs.update(
                {"encoding-type": "raw", "encoding-version": "0.1.0"}
            )
            file["raw/X"], file["raw/var"] = matrix, file["var"]


def _to_writable(frame: pd.DataFrame) -> pd.DataFrame:
    """Make text categorical. anndata before 0.13 cannot write the string dtype of pandas 3."""
    columns = {name: column.to_numpy() for name, column in frame.items()}
    for name, column in frame.select_dtypes(exclude=bool).items():
        codes, categories = pd.factorize(column.to_numpy(object))
        columns[name] = pd.Categorical.from_codes(codes, pd.Index(categories, dtype=object))
    return pd.DataFrame(columns, pd.Index(frame.index, dtype=object))
