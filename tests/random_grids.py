"""Made-up data of every awkward shape, for property tests."""

from itertools import product

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from support import samples_of


def combinations(*parts):
    return {tuple(row) for part in parts for row in part.labels.tolist()}


@st.composite
def ragged_data(draw):
    """Grids of two to four factors, with holes, uneven counts, groups and duplicate rows."""
    counts = draw(st.lists(st.integers(2, 5), min_size=2, max_size=4))
    random = np.random.default_rng(draw(st.integers(0, 10_000)))
    cells = np.array(list(product(*map(range, counts))))
    cells = cells[random.random(len(cells)) < draw(st.sampled_from([0.6, 0.9, 1]))]
    assume(len(cells) > 3)
    labels = cells.repeat(random.integers(1, 14, len(cells)), 0)
    inputs = random.normal(size=(len(labels), 2))
    copies = random.integers(0, len(labels), (2, draw(st.integers(0, 3))))
    inputs[copies[0]] = inputs[copies[1]]
    rows = np.arange(len(labels))
    groups = draw(st.sampled_from([None, rows // 3, random.integers(0, 40, len(labels))]))
    return samples_of(labels, inputs, counts, groups)
