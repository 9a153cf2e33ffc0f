"""Converts a user's training data to samples."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.settings import Data
from recombo.data.dataset import Dataset
from recombo.data.duplicates import made_identical
from recombo.data.kinds import KINDS
from recombo.data.limits import check_width
from recombo.data.readers import labels as labelling
from recombo.data.readers.media import with_any_files
from recombo.data.readers.paths import open_path
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table import Table
from recombo.data.readers.texts import with_texts
from recombo.data.schema import Samples, Schema


def request_for(data: Data, split_column: str | None = None) -> Request:
    named = [*data.modelled, (data.group or "").partition(":")[0], split_column, data.text]
    known = [kind.suffixes for kind in KINDS.values() if not data.text]
    # A pattern's suffix tells the inputs from other files beside them.
    own = [suffixes for suffixes in known if Path(data.pattern or "").suffix.lower() in suffixes]
    suffixes = frozenset[str]().union(*(own or known))

    def recognises(content: bytes) -> bool:
        return any(kind.recognises(content) for kind in KINDS.values())

    return Request(
        list(filter(None, named)), data.features, data.sheet, data.encoding, suffixes, recognises
    )


def open_source(data: Data, request: Request, study: Path) -> Source:
    assert data.path is not None
    path = study / Path(data.path).expanduser()
    labels = study / Path(data.labels).expanduser() if data.labels else None
    source = open_path(path, request, data.modelled, data.pattern, labels)
    if data.text:
        return with_texts(source, data.text, "named in data.text")
    return with_any_files(source, request)


def load_dataset(data: Data, split_column: str | None, study: Path) -> Dataset:
    labelling.check_factor_names(data.modelled)
    request = request_for(data, split_column)
    source = replace(open_source(data, request, study), taken=request.columns)
    if source.table is None:
        raise RecomboError(
            f"{source.name} has {len(source)} rows, and no array called {data.factors[0]}. "
            "Give data.labels (--labels) a table with one row for each."
        )
    if source.places and len(set(source.ids or ())) < len(source):
        repeated = Counter(source.ids or ()).most_common(1)[0][0]
        raise RecomboError(f"{source.table.name} lists {repeated} twice. Keep one row.")
    return dataset_from(source, source.table, data, split_column)


def dataset_from(
    source: Source, table: Table, data: Data, split_column: str | None = None, least_levels: int = 2
) -> Dataset:
    """`table` holds the labels. They are checked first, since converting may be slow."""
    notes = list(source.notes)
    factors, labels = labelling.read_labels(source, table, data, least_levels, notes)
    is_whole, is_partial = (labels >= 0).all(1), (labels >= 0).any(1)
    kept = np.flatnonzero(is_whole)
    groups = ids = _unique_ids(source)
    if data.group:
        groups = labelling.read_groups(source, table, data.group, kept, notes)
        is_partial &= groups.astype(bool)
    sides = labelling.read_sides(source, table, split_column, kept) if split_column else None
    if sides is not None:
        is_partial &= (sides == "train") | (sides == "val")
    kind = next((kind for kind in KINDS.values() if kind.claims(source, data)), None)
    if kind is None:
        raise RecomboError(f"{source.where(0)} is not a kind of image or recording that is read.")
    spec, inputs = kind.learn(source, data, notes)
    check_width(math.prod(spec.shape))
    reading = {**source.reading, **spec.options.get("reading", {})}
    spec = replace(spec, options={**spec.options, "reading": reading})
    schema = Schema(factors, spec, nuisance=len(data.nuisance))
    everything = Samples(schema, ids, groups[:, None], labels, inputs)
    partial = np.flatnonzero(is_partial & ~is_whole)
    if (originals := kind.originals(source, spec)) is not None:
        if pairs := made_identical(inputs, originals):
            notes.append(
                "Some inputs differ, but are identical once converted: "
                f"{'; '.join(f'{ids[a]} and {ids[b]}' for a, b in pairs[:3])}."
            )
        originals = originals[np.concatenate([kept, partial])]
    return Dataset(
        everything if is_whole.all() else everything.take(kept),
        None if sides is None else sides[kept],
        notes,
        originals,
        everything.take(partial) if len(partial) else None,
    )


def _unique_ids(source: Source) -> np.ndarray:
    """The files' names or the table's own ids, if they tell every row apart."""
    own = source.ids or source.own_ids() or ()
    is_unique = len(set(own) - {""}) == len(source)
    return np.array(own if is_unique else source.numbered_ids(), object)
