"""Rows of measurements: float32 (features,), with NaN for a gap."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.kinds.base import Kind, Preset
from recombo.data.lazy import AnyRows, blocks, collect
from recombo.data.limits import check_room, check_width
from recombo.data.readers.arrays import require_numbers
from recombo.data.readers.features import LARGEST, feature_blocks, feature_widths
from recombo.data.readers.numeric import MARK_NAMES, decimal_mark
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table import Table, listed
from recombo.data.schema import InputSpec

if TYPE_CHECKING:
    from recombo.core.settings import Data

# The column that stands for an array whose values have no names.
_UNNAMED = "x"
# float32 has seven digits. Values this many times their spread keep too few for it.
_FAR_FROM_ZERO = 1e4


class TableKind(Kind):
    has_units = True
    caption = "Each stripe is one standardised feature."
    keeps_blank_rows = True

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("mlp", 128, 16, 64, 800, 400, 3)

    def claims(self, source: Source, data: "Data") -> bool:
        return source.items is None

    def learn(self, source: Source, data: "Data", notes: list[str]) -> tuple[InputSpec, AnyRows]:
        options: dict[str, Any] = {"decimal": data.decimal}
        if table := source.columns:
            widths = feature_widths(table, data.features, source.taken, notes)
            is_told = data.decimal != "auto"
            mark = data.decimal if is_told else decimal_mark(table, _singles(widths))
            options["reading"] = {"mark": mark} if mark else {}
        else:
            require_numbers(source.array, source.name)
            if len(source.array.shape) < 2:
                raise RecomboError(
                    f"{source.name} has one axis, and needs a row for each input. "
                    "Reshape it to (-1, 1) if it is one feature."
                )
            options["reading"] = {"row_shape": list(source.array.shape[1:])}
            whole = {_UNNAMED: math.prod(source.array.shape[1:])}
            widths, mark = dict.fromkeys(source.array_names or (), 1) or whole, None
        options["columns"] = [{"name": name, "width": width} for name, width in widths.items()]
        spec = InputSpec("table", (sum(widths.values()),), options)
        check_width(spec.shape[0])
        rows = _stored(source, spec, mark)
        if offsets := _offsets(rows):
            spec = replace(spec, options={**options, "offsets": offsets})
            del rows
            return spec, _stored(source, spec, mark)
        return spec, rows

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return list(_widths(spec))

    def select(self, source: Source, request: Request, spec: InputSpec) -> Source:
        array, width = source.array, spec.shape[0]
        if source.items is not None:
            raise RecomboError(
                f"The model takes a table of {width} features, not {str(source.items[0])[:60]!r}."
            )
        shapes = [(width,), tuple(spec.options.get("reading", {}).get("row_shape", [width]))]
        if array is not None and array.shape in shapes and array.shape != (1, width):
            # One row, without an axis for rows.
            return Source(source.name, array=np.asarray(array)[None])
        if array is not None and len(array.shape) == 1:
            return replace(source, array=np.asarray(array)[:, None]) if width == 1 else source
        return source

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        table, reading = source.columns, spec.options.get("reading", {})
        if table is None:
            return _stored(source, spec, None)
        # A mark that was only learnt says nothing of a file that was saved another way.
        is_alike = reading.get("separator") == table.reading.get("separator")
        told = spec.options.get("decimal", "auto")
        usual = told if told != "auto" else reading.get("mark") if is_alike else None
        return _stored(source, spec, decimal_mark(table, _singles(_found(table, spec)), usual))

    def describe(self, spec: InputSpec) -> str:
        reading, widths = spec.options.get("reading", {}), _widths(spec)
        names = [name + f" ({width} values)" * (width > 1) for name, width in widths.items()]
        mark = f", with a {MARK_NAMES[reading['mark']]}" if "mark" in reading else ""
        owners = np.repeat(list(widths), list(widths.values()))
        moved = list(dict.fromkeys(owners[at] for at, _ in spec.options.get("offsets", ())))
        far = f" Counted from their lowest value, to keep their digits: {listed(moved, 8)}."
        return f"The features are {listed(names, 12)}{mark}." + far * bool(moved)

    def rendered(self, rows: np.ndarray, spec: InputSpec) -> Any:
        """A column of lists stays one, so that the frame can be predicted on."""
        import pandas as pd

        values, columns, start = np.asarray(rows, np.float32), {}, 0
        offsets = _offset_row(spec)
        for name, width in _widths(spec).items():
            own, moved = values[:, start : start + width], offsets[start : start + width]
            own = own + moved if moved.any() else own
            columns[name] = own[:, 0] if width == 1 else list(own)
            start += width
        return pd.DataFrame(columns)


def _widths(spec: InputSpec) -> dict[str, int]:
    columns = spec.options.get("columns") or [{"name": _UNNAMED, "width": spec.shape[0]}]
    return {column["name"]: column["width"] for column in columns}


def _singles(widths: dict[str, int]) -> list[str]:
    return [name for name, width in widths.items() if width == 1]


def _found(table: Table, spec: InputSpec) -> dict[str, int]:
    """The features that a model was trained on, in its order, whatever else the table has."""
    widths, present = _widths(spec), set(table.names) - set(table.repeated)
    if list(widths) == [_UNNAMED] and list(table.names) == list(map(str, range(spec.shape[0]))):
        return dict.fromkeys(table.names, 1)
    return {
        name if name in present else table.require(name, "a feature of the model"): width
        for name, width in widths.items()
    }


def _offset_row(spec: InputSpec) -> np.ndarray:
    row = np.zeros(spec.shape)
    for at, offset in spec.options.get("offsets", ()):
        row[at] = offset
    return row


def _offsets(rows: AnyRows) -> list[list[Any]]:
    """The position and the lowest value of each feature whose spread float32 would lose."""
    low = high = np.full(rows.shape[1], np.nan)
    for block in blocks(rows):
        low, high = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block))
    # Past 2**24, even whole numbers that differ can look constant.
    is_far = (np.abs(low) > _FAR_FROM_ZERO * (high - low)) & ((high > low) | (np.abs(low) > 2**24))
    return [[int(at), float(low[at])] for at in np.flatnonzero(is_far)]


def _stored(source: Source, spec: InputSpec, mark: str | None) -> AnyRows:
    check_room(4 * len(source) * spec.shape[0], source.name)
    table, offsets = source.columns, _offset_row(spec)
    parts = (
        feature_blocks(table, _found(table, spec), mark or ".")
        if table
        else _array_blocks(source, spec)
    )
    return collect(
        (part - offsets if offsets.any() else part).astype(np.float32, "C") for part in parts
    )


def _array_blocks(source: Source, spec: InputSpec) -> Iterator[np.ndarray]:
    array, names, wanted = source.array, source.array_names, list(_widths(spec))
    require_numbers(array, source.name)
    if names and names != wanted and wanted != [_UNNAMED]:
        places = {name: at for at, name in enumerate(names)}
        if lacking := [name for name in wanted if name not in places]:
            raise RecomboError(f"{source.name} lacks the model's features {listed(lacking, 5)}.")
        array = array.columns([places[name] for name in wanted])
    if len(array.shape) < 2 or math.prod(array.shape[1:]) != spec.shape[0]:
        raise RecomboError(
            f"{source.name} has shape {array.shape}, and the model takes {spec.shape[0]} "
            "features a row."
        )
    before = 0
    for block in blocks(array):
        values = block.reshape(len(block), -1)
        if values.dtype.kind == "f" and (is_bad := np.abs(values) > np.float64(LARGEST)).any():
            where = f"{source.name}, row {before + is_bad.any(1).argmax() + 1}"
            raise RecomboError(f"{where}: a value is infinite. Use NaN for a gap.")
        before += len(block)
        yield values
