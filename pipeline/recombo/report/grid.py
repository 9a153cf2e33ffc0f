"""Lays the combinations of any number of factors out as a two-way table."""

from dataclasses import dataclass
from typing import Any

from recombo.data.schema import Schema


@dataclass(frozen=True)
class GridView:
    corner: str
    columns: list[str]
    # Each row's title, and its combinations as the audit describes them; None for a hole.
    rows: list[tuple[str, list[dict[str, Any] | None]]]
    caveat: str


def lay_out(
    schema: Schema, combinations: list[dict[str, Any]], most_rows: int, most_columns: int
) -> GridView:
    """The first factors run down and the last across, parted so that the table is not too tall."""
    by_levels = {tuple(combination["levels"]): combination for combination in combinations}

    def parted(at: int) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        return sorted({key[:at] for key in by_levels}), sorted({key[at:] for key in by_levels})

    def bulk(at: int) -> int:
        heads, tails = parted(at)
        return max(len(heads), 3 * len(tails))

    names, levels = list(schema.factors), list(schema.factors.values())
    at = min(range(len(names) - 1, 0, -1), key=bulk)
    heads, tails = parted(at)

    def title(key: tuple[int, ...], first: int) -> str:
        return " / ".join(levels[k][level] for k, level in enumerate(key, first))

    rows = [
        (title(head, 0), [by_levels.get(head + tail) for tail in tails[:most_columns]])
        for head in heads[:most_rows]
    ]
    is_cut = len(heads) > most_rows or len(tails) > most_columns
    return GridView(
        f"{' / '.join(names[:at])} ↓  {' / '.join(names[at:])} →",
        [title(tail, at) for tail in tails[:most_columns]],
        rows,
        f"Only a corner of the {len(heads)} × {len(tails)} table is shown." * is_cut,
    )
