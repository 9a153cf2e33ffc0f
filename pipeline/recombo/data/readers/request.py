"""What a reader is asked to look for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    # Columns that are expected. They tell a header from title rows, and one sheet from another.
    columns: Sequence[str] = ()
    # Globs for the columns or the array that hold the inputs.
    features: Sequence[str] | None = None
    sheet: str | None = None
    encoding: str | None = None
    # Those of the files that may each be one input.
    suffixes: frozenset[str] = frozenset()
    # Whether some bytes are such a file.
    recognises: Callable[[bytes], bool] = bool
    # New inputs follow the training data's sheet, encoding and array only where they can.
    is_new: bool = False
    keeps_blank_rows: bool = False
    # Whether the first rows of a table are enough.
    peeks: bool = False
