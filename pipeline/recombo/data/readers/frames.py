"""A pandas frame as a table."""

from contextlib import suppress

import pandas as pd
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.readers.cells import cells_of, plain
from recombo.data.readers.table import Table, told_apart


def frame_table(frame: pd.DataFrame, name: str) -> Table:
    if not frame.size:
        raise RecomboError(f"{name} needs at least one row and one column.")
    names, repeated = told_apart(str(title).strip() for title in frame.columns)
    columns = {n: _cells(column) for n, (_, column) in zip(names, frame.items(), strict=True)}
    return Table.of(name, columns, repeated=repeated)


def _cells(column: pd.Series) -> pa.Array:
    if column.dtype != object:
        with suppress(pa.ArrowException, TypeError, ValueError):
            return plain(pa.array(column))
    return cells_of(column.astype(object).where(column.notna(), None).tolist())
