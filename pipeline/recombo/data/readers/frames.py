"""Converts a pandas DataFrame to a Table."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.readers.cells import simplify_array, to_arrow
from recombo.data.readers.table import Table, deduplicate_names


def frame_table(frame: pd.DataFrame, name: str) -> Table:
    """Convert a DataFrame to a Table, which messages will call `name`."""
    if not frame.size:
        raise RecomboError(f"{name} needs at least one row and one column.")
    names, repeated = deduplicate_names(str(title).strip() for title in frame.columns)
    arrays = [series_to_arrow(column) for _, column in frame.items()]
    return Table.from_columns(name, dict(zip(names, arrays, strict=True)), repeated=repeated)


def column_texts(column: Any, name: str) -> np.ndarray:
    """Convert labels to strings as the table readers do. A missing label becomes None."""
    return frame_table(pd.DataFrame({"values": column}), name).texts("values")


def series_to_arrow(column: pd.Series) -> pa.Array:
    if column.dtype != object:
        with suppress(pa.ArrowException, TypeError, ValueError):
            return simplify_array(pa.array(column))
    return to_arrow(column.astype(object).where(column.notna(), None).tolist())
