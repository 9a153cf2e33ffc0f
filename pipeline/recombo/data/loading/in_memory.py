"""Training data in Python objects: loads X, y and groups, or saves them in a study's folder."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

from recombo.core.errors import RecomboError, did_you_mean, wrap_parse_errors
from recombo.core.files import replacing
from recombo.core.sections import MAX_UNORDERED, Data
from recombo.data import lazy
from recombo.data.loading.files import build_dataset, build_request
from recombo.data.readers import media
from recombo.data.readers.arrays import write_anndata
from recombo.data.readers.cells import to_arrow
from recombo.data.readers.features import infer_columns
from recombo.data.readers.folders import open_path
from recombo.data.readers.labels import check_factor_names, factor_name
from recombo.data.readers.media import with_texts
from recombo.data.readers.objects import open_object
from recombo.data.readers.table import Request, Source, Table, normalize_name, series_to_arrow
from recombo.data.schema import Dataset

SAVED_DATA_FOLDER = "given"
_SAVED_ROWS = f"{SAVED_DATA_FOLDER}/rows.parquet"
SAVED_FILES = {"rows.parquet", "x.npy", "x.h5ad"}
# The settings that say how to open X. They do not carry over from a study's earlier data.
OPENING_SETTINGS = ("labels", "pattern", "features", "group", "sheet", "encoding", "text")


def dataset_from_memory(
    X: Any,
    y: Any,
    groups: Any = None,
    sessions: Any = None,
    known: Sequence[str] = (),
    nuisance: Sequence[str] = (),
    unordered: Sequence[str] = (),
    features: list[str] | None = None,
) -> Dataset:
    """Build a dataset, matching rows by position. Unnamed factors are y, or y0, y1 and so on.

    `known` and `nuisance` name columns of `y`, or else of `X`.
    """
    options = Data.model_construct(known=list(known), nuisance=list(nuisance), features=features)
    with lazy.in_memory():
        source, labels, data = parse_arguments(X, y, groups, options, sessions=sessions)
        if not data.factors:
            raise RecomboError("Every column of y is known or a nuisance. Leave one to predict.")
        names = [factor_name(name, data.factors, "unordered") for name in unordered]
        if names and not 2 <= len(set(names)) == len(names) <= MAX_UNORDERED:
            raise RecomboError(f"unordered needs 2 to {MAX_UNORDERED} different factors.")
        data = data.model_copy(update={"unordered": names})
        return build_dataset(source, labels, data, min_levels=1)


def as_column_names(y: Any) -> list[str]:
    """Return `y` as a list if it could be column names (distinct strings), and otherwise []."""
    if isinstance(y, str):
        return [y]
    is_strings = isinstance(y, list | tuple) and all(isinstance(name, str) for name in y)
    return list(y) if is_strings and len(set(y)) == len(y) else []


def parse_arguments(
    X: Any,
    y: Any,
    groups: Any,
    options: Data,
    split_column: str | None = None,
    sessions: Any = None,
) -> tuple[Source, Table, Data]:
    """Return the inputs, a table of the labels, and `options` with that table's columns named."""
    given = {key: v for key, v in {"group": groups, "session": sessions}.items() if v is not None}
    for key in filter(vars(options).get, given):
        raise RecomboError(f"Both {key}s and data.{key} are given. Give only one.")
    # A string is a setting, which names a column of X.
    settings = {key: given.pop(key) for key in list(given) if isinstance(given[key], str)}
    names, data = as_column_names(y), options.model_copy(update={"factors": [], **settings})
    request = build_request(data, split_column)
    source = _open_inputs(X, replace(request, columns=[*names, *request.columns]), data, names)
    columns, non_features = read_y(source, y)
    factors = [name for name in columns if name not in data.all_factor_names]
    check_factor_names([*factors, *data.all_factor_names])
    for name in set(request.columns).intersection(factors).difference(non_features):
        raise RecomboError(f"{name} is also a factor of an unnamed y. Give y as a data frame.")
    for name in [name for name in request.columns if name not in (*columns, data.text)]:
        if not (source.table and source.table.find(name)):
            hint = did_you_mean(name, [*columns, *(source.table.names if source.table else ())])
            raise RecomboError(f"Neither y nor X has a column {name}.{hint}")
        columns[name] = source.table.column(source.table.require(name, "named in the settings"))
        non_features.append(name)
    for key, values in given.items():
        own_name = str(values.name or "") if isinstance(values, pd.Series) else ""
        # A session keeps its name, under which `adapt` looks for it in new rows.
        keeps_name = key == "session" and own_name not in ("", *columns)
        settings[key] = own_name if keeps_name else f"recombo_{key}"
        columns[settings[key]] = read_column(source, values, f"{key}s")
        non_features += filter(None, [own_name])
    table = source.table
    labels = table.with_columns(columns) if table else Table.from_columns("y", columns)
    source = replace(source, non_feature_columns=non_features)
    if text := data.text:
        source = with_texts(source, text, "named in data.text")
    else:
        source, text = _locate_inputs(source, replace(request, columns=non_features))
    return source, labels, data.model_copy(update={**settings, "factors": factors, "text": text})


def read_column(source: Source, values: Any, argument: str) -> pa.Array:
    """Convert `argument`, which should have a value for each row of `source`, to Arrow."""
    column = series_to_arrow(pd.Series(_as_column(values, argument)))
    if len(column) != len(source):
        raise RecomboError(f"X has {len(source)} rows, and {argument} has {len(column)}.")
    return column


def _open_inputs(X: Any, request: Request, options: Data, names: list[str]) -> Source:
    """Open X. `names` are the columns of labels that it may have."""
    if not isinstance(X, str | os.PathLike):
        return open_object(X, request, Path())
    # Labels that come separately match rows by position, so no row may be skipped.
    request = replace(request, keeps_blank_rows=not names)
    request = replace(request, for_prediction=not (names or options.features))
    labels = Path(options.labels).expanduser() if options.labels else None
    return open_path(Path(X).expanduser(), request, names, options.pattern, labels)


def read_y(source: Source, y: Any) -> tuple[dict[str, pa.Array], list[str]]:
    """Return the columns of `y`, and the names that the user gave them, which no feature has."""
    table, names = source.table, as_column_names(y)
    # A list of distinct strings is ambiguous: either column names, or one label for each row.
    if names and (len(names) != len(source) or (table and all(map(table.find, names)))):
        if table is None:
            raise RecomboError(
                f"X has {len(source)} rows and no named columns, and y has {len(names)}."
            )
        return {name: table.column(table.require(name, "named in y")) for name in names}, names
    columns, names = split_label_columns(y)
    return {name: read_column(source, column, "y") for name, column in columns.items()}, names


def _as_column(column: Any, argument: str) -> Any:
    """Return a 1-D array or Series. `argument` names it in the error message."""
    if isinstance(column, pd.Series):
        return column.reset_index(drop=True)
    values = column if isinstance(column, np.ndarray) else np.array(column, object)
    if values.ndim != 1:
        raise RecomboError(
            f"{argument} should have one value for each row, and has shape {values.shape}."
        )
    return values


def split_label_columns(y: Any) -> tuple[dict[str, Any], list[str]]:
    """Split `y` into one column per factor. Also return the column names to exclude from X."""
    y = y.to_pandas() if hasattr(y, "to_pandas") else y
    if isinstance(y, pd.Series) and y.name is not None:
        y = y.to_frame()
    if isinstance(y, pd.DataFrame | Mapping):
        columns = {str(name): _as_column(column, "y") for name, column in y.items()}
        if not columns or len(columns) < len(y.keys()):
            raise RecomboError("y needs one or more columns, each with a name of its own.")
        return columns, [name for name in y if isinstance(name, str)]
    values = np.asarray(y) if hasattr(y, "__array__") else np.array(y, object)
    if values.ndim not in (1, 2) or not values.size:
        raise RecomboError(
            f"y is a {type(y).__name__} of shape {values.shape}. y should be a 1d array, a column "
            "for each factor or outcome, or the names of columns of X."
        )
    if values.ndim == 1:
        return {"y": values}, []
    return {f"y{k}": column for k, column in enumerate(values.T)}, []


def _locate_inputs(source: Source, request: Request) -> tuple[Source, str | None]:
    """Find inputs that are files or text. Also return the text column name, if there is one."""
    source = media.with_files_if_present(source, request)
    if source.items is not None:
        texts = [item for item in source.items if isinstance(item, str)]
        if 2 * len(texts) > len(source) and not media.are_file_names(texts, request.suffixes):
            return with_texts(source, "text", "X"), "text"
        return media.with_resolved_paths(source), None
    if table := source.feature_table:
        excluded = {"id", *map(normalize_name, request.columns)}
        candidates = [name for name in table.names if normalize_name(name) not in excluded]
        columns = infer_columns(table, candidates[:1]).values()
        if len(candidates) == 1 and not request.features and all(c.categories for c in columns):
            return with_texts(source, candidates[0], "X"), candidates[0]
    return source, None


def save_data_to_study(
    X: Any, y: Any, groups: Any, folder: Path, options: Data, split_column: str | None = None
) -> dict[str, Any]:
    """Save the data in a study's folder, and return the `data.*` settings that read it back.

    `options` are the user's `data` settings, which apply to X as they would to a file.
    """
    source, labels, data = parse_arguments(X, y, groups, options, split_column)
    columns = labels.columns(labels.names)
    settings: dict[str, Any] = {"factors": data.factors, "group": data.group}
    with replacing(folder / SAVED_DATA_FOLDER) as target:
        target.mkdir()
        if table := source.feature_table:
            columns |= _other_columns(table, labels, source.non_feature_columns)
            settings["features"] = data.features
        elif ids := source.given_ids():
            columns.setdefault("id", pa.array(ids, pa.string()))
        if source.items is not None:
            name = data.text or "file"
            while normalize_name(name) in map(normalize_name, columns):
                name += "_input"
            columns[name] = to_arrow(list(map(_serialize_item, source.items)))
            settings |= {"text": name} if data.text else {"features": [name]}
        elif source.array is not None:
            settings |= {"labels": _SAVED_ROWS, **_write_array(source, target)}
        repeated = source.table.repeated if source.table else {}
        settings = write_rows(columns, [repeated.get(n, n) for n in columns], target) | settings
    return {f"data.{key}": value for key, value in settings.items()}


def write_rows(columns: dict[str, pa.Array], titles: list[str], folder: Path) -> dict[str, Any]:
    """Write a study's table, and return the settings that open it and nothing else."""
    with wrap_parse_errors("X", "table"):
        pq.write_table(pa.table(list(columns.values()), titles), folder / Path(_SAVED_ROWS).name)
    return {**dict.fromkeys(OPENING_SETTINGS), "path": _SAVED_ROWS}


def _other_columns(table: Table, labels: Table, non_features: Sequence[str]) -> dict[str, pa.Array]:
    """Return the columns of X that are not among the labels, with which they will share a file."""
    excluded = {*map(table.find, non_features), *table.index_columns}
    for label in labels.names:
        if (name := table.find(label)) and name not in excluded:
            if not np.array_equal(table.texts(name), labels.texts(label)):
                raise RecomboError(
                    f"X has a column {name}, and {label} is also the name of a factor in an "
                    "unnamed y. Give y as a data frame, with other names."
                )
            excluded.add(name)
    return table.columns([name for name in table.names if name not in excluded])


def _write_array(source: Source, folder: Path) -> dict[str, Any]:
    """Write the source's array, and return the settings that name it."""
    array = source.array
    key = source.reading.get("array", "")
    if source.array_names or key.startswith("obsm/"):
        names = source.array_names or list(map(str, range(array.shape[1])))
        obs = pd.DataFrame(index=source.given_ids() or source.numbered_ids())
        write_anndata(folder / "x.h5ad", array, obs, names, source.reading)
        return {"path": f"{SAVED_DATA_FOLDER}/x.h5ad", "features": [key]}
    with (folder / "x.npy").open("wb") as file:
        header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(block.tobytes() for block in lazy.blocks(array))
    return {"path": f"{SAVED_DATA_FOLDER}/x.npy"}


def _serialize_item(item: Any) -> str | bytes:
    """Make an item storable in Parquet: images become bytes, and paths become absolute."""
    if isinstance(item, Image.Image):
        image_format = "PNG" if item.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF"
        stream = io.BytesIO()
        ImageOps.exif_transpose(item).save(stream, image_format)
        return stream.getvalue()
    return os.path.abspath(item) if isinstance(item, Path) else item
