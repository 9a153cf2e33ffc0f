"""Finds what would inflate a score: duplicate rows, codes of the labels, and repeated subjects."""

import hashlib
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from recombo.data.grid import combination_ids
from recombo.data.lazy import AnyRows, blocks
from recombo.data.schema import Samples, evenly_spaced

# With fewer rows for each value, a column may follow the labels by chance.
_MIN_ROWS_PER_VALUE = 4
# Fewer values than this are no serial numbers, and too few subjects to split by.
_MIN_IDENTIFIERS = 6
# The nearest neighbours are sought in a sample of this size.
_MAX_ROWS, _MAX_ROWS_PER_SUBJECT, _MAX_COLUMNS = 1500, 30, 4096


def row_digests(inputs: AnyRows) -> np.ndarray:
    """The SHA-1 digest of each row, shape (rows,)."""
    parts = [np.zeros(0, "S20")]
    for block in blocks(inputs):
        # Adding zero turns -0.0 into 0.0.
        rows = np.ascontiguousarray(block + 0 if block.dtype.kind == "f" else block)
        digests = [hashlib.sha1(row, usedforsecurity=False).digest() for row in rows]
        parts.append(np.array(digests, "S20"))
    return np.concatenate(parts)


def first_occurrence(inputs: AnyRows) -> np.ndarray:
    """For each row, the index of the first row that equals it."""
    _, first, inverse = np.unique(row_digests(inputs), return_index=True, return_inverse=True)
    return first[inverse]


def secret_generator(rows: np.ndarray) -> np.random.Generator:
    """Seeded by the rows, so that its draws repeat, but nobody without the rows can undo them."""
    return np.random.default_rng(list(hashlib.sha256(rows.tobytes()).digest()))


def find_label_codes(rows: np.ndarray, labels: np.ndarray, row_count: int) -> np.ndarray:
    """(columns,): whether a feature is a code of the labels, or a serial number in their order.

    A measurement varies among rows with the same label, and a code does not. `rows` is an evenly
    spaced sample of `row_count` rows, and `labels` is (rows, factors).
    """
    is_code = np.zeros(rows.shape[1], bool)
    ordered = np.sort(rows, axis=0)
    steps, in_file = np.diff(ordered, axis=0), np.diff(rows, axis=0)
    is_serial = (steps > 0).all(0) & (ordered[-1] - ordered[0] < 10 * row_count)
    is_serial |= (in_file >= 0).all(0) | (in_file <= 0).all(0)
    is_serial &= (rows == rows.round()).all(0) & ((steps > 0).sum(0) >= _MIN_IDENTIFIERS)
    for levels in (*labels.T, combination_ids(labels)):
        order = np.argsort(levels, kind="stable")
        is_pair = np.diff(levels[order]) == 0
        first, second = rows[order[:-1][is_pair]], rows[order[1:][is_pair]]
        for column in np.flatnonzero(~(np.abs(first - second) > 0).any(0)):
            counts = pd.Series(first[:, column]).value_counts()
            is_code[column] |= counts.iloc[1:].sum() >= _MIN_ROWS_PER_VALUE
        count = len(np.unique(levels))
        if 1 < count <= len(rows) / _MIN_ROWS_PER_VALUE:
            by_value = levels[np.argsort(rows[:, is_serial], axis=0, kind="stable")]
            is_code[is_serial] |= np.count_nonzero(np.diff(by_value, axis=0), axis=0) < count
    return is_code


def determines_a_factor(indicators: np.ndarray, labels: np.ndarray) -> bool:
    """Whether each category of a one-hot (rows, categories) column has one level of some factor."""
    rows, categories = np.nonzero(indicators == 1)
    levels = pd.DataFrame(labels[rows])
    is_determined = (levels.groupby(categories).nunique().max() == 1) & (levels.nunique() > 1)
    return bool(is_determined.any()) and len(rows) >= _MIN_ROWS_PER_VALUE * len(set(categories))


def subject_effect(
    subjects: np.ndarray, labels: np.ndarray, inputs: AnyRows, skipped: Sequence[int]
) -> float:
    """Cohen's kappa of a row's nearest neighbour being of its own subject, or 0 if that is chance.

    `subjects` has a number for each of the first rows, or -1. The levels' effects are removed from
    the inputs, and the `skipped` features are ignored. Chance is a random row of the neighbour's
    combination, so a column that only follows the labels gets 0.
    """
    rows = pd.DataFrame({"subject": subjects, "cell": combination_ids(labels[: len(subjects)])})
    rows = rows[(subjects >= 0) & rows.duplicated("subject", keep=False)]
    if rows["subject"].nunique() < _MIN_IDENTIFIERS:
        return 0.0
    # Sorting by combination puts subjects that could be confused into the same sample.
    rows = rows.assign(first=rows.groupby("subject")["cell"].transform("min"))
    rows = rows.groupby("subject").head(_MAX_ROWS_PER_SUBJECT).sort_values(["first", "subject"])
    rows = rows[:_MAX_ROWS].sort_index()
    values = np.asarray(inputs[rows.index.to_numpy()]).reshape(len(rows), -1)
    values = np.delete(values, skipped, axis=1)
    values = values[:, evenly_spaced(values.shape[1], _MAX_COLUMNS)].astype(float)
    # Copies stay in one split anyway.
    is_original = first_occurrence(np.ascontiguousarray(values)) == np.arange(len(rows))
    rows, residuals = rows[is_original], pd.DataFrame(values[is_original])
    for levels in labels[rows.index].T:
        residuals -= residuals.groupby(levels).transform("mean")
    points = (residuals / residuals.std()).fillna(0).clip(-5, 5).to_numpy()
    distances = np.square(points).sum(1) - 2 * points @ points.T
    np.fill_diagonal(distances, np.inf)
    nearest, subject, cell = distances.argmin(1), rows["subject"].values, rows["cell"].values
    is_candidate = (cell[nearest, None] == cell) & ~np.eye(len(rows), dtype=bool)
    chance = (is_candidate & (subject[:, None] == subject)).sum(1) / is_candidate.sum(1).clip(min=1)
    excess = (subject[nearest] == subject).sum() - chance.sum()
    is_significant = excess > 5 * np.sqrt(1 + chance @ (1 - chance))
    return float(excess / (1 - chance).sum()) if is_significant else 0.0


def unit_ids(samples: Samples) -> np.ndarray:
    """Each row's unit id: its connected component, where a shared group or input links rows."""
    originals, groups = first_occurrence(samples.inputs), pd.factorize(samples.sources[:, 0])[0]
    first_in_group = np.unique(groups, return_index=True)[1][groups]
    # Most rows link only to themselves. Leaving those links out keeps the graph small.
    linked_rows = np.stack([first_in_group, originals])
    is_link = linked_rows != np.arange(len(samples))
    rows, linked_rows = is_link.nonzero()[1], linked_rows[is_link]
    graph = coo_array((np.ones(len(rows), bool), (rows, linked_rows)), shape=(len(samples),) * 2)
    return connected_components(graph, directed=False)[1]
