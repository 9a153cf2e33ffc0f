"""Overlapping and colored digits. Source images are dealt to the splits before any is composed."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.duplicates import first_occurrence
from recombo.data.lazy import LazyRows
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.data.splitting.validation_combinations import (
    combinations_by_split,
    validation_combinations,
)
from recombo.data.tasks.sources import SourceImages

_POOL_SHARES = {"val_seen": 0.05, "val_unseen": 0.09, "test_seen": 0.08, "test_unseen": 0.14}
_MOST_VALIDATION_IMAGES = 300  # of a class, in a pool
_ROWS = {"val_seen": 2000, "val_unseen": 2000, "test_seen": 5000, "test_unseen": 5000}
# The published task numbers red 0, blue 1 and green 2.
_CHANNELS = {"red": 0, "blue": 2, "green": 1}

Compose = Callable[[np.ndarray, np.ndarray], np.ndarray]


def overlapping_digits(
    source: SourceImages, rows: int, random: np.random.Generator
) -> dict[str, Samples]:
    """The mean of one image and the transpose of another. Even label sums are for training."""
    classes = np.unique(source.classes)
    levels = tuple(map(str, classes))
    spec = InputSpec("image", (1, *source.images.shape[1:]))
    schema = Schema({"first": levels, "second": levels}, spec, "bounded_sum")
    combinations = np.array(list(product(range(len(classes)), repeat=2)))

    def compose(picks: np.ndarray, _labels: np.ndarray) -> np.ndarray:
        first, second = source.images[picks[:, 0]], source.images[picks[:, 1]]
        return ((first.astype(np.uint16) + second.transpose(0, 2, 1)) // 2).astype(np.uint8)[
            :, None
        ]

    is_training = classes[combinations].sum(1) % 2 == 0
    return _make_splits(schema, source, combinations, is_training, 2, compose, rows, random)


def colored_digits(
    source: SourceImages, rows: int, random: np.random.Generator
) -> dict[str, Samples]:
    """An image in one colour channel. A digit is held out in the colour numbered digit mod 3."""
    classes = np.unique(source.classes)
    spec = InputSpec("image", (3, *source.images.shape[1:]))
    factors = {"digit": tuple(map(str, classes)), "color": tuple(_CHANNELS)}
    combinations = np.array(list(product(range(len(classes)), range(3))))

    def compose(picks: np.ndarray, labels: np.ndarray) -> np.ndarray:
        images = np.zeros((len(picks), *spec.shape), np.uint8)
        channels = np.array(list(_CHANNELS.values()))[labels[:, 1]]
        images[np.arange(len(picks)), channels] = source.images[picks[:, 0]]
        return images

    is_training = classes[combinations[:, 0]] % 3 != combinations[:, 1]
    schema = Schema(factors, spec, "mask_color")
    return _make_splits(schema, source, combinations, is_training, 1, compose, rows, random)


def _make_splits(
    schema: Schema,
    source: SourceImages,
    combinations: np.ndarray,
    is_training: np.ndarray,
    images_a_row: int,
    compose: Compose,
    rows: int,
    random: np.random.Generator,
) -> dict[str, Samples]:
    names = np.arange(len(source.images)).astype(str).astype(object)
    training, held_out = combinations[is_training], combinations[~is_training]
    if not len(held_out) or schema.level_counts[0] < 3:
        raise RecomboError("The source needs at least three classes, some odd and some even.")
    pools = _deal_sources(source, random)
    splits = {}
    by_split = combinations_by_split(training, validation_combinations(training, random), held_out)
    for split, own_combinations in by_split.items():
        pool = pools.get(split, pools["train"])
        if split in _ROWS:
            rows_each = -(-min(_ROWS[split], rows) // max(len(own_combinations), 1))
        else:
            rows_each = -(-rows // len(training))
        drawn = [
            _pick([pool[c] for c in combination[:images_a_row]], rows_each, random)
            for combination in own_combinations
        ]
        picks = np.concatenate([np.zeros((0, images_a_row), np.int64), *drawn])
        labels = own_combinations.repeat([len(part) for part in drawn], 0)
        ids = np.array([f"{split}-{row}" for row in range(len(picks))], object)
        inputs = LazyRows(
            partial(_composed, compose, picks, labels),
            np.arange(len(picks)),
            schema.input.shape,
            source.images.dtype,
        )
        samples = Samples(schema, ids, names[picks], labels, inputs)
        splits[split] = samples.take(random.permutation(len(picks)))
    return splits


def _composed(
    compose: Compose, picks: np.ndarray, labels: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    return compose(picks[rows], labels[rows])


def _pick(pools: list[np.ndarray], count: int, random: np.random.Generator) -> np.ndarray:
    """Up to `count` distinct ways of taking one image from each pool."""
    sizes = [len(pool) for pool in pools]
    ways = int(np.prod(sizes))
    positions = np.unravel_index(random.choice(ways, min(count, ways), replace=False), sizes)
    return np.stack([pool[at] for pool, at in zip(pools, positions, strict=True)], 1)


def _deal_sources(source: SourceImages, random: np.random.Generator) -> dict[str, list[np.ndarray]]:
    """For each split and class, the source images that it alone may use."""
    is_original = first_occurrence(source.images) == np.arange(len(source.images))
    pools: dict[str, list[np.ndarray]] = {split: [] for split in ("train", *_POOL_SHARES)}
    for label in np.unique(source.classes):
        own = is_original & (source.classes == label)
        rest = random.permutation(np.flatnonzero(own & ~source.is_test))
        published = random.permutation(np.flatnonzero(own & source.is_test))
        if len(rest) < 8 or (source.is_test.any() and len(published) < 2):
            raise RecomboError(
                f"Class {label} of the source has too few distinct images. "
                "It needs 8 for training, and 2 in the test file if there is one."
            )
        for split, share in _POOL_SHARES.items():
            if split.startswith("test") and len(published):
                pools[split].append(published[split == "test_seen" :: 2])
                continue
            count = max(1, round(share * (own & ~source.is_test).sum()))
            if split.startswith("val"):
                count = min(count, _MOST_VALIDATION_IMAGES)
            pools[split].append(rest[:count])
            rest = rest[count:]
        pools["train"].append(rest)
    return pools
