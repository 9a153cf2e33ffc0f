"""Tabular inputs: their columns, the matching of new ones, and the rescaling for float32."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError, format_names
from recombo.data.kinds.base import Kind, Preset
from recombo.data.lazy import AnyRows, blocks, check_disk_space, collect
from recombo.data.leaks import determines_a_factor, find_label_codes
from recombo.data.readers.arrays import require_numbers
from recombo.data.readers.cells import MARK_NAMES
from recombo.data.readers.features import (
    FLOAT32_MAX,
    UNNAMED_COLUMN,
    Column,
    columns_of,
    decimal_mark,
    feature_blocks,
    feature_names,
    has_named_columns,
    select_features,
)
from recombo.data.readers.table import Request, Source, Table, deduplicate_names
from recombo.data.schema import InputSpec, evenly_spaced

if TYPE_CHECKING:
    from recombo.core.sections import Data

MAX_ROW_VALUES = 200_000
# An array that has less than this share of a model's features is other data, not filtered data.
_MIN_SHARE_PRESENT = 0.5
# float32 has seven digits. If a feature's magnitude exceeds its range by this factor, too few
# are left to resolve the range, so its minimum is subtracted first.
_MAX_MAGNITUDE_TO_RANGE = 1e4
# Beyond this magnitude, or below its inverse, sums of squares may overflow or underflow.
_MAX_MAGNITUDE = 2.0**40
# Codes of the labels are sought in a sample of this many values, or rows if that is more.
_CHECKED_VALUES, _MIN_CHECKED_ROWS = 1 << 20, 500


def _match_table(table: Table, spec: InputSpec, notes: list[str]) -> list[Column]:
    """Return the model's columns under their names in `table`. Only categories may be absent."""
    columns, present = columns_of(spec), set(table.names) - set(table.repeated)
    if not has_named_columns(spec) and table.names == list(map(str, range(spec.shape[0]))):
        return list(map(Column, table.names))
    if not present.issuperset(column.name for column in columns):
        for names in _name_lists(feature_names(spec), spec.options.get("reading", {})):
            if present.issuperset(names):
                return list(map(Column, names))
    absent = [c.name for c in columns if c.categories and not table.find(c.name)]
    present.update(absent if len(absent) < len(columns) else ())
    _note_absent(table.name, absent, notes)
    purpose = "a feature of the model"
    return [
        c if c.name in present else replace(c, name=table.require(c.name, purpose)) for c in columns
    ]


def _match_array(source: Source, spec: InputSpec) -> np.ndarray | None:
    """Return the array's column for each feature, or -1 if it is absent. None keeps their order."""
    expected, columns = feature_names(spec), columns_of(spec)
    if source.array_names and has_named_columns(spec):
        given = _name_lists(source.array_names, source.reading)
        # A repeated name, "a" and "a (2)", matches only by its order, so unique ids win a tie.
        given.sort(key=lambda names: sum(name.endswith(" (2)") for name in names))
        pairs = product(given, _name_lists(expected, spec.options.get("reading", {})))
        matches = (pd.Index(names).get_indexer(pd.Index(wanted)) for names, wanted in pairs)
        indices = max(matches, key=lambda found: (found >= 0).sum())
    else:
        is_number = np.repeat([not c.categories for c in columns], [c.width for c in columns])
        if is_number.all() or source.array.shape[1:] != (is_number.sum(),):
            return None
        # An array of numbers cannot hold the categories.
        indices = np.where(is_number, is_number.cumsum() - 1, -1)
    absent = [expected[index] for index in np.flatnonzero(indices < 0)]
    if source.array_names and len(absent) > (1 - _MIN_SHARE_PRESENT) * len(expected):
        raise RecomboError(
            f"{source.name} lacks the model's features {format_names(absent, 5)}, and has "
            f"{format_names(source.array_names, 5)}. Name them as in training."
        )
    _note_absent(source.name, absent, source.notes)
    return None if np.array_equal(indices, np.arange(source.array.shape[1])) else indices


def _name_lists(names: Sequence[str], reading: dict[str, list[list[str]]]) -> list[Sequence[str]]:
    """Return the features' names, and then their other names, such as gene ids."""
    return [names, *(deduplicate_names(aliases)[0] for aliases in reading.get("aliases", ()))]


def _note_absent(name: str, absent: list[str], notes: list[str]) -> None:
    if absent:
        notes.append(
            f"{name} lacks {len(absent)} of the model's features, which count as empty: "
            f"{format_names(absent, 10)}."
        )


@dataclass(frozen=True)
class Rescaling:
    """A stored feature is (value - offset) / scale. Both arrays are (features,)."""

    offsets: np.ndarray
    scales: np.ndarray

    @classmethod
    def of(cls, spec: InputSpec) -> "Rescaling":
        rescaling = cls(np.zeros(spec.shape), np.ones(spec.shape))
        for key, values in vars(rescaling).items():
            for index, value in spec.options.get(key, ()):
                values[index] = value
        return rescaling

    @property
    def is_changed(self) -> np.ndarray:
        return np.asarray((self.offsets != 0) | (self.scales != 1))

    def apply(self, values: np.ndarray) -> np.ndarray:
        if self.is_changed.any():
            values = ((values - self.offsets) / self.scales).clip(-FLOAT32_MAX, FLOAT32_MAX)
        return values.astype(np.float32, "C")

    def invert(self, stored: np.ndarray) -> np.ndarray:
        """Return float64 values in the user's units."""
        return np.asarray(stored * self.scales + self.offsets)


def _fit_rescaling(rows: AnyRows) -> dict[str, list[list[Any]]]:
    """Return the options "offsets" and "scales", as [index, value] pairs, if any are needed."""
    low = high = np.full(rows.shape[1], np.nan)
    for block in blocks(rows):
        low = np.fmin(low, np.fmin.reduce(block))
        high = np.fmax(high, np.fmax.reduce(block))
    is_large = np.abs(low) > _MAX_MAGNITUDE_TO_RANGE * (high - low)
    # Above 2**24, even different integers can round to the same float32 and look constant.
    is_shifted = is_large & ((high > low) | (np.abs(low) > 2**24))
    magnitudes = np.where(is_shifted, high - low, np.maximum(np.abs(low), np.abs(high)))
    is_scaled = (magnitudes > _MAX_MAGNITUDE) | (
        (magnitudes > 0) & (magnitudes < 1 / _MAX_MAGNITUDE)
    )
    # Dividing by a power of two loses no digit.
    scales = np.ldexp(1.0, np.frexp(np.nan_to_num(magnitudes))[1])
    options = {
        "offsets": [[int(index), float(low[index])] for index in np.flatnonzero(is_shifted)],
        "scales": [[int(index), float(scales[index])] for index in np.flatnonzero(is_scaled)],
    }
    return {key: pairs for key, pairs in options.items() if pairs}


class TableKind(Kind):
    """Numeric features, stored as float32 (features,), with NaN for missing values."""

    has_units = True
    caption = "Each stripe is one standardised feature."
    keeps_blank_rows = True

    def matches_dataset(self, source: Source, data: "Data") -> bool:
        return source.items is None

    def fit_convert(self, source: Source, data: "Data") -> tuple[InputSpec, AnyRows]:
        mark = None if data.decimal == "auto" else str(data.decimal)
        options: dict[str, Any] = {"decimal": data.decimal}
        if table := source.feature_table:
            columns = select_features(
                table, data.features, source.non_feature_columns, source.notes
            )
            if not columns:
                raise RecomboError(
                    f"{table.name} has no numeric or list column to use as a feature. Name a "
                    "column of text in data.text (--text), or else columns in data.features."
                )
            mark = mark or decimal_mark(table, columns)
            options["reading"] = {"mark": mark} if mark else {}
        else:
            if len(source.array.shape) < 2:
                raise RecomboError(
                    f"{source.name} has one axis, and needs a row for each input. "
                    "Reshape it to (-1, 1) if it is one feature."
                )
            options["reading"] = {"row_shape": list(source.array.shape[1:])}
            unnamed = Column(UNNAMED_COLUMN, math.prod(source.array.shape[1:]))
            columns = list(map(Column, source.array_names or ())) or [unnamed]

        def convert(**more: Any) -> tuple[InputSpec, AnyRows]:
            options.update(more, columns=[column.to_json() for column in columns])
            spec = InputSpec("table", (sum(column.width for column in columns),), dict(options))
            if spec.shape[0] > MAX_ROW_VALUES:
                raise RecomboError(
                    f"A row has {spec.shape[0]:,} values, and the limit is {MAX_ROW_VALUES:,}. "
                    "Choose fewer data.features."
                )
            return spec, _to_float32(source, spec, columns, mark)

        spec, rows = convert()
        if (is_code := _find_codes(source, rows, columns, bool(data.features))).any():
            # New rows lack a column that follows their labels, but an array keeps its width.
            if table:
                starts = np.cumsum([0, *(column.width for column in columns)])
                columns = list(compress(columns, ~np.logical_and.reduceat(is_code, starts[:-1])))
            del rows
            spec, rows = convert() if table else convert(ignored=np.flatnonzero(is_code).tolist())
        if names := [column.name for column in columns if column.categories]:
            source.notes.append(
                f"Categories, with a feature for each value: {format_names(names)}."
            )
        if rescaling := _fit_rescaling(rows):
            del rows
            spec, rows = convert(**rescaling)
        return spec, rows

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return [column.name for column in columns_of(spec)]

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        array, width = source.array, spec.shape[0]
        if source.items is not None:
            raise RecomboError(
                f"The model takes a table of {width} features, not {str(source.items[0])[:60]!r}."
            )
        if array is None:
            return source
        row_shape = tuple(spec.options.get("reading", {}).get("row_shape", [width]))
        if array.shape in ((width,), row_shape) and array.shape != (1, width):
            # A single row: add the batch axis.
            return Source(source.name, array=np.asarray(array)[None])
        if len(array.shape) == 1 and width == 1:
            return replace(source, array=np.asarray(array)[:, None])
        return source

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        if (table := source.feature_table) is None:
            return _to_float32(source, spec, [], None)
        reading = spec.options.get("reading", {})
        default_mark = spec.options.get("decimal", "auto")
        if default_mark == "auto":
            # The decimal mark inferred in training only applies to files with the same separator.
            same_separator = reading.get("separator") == table.reading.get("separator")
            default_mark = reading.get("mark") if same_separator else None
        columns = _match_table(table, spec, source.notes)
        return _to_float32(source, spec, columns, decimal_mark(table, columns, default_mark))

    def is_blank(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(np.isnan(rows).all(axis=1))

    def describe(self, spec: InputSpec) -> str:
        reading = spec.options.get("reading", {})
        names = [
            c.name if c.is_scalar else f"{c.name} ({c.width} values)" for c in columns_of(spec)
        ]
        mark = f", with a {MARK_NAMES[reading['mark']]}" if "mark" in reading else ""
        description = f"The features are {format_names(names, 12)}{mark}."
        if offsets := spec.options.get("offsets"):
            features = feature_names(spec)
            listing = format_names([features[index] for index, _ in offsets], 8)
            description += f" Counted from their lowest value, to keep their digits: {listing}."
        return description

    def to_user_format(self, rows: np.ndarray, spec: InputSpec) -> Any:
        """Return a DataFrame with the columns of training, lists and categories included."""
        features = np.asarray(rows, np.float32)
        rescaling = Rescaling.of(spec)
        is_rescaled = rescaling.is_changed
        restored = rescaling.invert(features) if is_rescaled.any() else features
        frame: dict[str, Any] = {}
        start = 0
        for column in columns_of(spec):
            span = slice(start, start + column.width)
            values = (restored if is_rescaled[span].any() else features)[:, span]
            if column.categories:
                frame[column.name] = _sample_categories(values, column.categories)
            else:
                frame[column.name] = values[:, 0] if column.is_scalar else list(values)
            start += column.width
        return pd.DataFrame(frame)


def _find_codes(
    source: Source, rows: AnyRows, columns: list[Column], are_named: bool
) -> np.ndarray:
    """(features,): those to leave out because they restate the labels."""
    indices = np.flatnonzero((source.labels >= 0).all(1))
    count = max(_MIN_CHECKED_ROWS, _CHECKED_VALUES // rows.shape[1])
    indices = indices[evenly_spaced(len(indices), count)]
    sample, labels = np.asarray(rows[indices]), source.labels[indices]
    is_code, start, names = find_label_codes(sample, labels, len(rows)), 0, list[str]()
    for column in columns:
        span = slice(start, start := start + column.width)
        if column.categories:
            is_code[span] = is_code[span].all() or determines_a_factor(sample[:, span], labels)
        elif source.feature_table:
            is_code[span] = is_code[span].all()
        names += compress(
            [column.name] if column.categories else column.feature_names, is_code[span]
        )
    # Data without any noise has nothing else to learn from.
    is_kept = are_named or (is_code | ~(np.abs(sample - sample[0]) > 0).any(0)).all()
    if names:
        fate = "may inflate the scores" if is_kept else "are used only if data.features names them"
        source.notes.append(
            f"These features reveal the labels, and {fate}: {format_names(names, 10)}."
        )
    return is_code & (not is_kept)


def _sample_categories(indicators: np.ndarray, categories: tuple[str, ...]) -> np.ndarray:
    """Decode (rows, categories) indicators. Generated ones may mark several categories, or none.

    Such a tie is broken at random, in proportion to how often each category is marked.
    """
    waiting_times = np.random.default_rng(0).exponential(size=indicators.shape)
    waiting_times /= indicators.mean(axis=0) + 1e-9
    is_marked = indicators == indicators.max(axis=1, keepdims=True)
    return np.array(categories, object)[np.where(is_marked, waiting_times, np.inf).argmin(axis=1)]


def _to_float32(
    source: Source, spec: InputSpec, columns: list[Column], mark: str | None
) -> AnyRows:
    """Read (rows, features) and rescale them. A table needs its `columns` and decimal `mark`."""
    check_disk_space(4 * len(source) * spec.shape[0], source.name)
    if table := source.feature_table:
        batches = feature_blocks(table, columns, mark or ".", source.notes)
    else:
        batches = _array_blocks(source, spec)
    return collect(map(Rescaling.of(spec).apply, batches))


def _array_blocks(source: Source, spec: InputSpec) -> Iterator[np.ndarray]:
    """Validate the source's array and yield blocks (rows, features), in training column order."""
    array = source.array
    require_numbers(array, source.name)
    indices = _match_array(source, spec)
    if indices is None and (len(array.shape) < 2 or math.prod(array.shape[1:]) != spec.shape[0]):
        raise RecomboError(
            f"{source.name} has shape {array.shape}, and the model takes {spec.shape[0]} "
            "features a row."
        )
    start = 0
    for block in blocks(array):
        values = block.reshape(len(block), -1)
        if indices is not None:
            values = np.where(indices < 0, np.nan, values[:, indices])
        if ignored := spec.options.get("ignored"):
            values = np.where(np.isin(np.arange(values.shape[1]), ignored), 0, values)
        for row in np.flatnonzero((np.abs(values) > np.float64(FLOAT32_MAX)).any(1))[:1]:
            raise RecomboError(
                f"{source.name}, row {start + row + 1}: a value is infinite, or above "
                f"{FLOAT32_MAX:.1e}. Use NaN for a gap."
            )
        start += len(block)
        yield values


class FeatureKind(Kind):
    """Principal components of any other kind of input, stored as float32 (components,)."""

    caption = "Each stripe is one principal component of the features."
    # The components are already scaled.
    full_scale = 1.0

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        return ["interacting", "sum"]

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("linear", 64, slot_size=24, batch_size=128, steps=400, reconstruction_scale=8)
