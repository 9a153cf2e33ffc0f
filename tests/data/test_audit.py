from dataclasses import replace

import numpy as np
import pytest

from recombo.core.sections import Split
from recombo.data.grid import count_components
from recombo.data.schema import Dataset
from recombo.data.splitting.audit import audit
from recombo.data.splitting.splitter import split_dataset
from support import additive_samples, refused


@pytest.fixture
def splits():
    parts = split_dataset(Dataset(additive_samples()), Split(), np.random.default_rng(0))
    audit(parts)
    return parts


@pytest.mark.parametrize(
    ("column", "origin", "target", "words"),
    [
        ("labels", "test_unseen", "train", "in test_unseen and in train"),
        ("labels", "test_unseen", "val_unseen", "in test_unseen and in val_unseen"),
        ("labels", "val_unseen", "train", "in val_unseen and in train"),
        ("sources", "train", "test_seen", "source or group"),
        ("sources", "test_unseen", "ceiling", "source or group"),
        ("inputs", "val_seen", "test_unseen", "duplicate row"),
    ],
)
def test_one_leaked_row_fails_the_audit(splits, column, origin, target, words):
    values = getattr(splits[target], column).copy()
    values[0] = getattr(splits[origin], column)[0]
    with refused(words):
        audit({**splits, target: replace(splits[target], **{column: values})})


def test_a_level_without_training_rows_fails_the_audit(splits):
    train = splits["train"]
    with refused("f0=2 has no training row"):
        audit({**splits, "train": train.take(train.labels[:, 0] != 2)})


def test_blocks_of_a_chequerboard():
    even, odd = np.array([[0, 0], [1, 1]]), np.array([[0, 1], [1, 0]])
    assert (count_components(even), count_components(np.concatenate([even, odd[:1]]))) == (2, 1)
