"""Rows as the projection reads them: the stored inputs, or a pretrained encoder's layers."""

import math
from dataclasses import replace

import numpy as np

from recombo.data.pretrained.store import FeatureStore
from recombo.data.schema import Samples, evenly_spaced
from recombo.serving.bundle import Bundle


def unprojected(
    rows: Samples,
    bundle: Bundle,
    embedded: FeatureStore | None,
    values: int,
    fewest: int,
    most: int,
) -> Samples:
    """In memory: as many rows as hold so many `values`, from `fewest` to `most`."""
    if bundle.encoder:
        assert embedded is not None and bundle.projection is not None
        rows = replace(rows, inputs=embedded.rows(rows.ids, bundle.projection.view.layers))
    count = int(np.clip(values // math.prod(rows.inputs.shape[1:]), fewest, most))
    # A rare combination must not fall between the rows that are taken.
    firsts = np.unique(rows.labels, axis=0, return_index=True)[1]
    spaced = np.arange(len(rows))[evenly_spaced(len(rows), count)]
    return rows.take(np.union1d(spaced, firsts) if len(firsts) <= count else spaced).sample()
