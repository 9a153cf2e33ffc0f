"""Writes predictions and generated samples to a file, in the format given by its suffix."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from recombo.core.errors import RecomboError
from recombo.core.files import replacing
from recombo.core.text import escape_formula
from recombo.data.readers.arrays import write_anndata
from recombo.data.readers.features import columns_of, feature_names
from recombo.data.schema import InputSpec, Schema

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_SYNTHETIC = "synthetic"
# The layout of a grid of images, in pixels. Small images are enlarged up to the tile size.
_TILE_SIZE = 96
_TILE_GAP = 4


def check_destination(path: Path, source: Path) -> None:
    """Raise an error if `path` is not a supported table file, or would overwrite `source`."""
    _check_suffix(path, _TABLE_SUFFIXES)
    check_not_source(path, source)


def check_not_source(path: Path, source: Path) -> None:
    """Raise an error if `path` is the input, or any file of an input folder."""
    if not (path.exists() and source.exists()):
        return
    is_inside = Path(os.path.abspath(path)).is_relative_to(os.path.abspath(source))
    files = [source, *source.rglob("*")]
    if is_inside or any(file.exists() and path.samefile(file) for file in files):
        raise RecomboError(f"{path} is part of the input, which would be lost. Choose another -o.")


def _check_suffix(path: Path, suffixes: Sequence[str]) -> None:
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise RecomboError(f"Cannot write {path}. Name a file that ends in {', '.join(suffixes)}.")


def write_imagined(samples: Any, labels: pd.DataFrame, path: Path, spec: InputSpec) -> None:
    """Write generated samples with their `labels`, and mark them as synthetic.

    `samples` is a DataFrame, a list of strings, or an array of images or spectrograms. `labels` has
    a column for each factor, and may have an index called id. `spec` describes the model's inputs,
    so that the file can be read as they were. A .npy file has no place for labels or the mark.
    """
    suffix = path.suffix.lower()
    if isinstance(samples, np.ndarray):
        _check_suffix(path, (".png", ".npy", ".npz"))
    elif isinstance(samples, pd.DataFrame):
        _check_suffix(path, (*_TABLE_SUFFIXES, ".h5ad", ".npy", ".npz"))
    else:
        _check_suffix(path, _TABLE_SUFFIXES)
        samples = pd.DataFrame({"text": samples})
    if suffix in _TABLE_SUFFIXES:
        labels = labels.set_axis(factor_titles(list(labels), list(samples)), axis=1)
        has_ids = labels.index.name == "id" and "id" not in samples
        parts = [labels.reset_index(drop=not has_ids), samples.reset_index(drop=True)]
        return write_predictions(_marked_as_synthetic(pd.concat(parts, axis=1)), path)
    values, names = _flatten(samples, spec) if isinstance(samples, pd.DataFrame) else (samples, [])
    with replacing(path) as temporary:
        if suffix == ".h5ad":
            obs = _marked_as_synthetic(labels)
            if obs.index.name != "id":
                obs.index = pd.Index([f"row-{row + 1}" for row in range(len(values))])
            return write_anndata(temporary, values, obs, names, spec.options.get("reading", {}))
        with temporary.open("wb") as file:
            if suffix == ".png":
                metadata = PngInfo()
                metadata.add_text(_SYNTHETIC, "true")
                _make_image_grid(values).save(file, "PNG", pnginfo=metadata)
            elif suffix == ".npy":
                np.save(file, values)
            else:
                label_arrays: dict[str, Any] = {
                    f"labels/{factor}": column.to_numpy(str)
                    for factor, column in _marked_as_synthetic(labels).items()
                }
                np.savez(file, x=values, **label_arrays)


def _marked_as_synthetic(frame: pd.DataFrame) -> pd.DataFrame:
    name = f"recombo_{_SYNTHETIC}" if _SYNTHETIC in frame else _SYNTHETIC
    return pd.concat([frame, pd.DataFrame({name: True}, frame.index)], axis=1)


def factor_titles(factors: Sequence[str], other_columns: Sequence[str]) -> list[str]:
    """Return a column title for each factor: its name, or NAME_level if another column has that."""
    taken = {*other_columns, *factors}
    titles = []
    for factor in factors:
        title = factor
        while factor in other_columns and title in taken:
            title += "_level"
        titles.append(title)
    return titles


def combination_frame(
    schema: Schema, labels: np.ndarray, columns: dict[str, np.ndarray], reserved: Sequence[str] = ()
) -> pd.DataFrame:
    """The level names of the (rows, factors) `labels`, and then `columns`."""
    titles = factor_titles(list(schema.factors), [*columns, *reserved])
    factors = zip(titles, schema.factors.values(), labels.T, strict=True)
    names = {title: np.array(levels, object)[indices] for title, levels, indices in factors}
    return pd.DataFrame(names | columns)


def _flatten(frame: pd.DataFrame, spec: InputSpec) -> tuple[np.ndarray, list[str]]:
    """Convert a frame to a 2-D array and its column names, expanding lists and categories."""
    if "columns" not in spec.options:
        return frame.to_numpy(), list(frame)
    parts = []
    for column in columns_of(spec):
        cells = frame[column.name].to_numpy()
        if column.categories:
            parts.append(cells[:, None] == np.array(column.categories, object))
        else:
            parts.append(cells if column.is_scalar else np.stack(cells))
    return np.column_stack(parts).astype(np.result_type(np.float32, *parts)), feature_names(spec)


def _make_image_grid(images: np.ndarray) -> Image.Image:
    """Tile images or spectrograms, of shape (n, height, width[, channels]), into one image."""
    if images.dtype != np.uint8:
        # Spectrograms share one intensity scale, and are flipped so that frequency runs upwards.
        low, high = images.min(), images.max()
        images = (255 * (images[:, ::-1] - low) / ((high - low) or 1)).round().astype(np.uint8)
    zoom = max(1, _TILE_SIZE // max(images.shape[1:3]))
    height, width = (zoom * size + _TILE_GAP for size in images.shape[1:3])
    n_columns = math.ceil(len(images) ** 0.5)
    n_rows = math.ceil(len(images) / n_columns)
    grid = Image.new("RGB", (n_columns * width + _TILE_GAP, n_rows * height + _TILE_GAP), "white")
    for index, pixels in enumerate(images):
        row, column = divmod(index, n_columns)
        corner = (column * width + _TILE_GAP, row * height + _TILE_GAP)
        grid.paste(Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1)), corner)
    return grid


def write_predictions(frame: pd.DataFrame, path: Path) -> None:
    """Write a frame atomically as Parquet, JSON Lines, TSV or CSV."""
    suffix = path.suffix.lower()
    with replacing(path) as temporary:
        if suffix == ".parquet":
            frame.to_parquet(temporary, index=False)
        elif suffix == ".jsonl":
            _write_json_lines(frame, temporary)
        else:
            formatted = frame.rename(columns=_format_cell).apply(_format_column)
            formatted.to_csv(temporary, sep="\t" if suffix == ".tsv" else ",", index=False)


def _write_json_lines(frame: pd.DataFrame, path: Path) -> None:
    """pandas' own writer keeps at most 15 decimals, which would turn a value of 1e-14 into 0."""
    is_finite = frame.notna() & ~np.isinf(frame.select_dtypes(float)).reindex_like(frame).eq(True)
    records = frame.astype(object).where(is_finite, None).to_dict("records")
    with path.open("w", encoding="utf-8") as file:
        for record in records:
            print(json.dumps(record, ensure_ascii=False, default=np.ndarray.tolist), file=file)


def _format_column(column: pd.Series) -> pd.Series:
    return column if pd.api.types.is_numeric_dtype(column) else column.map(_format_cell)


def _format_cell(cell: Any) -> Any:
    """Prepare a value for CSV: write lists and arrays in full, and escape spreadsheet formulas."""
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False)
    if isinstance(cell, np.ndarray):
        # str() would omit the middle of a long array.
        return f"[{', '.join(map(str, cell))}]"
    return escape_formula(cell) if isinstance(cell, str) else cell
