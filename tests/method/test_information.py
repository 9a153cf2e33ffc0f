"""Slot information, on codes whose answer is known."""

import numpy as np
import pytest

from recombo.steps.exhibits import diagonal_and_off_diagonal_means, slot_information

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(0, 4, (1200, 2))
CODES = np.eye(4)[LABELS]


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        (CODES, [[1, 0], [0, 1]]),
        (np.ones_like(CODES), [[0, 0], [0, 0]]),
        (RANDOM.normal(size=CODES.shape), [[0, 0], [0, 0]]),
        (CODES[:, [0, 0]], [[1, 0], [1, 0]]),
        (np.stack([CODES.reshape(-1, 8)] * 2, 1), [[1, 1], [1, 1]]),
    ],
    ids=["perfect", "constant", "noise", "duplicated", "entangled"],
)
def test_known_codes(slots, expected):
    np.testing.assert_allclose(slot_information(slots, LABELS), expected, atol=0.03)


def test_a_slot_is_not_blamed_for_what_its_own_factor_implies():
    is_even = LABELS.sum(1) % 2 == 0
    diagonal, others = diagonal_and_off_diagonal_means(
        slot_information(CODES[is_even], LABELS[is_even])
    )
    assert diagonal > 0.97 and others < 0.03


def test_a_factor_that_the_other_decides_has_nothing_to_measure():
    same = LABELS[:, [0, 0]]
    assert diagonal_and_off_diagonal_means(slot_information(np.eye(4)[same], same))[1] is None
