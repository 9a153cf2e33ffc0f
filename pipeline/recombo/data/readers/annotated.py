"""Reads and writes AnnData, with anndata. Labels come from `obs`, and features from one matrix."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from recombo.core.errors import RecomboError, wrap_parse_errors
from recombo.core.text import decode_text
from recombo.data.lazy import AnyRows, LazyRows, blocks
from recombo.data.readers.arrays import to_lazy_rows
from recombo.data.readers.source import Source
from recombo.data.readers.table import (
    Request,
    deduplicate_names,
    format_names,
    frame_table,
    match_globs,
)

ZARR_SUFFIX = ".zarr"
# A column of `var` holds other names of the variables if this share of its values are different.
_MIN_DISTINCT_SHARE = 0.9


def is_anndata_file(path: Path) -> bool:
    import h5py

    with wrap_parse_errors(path, "array file"), h5py.File(path, "r") as file:
        return "obs" in file and (path.suffix.lower() == ".h5ad" or "var" in file or "X" in file)


def open_anndata_file(path: Path, request: Request) -> Source:
    """Open an .h5ad file or a .zarr folder."""
    with wrap_parse_errors(path, "AnnData file"), warnings.catch_warnings(action="ignore"):
        data = _read_lazily(path)
    return replace(open_anndata(data, request, str(path)), index=None)


def _read_lazily(path: Path) -> Any:
    """Return an AnnData whose matrices stay on disk. Backed mode would load every layer."""
    import anndata
    import h5py
    import zarr
    from anndata.io import read_elem, sparse_dataset

    def open_matrix(element: Any) -> Any:
        encoding = element.attrs.get("encoding-type")
        if encoding in ("csr_matrix", "csc_matrix"):
            return sparse_dataset(element)
        return element if encoding == "array" else read_elem(element)

    store: Any = zarr.open_group(path, mode="r") if path.is_dir() else h5py.File(path, "r")
    if "encoding-type" not in store.attrs:
        # Only anndata's own readers know the layouts before version 0.8.
        return anndata.read_zarr(path) if path.is_dir() else anndata.read_h5ad(path)
    parts = {key: read_elem(store[key]) for key in ("obs", "var") if key in store}
    if "X" in store:
        parts["X"] = open_matrix(store["X"])
    for group in ("layers", "obsm"):
        parts[group] = {key: open_matrix(store[group][key]) for key in store.get(group, ())}
    if "raw/X" in store:
        parts["raw"] = {"X": open_matrix(store["raw/X"]), "var": read_elem(store["raw/var"])}
    return anndata.AnnData(**parts)


def open_anndata(data: Any, request: Request, name: str = "The AnnData") -> Source:
    """Open an AnnData object, which may be backed by a file. Messages call it `name`."""
    with wrap_parse_errors(name, "AnnData file"):
        key = _select_matrix(_matrix_keys(data), request, name)
        array, var = _open_matrix(data, key, name)
    reading: dict[str, Any] = {"array": key}
    names = None
    if var is not None:
        var = var.set_axis(deduplicate_names(_to_texts(var.index, name))[0])
    # The entries of data.features that do not name the matrix select its variables.
    globs = [glob for glob in request.features or () if glob not in _matrix_names(key)]
    if globs and not request.for_prediction:
        var = pd.DataFrame() if var is None else var
        selected = match_globs(list(var.index), globs, f"{name}, which has {key}")
        array = array.columns(var.index.get_indexer(selected))
        var = var.loc[selected]
    if var is not None:
        names = list(var.index)
        if aliases := _find_aliases(var, name):
            reading["aliases"] = aliases
    table = frame_table(data.obs, name) if len(data.obs.columns) else None
    ids: list[str] | None = _to_texts(data.obs_names, name)
    if table and table.find("id") and ids == list(map(str, range(len(array)))):
        ids = None
    return Source(
        name, table, array, array_names=names, ids=ids, index=data.obs_names, reading=reading
    )


def _matrix_keys(data: Any) -> list[str]:
    has_x = "X" in data.file if data.isbacked else data.X is not None
    keys = [f"{group}/{key}" for group in ("layers", "obsm") for key in getattr(data, group) if key]
    return (["X"] if has_x else []) + keys + ([] if data.raw is None else ["raw/X"])


def _open_matrix(data: Any, key: str, name: str) -> tuple[LazyRows, pd.DataFrame | None]:
    """Return a matrix, and the frame that describes its columns, if there is one."""
    if data.isbacked and data.is_view and key in ("X", "raw/X"):
        # A view would read all its rows at once, so take them from the file's matrix.
        array, var = _open_matrix(data._adata_ref, key, name)
        if key == "raw/X":
            return array[data._oidx], var
        return array[data._oidx].columns(np.arange(array.shape[1])[data._vidx]), data.var
    group, _, entry = key.partition("/")
    if group in ("X", "raw"):
        owner = data if group == "X" else data.raw
        matrix, var = owner.X, owner.var
    else:
        matrix, var = getattr(data, group)[entry], data.var if group == "layers" else None
    if isinstance(matrix, pd.DataFrame):
        matrix, var = matrix.to_numpy(), pd.DataFrame(index=matrix.columns)
    if hasattr(matrix, "to_memory"):
        matrix = _CsrRows(matrix) if matrix.format == "csr" else matrix.to_memory()
    if hasattr(matrix, "check_format"):
        matrix.check_format()
    return to_lazy_rows(matrix.tocsr() if hasattr(matrix, "tocsr") else matrix, name), var


class _CsrRows:
    """Row slices of anndata's on-disk CSR matrix, whose own indexing fails with SciPy 1.17."""

    def __init__(self, dataset: Any) -> None:
        self._group = dataset.group
        self._indptr = dataset.group["indptr"][:]
        self.shape = dataset.shape
        self.dtype = dataset.dtype

    def __getitem__(self, rows: slice) -> csr_array:
        indptr = self._indptr[rows.start : rows.stop + 1]
        span = slice(int(indptr[0]), int(indptr[-1]))
        parts = (self._group["data"][span], self._group["indices"][span], indptr - indptr[0])
        block = csr_array(parts, (len(indptr) - 1, self.shape[1]))
        block.check_format()
        return block


def _to_texts(values: Iterable[Any], name: str) -> list[str]:
    return [decode_text(v, name, "utf-8") if isinstance(v, bytes) else str(v) for v in values]


def _find_aliases(var: pd.DataFrame, name: str) -> list[list[str]]:
    """Return each column of `var` that also names the variables, such as gene ids or symbols."""
    columns = (column for _, column in var.select_dtypes(exclude=["number", "bool"]).items())
    texts = (_to_texts(column, name) for column in columns)
    return [names for names in texts if len(set(names)) >= _MIN_DISTINCT_SHARE * len(var)]


def _matrix_names(key: str) -> set[str]:
    """Return the names that select a matrix, such as "layers/counts" and "counts"."""
    return {key, "raw" if key == "raw/X" else key.rpartition("/")[2]}


def _select_matrix(keys: list[str], request: Request, location: object) -> str:
    """Return the key of the matrix that data.features names, or "X" if it names none."""
    globs = set(request.features or ())
    matches = [key for key in keys if key in globs]
    if not matches:
        matches = [key for key in keys if _matrix_names(key) & globs]
    missing = [glob for glob in globs - set(keys) if glob.startswith(("layers/", "obsm/", "raw/"))]
    if missing or len(matches) > 1 or not (matches or "X" in keys):
        hint = f"It lacks {missing[0]}" if missing else "Name one in data.features"
        raise RecomboError(f"{location} has the matrices {format_names(keys) or '(none)'}. {hint}.")
    return matches[0] if matches else "X"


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
        for block in blocks(values):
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
