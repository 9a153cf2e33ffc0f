"""Writes predictions as CSV, TSV, JSON Lines or Parquet."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from recombo.core.errors import RecomboError
from recombo.core.files import replacing

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")


def check_destination(path: Path, source: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise RecomboError(f"Cannot write {path}. Name a file that ends in {', '.join(_SUFFIXES)}.")
    if path.exists() and source.exists() and path.samefile(source):
        raise RecomboError(f"{path} is the input, which would be lost. Choose another -o.")


def write_predictions(frame: pd.DataFrame, path: Path) -> None:
    suffix = path.suffix.lower()
    with replacing(path) as partial:
        if suffix == ".parquet":
            frame.to_parquet(partial, index=False)
        elif suffix == ".jsonl":
            frame.to_json(partial, orient="records", lines=True, force_ascii=False)
        else:
            frame.rename(columns=_as_text).map(_as_text).to_csv(
                partial, sep="\t" if suffix == ".tsv" else ",", index=False
            )


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run =1+1 as a formula. After an apostrophe it is text."""
    is_formula = isinstance(cell, str) and re.match(r"[=@\t\r]|[-+](?!\d*\.?\d*$)", cell)
    return f"'{cell}" if is_formula else cell
