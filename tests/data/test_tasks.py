from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from recombo.data.schema import FINAL_FIT, SPLITS
from recombo.data.tasks import load_source, scan_files
from support import generated, label_names


@pytest.fixture(scope="module")
def handwriting():
    return load_source(None, None)


def test_overlapping_digits_follow_the_published_task(handwriting):
    splits = generated({"data.rows": 1000}).splits
    for name, samples in splits.items():
        picks = samples.sources.astype(int)
        first, second = handwriting.images[picks.T].astype(float)
        assert (
            np.abs(np.asarray(samples.inputs)[:, 0] - (first + second.transpose(0, 2, 1)) / 2).max()
            <= 0.5
        )
        assert (handwriting.classes[picks] == samples.labels).all()
        assert set(samples.labels.sum(1) % 2) == {int(name in ("test_unseen", "ceiling"))}
    assert len({row for name in FINAL_FIT for row in label_names(splits[name])}) == 50
    for one, other in combinations(SPLITS, 2):
        assert not set(splits[one].sources.ravel()) & set(splits[other].sources.ravel())


def test_colored_digits_follow_the_published_task(handwriting):
    splits = generated({"data.task": "colored-digits", "data.rows": 1000}).splits
    for name, samples in splits.items():
        images = np.asarray(samples.inputs)
        rows = zip(label_names(samples), samples.sources[:, 0], images, strict=True)
        for (digit, color), source, image in rows:
            assert (image[["red", "green", "blue"].index(color)] == image.sum(0)).all()
            assert (image.sum(0) == handwriting.images[int(source)]).all()
            is_held_out = color == ["red", "blue", "green"][int(digit) % 3]
            assert is_held_out == (name in ("test_unseen", "ceiling"))


def test_compound_words_spell_their_labels():
    unseen = generated({"data.task": "compound-words"}).splits["test_unseen"]
    assert len(unseen) == 50 and set(unseen.labels.sum(1) % 2) == {1}
    for names, letters in zip(label_names(unseen), unseen.inputs, strict=True):
        spelt = "".join(chr(ord("a") + column.argmax()) for column in letters.T if column.any())
        assert spelt == "".join(names)


def test_a_shapes_target_is_its_shape_centred_in_its_colour():
    splits = generated({"data.task": "colored-shapes", "data.rows": 500}).splits
    assert ("heart", "yellow") in label_names(splits["test_unseen"])
    assert len(set(label_names(splits["test_unseen"]))) == 12
    train = splits["train"].subsample(500)
    lit = [images.max((2, 3)) > 0 for images in (train.inputs, train.targets)]
    np.testing.assert_equal(*lit)
    for shape in range(6):
        rows = train.take(train.labels[:, 0] == shape)
        assert len(np.unique(rows.targets.max(1), axis=0)) == 1
        ink = rows.inputs.max(1).sum((1, 2))
        assert ink.max() > 2 * ink.min()


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("jump", "add_prim_split/tasks_{}_addprim_jump.txt"),
        ("turn-left", "add_prim_split/tasks_{}_addprim_turn_left.txt"),
        ("around-right", "template_split/tasks_{}_template_around_right.txt"),
        ("length", "length_split/tasks_{}_length.txt"),
        ("simple", "simple_split/tasks_{}_simple.txt"),
    ],
)
def test_scan_from_the_grammar_equals_the_published_files(public_data, name, published):
    files = [public_data / "scan" / published.format(side) for side in ("train", "test")]
    theirs = [Counter(line.strip() for line in path.read_text().splitlines()) for path in files]
    ours = [
        Counter(f"IN: {pair.text} OUT: {pair.target}" for pair in pairs)
        for pairs in scan_files(name, np.random.default_rng(0))
    ]
    if name == "simple":
        # It is a random draw, so only its lines and its sizes can agree.
        ours, theirs = ([one + other, one.total()] for one, other in (ours, theirs))
    assert ours == theirs


def test_mnist_is_tested_on_its_published_test_images(public_data):
    splits = generated({"data.source": str(public_data / "mnist"), "data.rows": 500}).splits
    for name, samples in splits.items():
        assert samples.inputs.shape[1:] == (1, 28, 28)
        assert set((samples.sources.astype(int) >= 60_000).ravel()) == {name.startswith("test")}
