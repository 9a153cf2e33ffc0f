"""Writes predictions and imagined rows, in the format that a path's suffix names."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from recombo.core.errors import RecomboError
from recombo.core.files import replacing
from recombo.data.readers.annotated import write_anndata

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_TILE_SIDE, _GAP = 96, 4


def check_destination(path: Path, source: Path) -> None:
    _check_suffix(path, _SUFFIXES)
    if path.exists() and source.exists() and path.samefile(source):
        raise RecomboError(f"{path} is the input, which would be lost. Choose another -o.")


def _check_suffix(path: Path, suffixes: Sequence[str]) -> None:
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise RecomboError(f"Cannot write {path}. Name a file that ends in {', '.join(suffixes)}.")


def write_imagined(rendered: Any, levels: dict[str, str], path: Path) -> None:
    """`rendered` is what a kind gives: a frame, strings, pictures or spectrograms."""
    suffix = path.suffix.lower()
    if isinstance(rendered, np.ndarray):
        _check_suffix(path, (".png", ".npy", ".npz"))
    elif isinstance(rendered, pd.DataFrame):
        _check_suffix(path, (*_SUFFIXES, ".h5ad", ".npy", ".npz"))
    else:
        _check_suffix(path, _SUFFIXES)
        rendered = pd.DataFrame({"text": rendered})
    if suffix in _SUFFIXES:
        labels = pd.DataFrame(levels, rendered.index)
        return write_predictions(pd.concat([labels, rendered], axis=1), path)
    values, names = _flattened(rendered) if isinstance(rendered, pd.DataFrame) else (rendered, [])
    with replacing(path) as partial:
        if suffix == ".h5ad":
            return write_anndata(partial, values, names, levels)
        with partial.open("wb") as file:
            if suffix == ".png":
                _contact_sheet(values).save(file, "PNG")
            elif suffix == ".npy":
                np.save(file, values)
            else:
                arrays: dict[str, Any] = {
                    f"labels/{f}": np.full(len(values), own) for f, own in levels.items()
                }
                np.savez(file, x=values, **arrays)


def _flattened(frame: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    """A column of lists becomes a column for each of their values."""
    columns = {name: np.stack(own) if own.dtype == object else own for name, own in frame.items()}
    names = [
        f"{name}_{at}" if own.ndim > 1 else str(name)
        for name, own in columns.items()
        for at in range(math.prod(own.shape[1:]))
    ]
    return np.column_stack(list(columns.values())), names


def _contact_sheet(pictures: np.ndarray) -> Image.Image:
    if pictures.dtype != np.uint8:
        # Spectrograms share one scale, and pitch runs upwards.
        low, high = pictures.min(), pictures.max()
        pictures = (255 * (pictures[:, ::-1] - low) / ((high - low) or 1)).round().astype(np.uint8)
    zoom, across = max(1, _TILE_SIDE // max(pictures.shape[1:3])), math.ceil(len(pictures) ** 0.5)
    height, width = (zoom * side + _GAP for side in pictures.shape[1:3])
    size = (across * width + _GAP, math.ceil(len(pictures) / across) * height + _GAP)
    sheet = Image.new("RGB", size, "white")
    for at, pixels in enumerate(pictures):
        corner = (at % across * width + _GAP, at // across * height + _GAP)
        sheet.paste(Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1)), corner)
    return sheet


def write_predictions(frame: pd.DataFrame, path: Path) -> None:
    suffix = path.suffix.lower()
    with replacing(path) as partial:
        if suffix == ".parquet":
            frame.to_parquet(partial, index=False)
        elif suffix == ".jsonl":
            frame.to_json(partial, orient="records", lines=True, force_ascii=False)
        else:
            frame.rename(columns=_as_text).apply(_as_texts).to_csv(
                partial, sep="\t" if suffix == ".tsv" else ",", index=False
            )


def _as_texts(column: pd.Series) -> pd.Series:
    return column if pd.api.types.is_numeric_dtype(column) else column.map(_as_text)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run =1+1 as a formula. After an apostrophe it is text."""
    if isinstance(cell, np.ndarray):
        # NumPy would leave out the middle of a long one.
        return f"[{', '.join(map(str, cell))}]"
    is_formula = isinstance(cell, str) and re.match(r"[=@\t\r]|[-+](?!\d*\.?\d*$)", cell)
    return f"'{cell}" if is_formula else cell
