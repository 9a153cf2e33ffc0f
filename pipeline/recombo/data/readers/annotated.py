"""AnnData, in an .h5ad file or in memory: labels from obs, and features from one matrix."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from recombo.core.errors import RecomboError, damage_explained
from recombo.data.readers.arrays import sliced_rows
from recombo.data.readers.frames import frame_table
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table import listed, matching, told_apart


class _SparseRows:
    """Slices of a CSR matrix on disk. anndata's own sparse_dataset fails with SciPy 1.17."""

    def __init__(self, group: Any) -> None:
        self._group, self._starts = group, group["indptr"][()]
        self.shape, self.dtype = tuple(group.attrs["shape"]), group["data"].dtype

    def __getitem__(self, rows: slice) -> csr_array:
        starts = self._starts[rows.start : rows.stop + 1]
        data, indices = (self._group[key][starts[0] : starts[-1]] for key in ("data", "indices"))
        block = csr_array((data, indices, starts - starts[0]), (len(starts) - 1, self.shape[1]))
        block.check_format()
        return block


def is_anndata_file(path: Path) -> bool:
    import h5py

    with damage_explained(path, "array file"), h5py.File(path, "r") as file:
        return "obs" in file and (path.suffix.lower() == ".h5ad" or "var" in file or "X" in file)


def open_anndata_file(path: Path, request: Request) -> Source:
    """Only obs, var and the chosen matrix are read, and the matrix a block at a time."""
    import h5py
    from anndata.io import read_elem

    def matrix_of(key: str) -> Any:
        element = file[key]
        if isinstance(element, h5py.Dataset):
            return element
        if element.attrs.get("encoding-type") == "csr_matrix":
            return _SparseRows(element)
        matrix = read_elem(element)
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        return matrix

    with damage_explained(path, "AnnData file"), warnings.catch_warnings(action="ignore"):
        file = h5py.File(path, "r")
        keys = [f"{group}/{key}" for group in ("layers", "obsm") for key in file.get(group, ())]
        keys = [key for key in ("X", *keys, "raw/X") if key in file]
        key = _chosen(keys, request, path)
        var = "raw/var" if key == "raw/X" else "var"
        names = _frame(read_elem(file[var])).index if var in file else None
        return _source(
            str(path), key, matrix_of(key), _frame(read_elem(file["obs"])), names, request
        )


def open_anndata(data: Any, request: Request) -> Source:
    matrices = {"X": data.X, "raw/X": data.raw and data.raw.X}
    for group in ("layers", "obsm"):
        matrices |= {f"{group}/{key}": own for key, own in getattr(data, group).items()}
    key = _chosen([key for key, own in matrices.items() if own is not None], request, "The AnnData")
    names = (data.raw if key == "raw/X" else data).var_names
    source = _source("The AnnData", key, matrices[key], data.obs, names, request)
    return replace(source, index=data.obs_names)


def _frame(element: Any) -> pd.DataFrame:
    """anndata gives a dict or records for a file that lacks its marks."""
    if isinstance(element, Mapping):
        element = {
            name: pd.Categorical.from_codes(own["codes"], own["categories"])
            if isinstance(own, Mapping)
            else own
            for name, own in element.items()
        }
    frame = pd.DataFrame(element)
    return frame.set_index("_index") if "_index" in frame else frame


def _names_of(key: str) -> set[str]:
    return {key, "raw" if key == "raw/X" else key.rpartition("/")[2]}


def _chosen(keys: list[str], request: Request, where: object) -> str:
    """data.features may name a layer or an obsm. Whatever else it holds chooses variables."""
    globs = set(request.features or ())
    found = [key for key in keys if key in globs] or [k for k in keys if _names_of(k) & globs]
    missing = [glob for glob in globs - set(keys) if glob.startswith(("layers/", "obsm/", "raw/"))]
    if missing or len(found) > 1 or not (found or "X" in keys):
        wanted = f"It lacks {missing[0]}" if missing else "Name one in data.features"
        raise RecomboError(f"{where} has the matrices {listed(keys) or '(none)'}. {wanted}.")
    return found[0] if found else "X"


def _source(
    name: str, key: str, matrix: Any, obs: pd.DataFrame, variables: Any, request: Request
) -> Source:
    if isinstance(matrix, pd.DataFrame):
        matrix, variables = matrix.to_numpy(), matrix.columns
    elif key.startswith("obsm/") or isinstance(variables, pd.RangeIndex):
        variables = None
    if len(obs) != matrix.shape[0]:
        raise RecomboError(f"{name} has {len(obs)} rows in obs, and {matrix.shape[0]} in {key}.")
    names = None if variables is None else told_apart(map(str, variables))[0]
    array = sliced_rows(matrix.tocsr() if hasattr(matrix, "tocsr") else matrix, name)
    globs = [glob for glob in request.features or () if glob not in _names_of(key)]
    if globs and not request.is_new:
        chosen = set(matching(names or [], globs, f"{name}, which has {key}"))
        array = array.columns([at for at, own in enumerate(names or ()) if own in chosen])
        names = [own for own in names or () if own in chosen]
    table = frame_table(obs, name) if len(obs.columns) else None
    ids = None if isinstance(obs.index, pd.RangeIndex) else list(map(str, obs.index))
    return Source(name, table, array, names, ids=ids, reading={"array": key})


def write_anndata(
    path: Path, values: np.ndarray, variables: list[str], obs: dict[str, str]
) -> None:
    """Every row has the same `obs`."""
    import h5py
    from anndata.io import write_elem

    # anndata before 0.13 does not write the string type of pandas 3.
    def index(names: Any) -> pd.Index:
        return pd.Index(list(names), dtype=object)

    codes = np.zeros(len(values), int)
    columns = {name: pd.Categorical.from_codes(codes, index([own])) for name, own in obs.items()}
    rows = pd.DataFrame(columns, index(f"row-{row + 1}" for row in range(len(values))))
    with h5py.File(path, "w") as file:
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        for key, element in (
            ("X", values),
            ("obs", rows),
            ("var", pd.DataFrame(index=index(variables))),
        ):
            write_elem(file, key, element)
