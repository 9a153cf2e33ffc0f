"""Finds rows that would distort a fit: those that are not data, and repeated subjects."""

from collections.abc import Iterator
from itertools import takewhile

import numpy as np
import pandas as pd
import pyarrow as pa

from recombo.core.errors import RecomboError
from recombo.data.columns import columns_of
from recombo.data.kinds import KINDS
from recombo.data.lazy import AnyRows, blocks
from recombo.data.leaks import PREFIX, subject_effect
from recombo.data.readers.cells import MIXED, label_text, map_cells
from recombo.data.readers.media import item_name
from recombo.data.readers.source import Source
from recombo.data.schema import InputSpec, Samples

_MAX_ROWS = 100_000
# A table with more columns of whole numbers than this holds counts, and not ids.
_MAX_WHOLE_COLUMNS = 20
# The smallest `subject_effect` that stops. A feature may well go with the others, so it needs more.
_MIN_EFFECT, _MIN_FEATURE_EFFECT = 0.2, 0.6


def flag_non_data(source: Source, rows: AnyRows, spec: InputSpec, notes: list[str]) -> np.ndarray:
    """Add a note for each kind of such row. Returns a mask of the blank ones, (n_rows,)."""
    kind = KINDS[spec.kind]
    is_blank = np.concatenate([kind.is_blank(block) for block in blocks(rows)])
    if is_blank.any():
        row = int(is_blank.argmax())
        example = item_name(source.items[row] if source.items else None, source, row)
        notes.append(f"{is_blank.sum()} row(s) {kind.blank_description}, such as {example}.")
    notes += [
        f"{source.where(row)} equals the total or the mean of the rows above it. If it is not "
        "data, remove it."
        for row in kind.summary_rows(rows, spec)
    ]
    return is_blank


def refuse_repeated_subjects(source: Source, samples: Samples, are_features_named: bool) -> None:
    """Raises if the rows that share a value of some column are more alike than their labels say."""
    if source.table is None:
        return
    features, possible_ids = _possible_ids(samples) if source.feature_table else ([], {})
    used = {*map(source.table.find, source.non_feature_columns), *features}
    names = [name for name in source.table.names if name not in used]
    if not are_features_named:
        names += possible_ids
    is_labelled = samples.labels.min(1) >= 0
    for name, setting, texts in _candidates(source, names):
        subjects = np.where(is_labelled[: len(texts)], texts.factorize()[0], -1)
        skipped = [index for indices in possible_ids.values() for index in indices]
        effect = subject_effect(subjects, samples.labels.clip(min=0), samples.inputs, skipped)
        if effect >= (_MIN_FEATURE_EFFECT if name in features else _MIN_EFFECT):
            raise RecomboError(
                f"Rows with the same {name}, such as {texts.mode()[0]!r:.40}, are alike, like "
                "repeats of one subject. Training and testing on them both would inflate the "
                f"scores. Set data.group (--group, or `groups` in Python) to {setting!r}. If new "
                "rows will be of these same ones, set it to 'none'."
            )


def _possible_ids(samples: Samples) -> tuple[list[str], dict[str, range]]:
    """The feature columns, and the indices of those that are categories or whole numbers."""
    columns = columns_of(samples.schema.input)
    rows = np.nan_to_num(np.asarray(samples.subsample(1000).inputs))
    is_whole, start, indices = (rows == rows.round()).all(0), 0, {}
    for column in columns:
        if column.categories or (column.is_scalar and is_whole[start]):
            indices[column.name] = range(start, start + column.width)
        start += column.width
    has_measurements = len(indices) <= min(_MAX_WHOLE_COLUMNS, len(columns) - 1)
    return [column.name for column in columns], indices if has_measurements else {}


def _candidates(source: Source, names: list[str]) -> Iterator[tuple[str, str, pd.Series]]:
    """Each column's name, a value of data.group, and the groups that this gives the first rows."""
    assert source.table is not None
    head = source.table.head() if names else {}
    names = [name for name in names if _may_hold_ids(head[name].type)]
    batches = takewhile(lambda pair: pair[0] < _MAX_ROWS, source.table.iter_batches(names))
    parts = [{name: map_cells(batch[name], label_text) for name in names} for _, batch in batches]
    for name in names:
        texts = pd.Series(np.concatenate([part[name] for part in parts]), dtype=object)
        yield name, name, texts
        prefixes = texts.str.extract(PREFIX, expand=False)
        if prefixes.nunique() < texts.nunique():
            yield f"start of {name}", f"{name}:{PREFIX.pattern}", prefixes


def _may_hold_ids(data_type: pa.DataType) -> bool:
    is_number = pa.types.is_integer(data_type) or pa.types.is_floating(data_type)
    return is_number or data_type in (pa.string(), MIXED)
