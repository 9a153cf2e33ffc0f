"""Lays the combinations of any number of factors out as a two-way table."""

from dataclasses import dataclass
from typing import Any

from recombo.data.schema import Schema


@dataclass(frozen=True)
class GridView:
    corner: str
    columns: list[str]
    # Each row's title, and its cells as the audit describes them; None for a hole.
    rows: list[tuple[str, list[dict[str, Any] | None]]]
    caveat: str


def lay_out(
    schema: Schema, cells: list[dict[str, Any]], most_rows: int, most_columns: int
) -> GridView:
    """The last factor runs across; all the others run down, as far as they occur together."""
    *down, across = schema.factors
    by_levels = {tuple(cell["levels"]): cell for cell in cells}
    heads = sorted({levels[:-1] for levels in by_levels})
    columns = schema.factors[across]
    rows = [
        (
            " / ".join(schema.names_of((*head, 0))[:-1]),
            [by_levels.get((*head, last)) for last in range(min(len(columns), most_columns))],
        )
        for head in heads[:most_rows]
    ]
    is_cut = len(heads) > most_rows or len(columns) > most_columns
    caveat = f"Only a corner of the {len(heads)} × {len(columns)} table is shown." * is_cut
    return GridView(f"{' / '.join(down)} ↓  {across} →", list(columns[:most_columns]), rows, caveat)
