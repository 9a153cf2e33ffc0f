"""The built-in tasks: digits, shapes, words and SCAN. Each makes the splits of one repeat."""

import gzip
import hashlib
import math
import os
import string
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from recombo.core.errors import RecomboError, format_names, wrap_parse_errors
from recombo.core.files import replacing
from recombo.data.grid import is_among
from recombo.data.kinds.text import one_hot
from recombo.data.lazy import LazyRows, blocks, check_size, collect
from recombo.data.leaks import first_occurrence
from recombo.data.readers.media import Pair
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.data.splitting.holdout import validation_combinations

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
# Checksums of the uncompressed bytes, because mirrors compress them differently.
MNIST_MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
# Every MNIST file is under this size. Decompression stops here, in case a download is wrong.
_MAX_MNIST_BYTES = 64 << 20
# The share of each class's source images that is reserved for a split. Training gets the rest.
_POOL_SHARES = {"val_seen": 0.05, "val_unseen": 0.09, "test_seen": 0.08, "test_unseen": 0.14}
_MAX_VALIDATION_IMAGES = 300  # per class and validation split
_MAX_ROWS = {"val_seen": 2000, "val_unseen": 2000, "test_seen": 5000, "test_unseen": 5000}
# The published task numbers red 0, blue 1 and green 2.
_CHANNELS = {"red": 0, "blue": 2, "green": 1}

# Maps source image indices (rows, images per row) and labels (rows, factors) to input images.
Compose = Callable[[np.ndarray, np.ndarray], np.ndarray]

_IMAGE_SIZE = 24
_MIN_RADIUS = 6.0
_MAX_RADIUS = 10.0
# Anti-aliasing: shapes are drawn this many times larger, and then shrunk.
_SUPERSAMPLING = 8
_MAX_EVALUATION_ROWS = 1500  # per validation or test split
_BLOCK_ROWS = 4096
COLORS = {
    "red": (1, 0, 0),
    "yellow": (1, 1, 0),
    "green": (0, 1, 0),
    "cyan": (0, 1, 1),
    "blue": (0, 0, 1),
    "magenta": (1, 0, 1),
}

_MONTHS = "january february march april may june july august september october"

_VERBS = {"walk": ["I_WALK"], "look": ["I_LOOK"], "run": ["I_RUN"], "jump": ["I_JUMP"]}
_TURNS = {"left": ["I_TURN_LEFT"], "right": ["I_TURN_RIGHT"]}
_MAX_TRAINING_ACTIONS = 22


def _combinations_by_split(
    is_training: np.ndarray, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """The combinations that each split holds. `is_training` has an axis for each factor."""
    training, held_out = np.argwhere(is_training), np.argwhere(~is_training)
    validation = validation_combinations(training, random)
    fitted = training[~is_among(training, validation)]
    return {
        "train": fitted,
        "val_seen": fitted,
        "val_unseen": validation,
        "test_seen": training,
        "test_unseen": held_out,
        "refit": validation,
        "ceiling": held_out,
    }


def _rows_per_combination(
    by_split: dict[str, np.ndarray], split: str, rows: int, limit: int
) -> int:
    """The training combinations share `rows`. A validation or test split has up to `limit`."""
    if split.startswith(("val", "test")):
        return math.ceil(min(limit, rows) / max(len(by_split[split]), 1))
    return math.ceil(rows / len(by_split["test_seen"]))


@dataclass(frozen=True)
class SourceImages:
    """Labelled greyscale images, from which a digit task composes its inputs."""

    images: np.ndarray  # uint8 (count, size, size)
    classes: np.ndarray  # (count,)
    is_test: np.ndarray  # Marks the official test set; all false if there is none.


def load_source(source: str | None, study: Path) -> SourceImages:
    """Loads "mnist", a folder relative to `study`, or by default scikit-learn's 8×8 digits."""
    if source is None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = np.round(digits.images * 255 / 16).astype(np.uint8)
        return SourceImages(images, digits.target, np.zeros(len(images), bool))
    folder = fetch_mnist() if source == "mnist" else study / Path(source).expanduser()
    return _read_idx_folder(folder)


def fetch_mnist() -> Path:
    """Downloads any missing MNIST file, verifies all checksums, and returns the cache folder."""
    import pooch

    folder = Path(os.environ.get("RECOMBO_DATA") or pooch.os_cache("recombo")) / "mnist"
    url = os.environ.get("RECOMBO_MNIST_URL", MNIST_URL).rstrip("/")
    for name, md5 in MNIST_MD5.items():
        path = folder / name if (folder / name).exists() else folder / f"{name}.gz"
        if path.exists():
            _check_md5(path, md5, f"{path} is not the MNIST file of that name. Delete it.")
            continue
        try:
            with replacing(path) as partial:
                pooch.HTTPDownloader(timeout=20)(f"{url}/{path.name}", str(partial), None)
                _check_md5(partial, md5, f"{url}/{path.name} sent a file with a wrong checksum.")
        except OSError as error:
            names = ", ".join(f"{name}.gz" for name in MNIST_MD5)
            raise RecomboError(
                f"Cannot download MNIST from {url} ({type(error).__name__}). "
                f"Put {names} in {folder}, or set RECOMBO_DATA to a folder that holds mnist/."
            ) from error
    return folder


def _check_md5(path: Path, md5: str, message: str) -> None:
    with _open_idx(path) as file:
        if hashlib.md5(file.read(_MAX_MNIST_BYTES), usedforsecurity=False).hexdigest() != md5:
            raise RecomboError(message)


@contextmanager
def _open_idx(path: Path) -> Iterator[Any]:
    """Opens a plain or a gzipped file."""
    with path.open("rb") as file, wrap_parse_errors(path, "IDX file"):
        yield gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file


def _read_idx(folder: Path, pattern: str, dimensions: int) -> np.ndarray:
    """Reads the uint8 array in the one file that matches `pattern`. IDX is the format of MNIST."""
    paths = sorted(folder.glob(f"{pattern}*ubyte*"))
    paths = [path for path in paths if path.is_file() and not path.name.startswith(".")]
    if len({path.name.removesuffix(".gz") for path in paths}) != 1:
        raise RecomboError(
            f"data.source: {folder} needs one file such as {pattern}-idx{dimensions}-ubyte (or its "
            f".gz), and has {format_names([path.name for path in paths]) or 'none'}."
        )
    with _open_idx(paths[0]) as file:
        if file.read(4) != bytes([0, 0, 8, dimensions]):
            raise ValueError(f"it should hold bytes in {dimensions} dimension(s)")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        check_size(size := math.prod(shape), paths[0])
        if len(content := file.read(size + 1)) != size:
            raise ValueError(f"it is cut short or damaged: its header declares {shape}")
    return np.frombuffer(content, np.uint8).reshape(shape)


def _read_idx_folder(folder: Path) -> SourceImages:
    """Reads a folder laid out like MNIST. The test files are optional."""
    images, classes = [], []
    tests = [prefix for prefix in ("*t10k", "*test") if any(folder.glob(f"{prefix}-*ubyte*"))]
    for prefix in ("*train", *tests):
        images.append(_read_idx(folder, f"{prefix}-images", 3))
        classes.append(_read_idx(folder, f"{prefix}-labels", 1))
        if len(images[-1]) != len(classes[-1]):
            raise RecomboError(
                f"{folder / prefix} has {len(classes[-1])} labels for {len(images[-1])} images."
            )
    if len({side for part in images for side in part.shape[1:]}) > 1:
        raise RecomboError(f"The images in {folder} must be square and of one size.")
    labels = np.concatenate(classes).astype(np.int64)
    return SourceImages(np.concatenate(images), labels, np.arange(len(labels)) >= len(images[0]))


def overlapping_digits(
    source: SourceImages, rows: int, random: np.random.Generator
) -> dict[str, Samples]:
    """Each input averages one image and the transpose of another. Even label sums are trained."""
    classes = np.unique(source.classes)
    levels = tuple(map(str, classes))
    spec = InputSpec("image", (1, *source.images.shape[1:]))
    schema = Schema({"first": levels, "second": levels}, spec, "bounded_sum")

    def compose(image_indices: np.ndarray, _labels: np.ndarray) -> np.ndarray:
        first = source.images[image_indices[:, 0]].astype(np.uint16)
        second = source.images[image_indices[:, 1]].transpose(0, 2, 1)
        return ((first + second) // 2).astype(np.uint8)[:, None]

    is_training = np.add.outer(classes, classes) % 2 == 0
    return _digit_splits(schema, source, is_training, compose, rows, random, images_per_row=2)


def colored_digits(
    source: SourceImages, rows: int, random: np.random.Generator
) -> dict[str, Samples]:
    """Each input is an image in one colour channel. Digit d is held out in colour d mod 3."""
    classes = np.unique(source.classes)
    spec = InputSpec("image", (3, *source.images.shape[1:]))
    factors = {"digit": tuple(map(str, classes)), "color": tuple(_CHANNELS)}

    def compose(image_indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
        images = np.zeros((len(image_indices), *spec.shape), np.uint8)
        channels = np.array(list(_CHANNELS.values()))[labels[:, 1]]
        images[np.arange(len(image_indices)), channels] = source.images[image_indices[:, 0]]
        return images

    is_training = classes[:, None] % 3 != np.arange(3)
    schema = Schema(factors, spec, "mask_color")
    return _digit_splits(schema, source, is_training, compose, rows, random, images_per_row=1)


def _digit_splits(
    schema: Schema,
    source: SourceImages,
    is_training: np.ndarray,
    compose: Compose,
    rows: int,
    random: np.random.Generator,
    images_per_row: int,
) -> dict[str, Samples]:
    """Draws the rows of every split. The first `images_per_row` factors are image classes."""
    if is_training.all() or schema.level_counts[0] < 3:
        raise RecomboError("The source needs at least three classes, some odd and some even.")
    source_ids = np.arange(len(source.images)).astype(str).astype(object)
    pools = _partition_sources(source, random)
    by_split = _combinations_by_split(is_training, random)

    def draw(split: str) -> Samples:
        class_pools = pools.get(split, pools["train"])
        count = _rows_per_combination(by_split, split, rows, _MAX_ROWS.get(split, rows))
        draws = [
            _sample_product([class_pools[label] for label in image_classes], count, random)
            for image_classes in by_split[split][:, :images_per_row]
        ]
        picks = np.concatenate([np.zeros((0, images_per_row), np.int64), *draws])
        labels = by_split[split].repeat(list(map(len, draws)), 0)
        all_rows = np.arange(len(picks))
        ids = np.array([f"{split}-{row}" for row in all_rows], object)
        shape, dtype = schema.input.shape, source.images.dtype
        inputs = LazyRows(lambda rows: compose(picks[rows], labels[rows]), all_rows, shape, dtype)
        samples = Samples(schema, ids, source_ids[picks], labels, inputs)
        return samples.take(random.permutation(all_rows))

    return {split: draw(split) for split in by_split}


def _sample_product(pools: list[np.ndarray], count: int, random: np.random.Generator) -> np.ndarray:
    """Up to `count` distinct tuples from the pools' Cartesian product, shape (tuples, pools)."""
    sizes = [len(pool) for pool in pools]
    total = math.prod(sizes)
    positions = np.unravel_index(random.choice(total, min(count, total), replace=False), sizes)
    return np.stack([pool[indices] for pool, indices in zip(pools, positions, strict=True)], 1)


def _partition_sources(
    source: SourceImages, random: np.random.Generator
) -> dict[str, list[np.ndarray]]:
    """For each split and class, the indices of the source images that only this split may use.

    They are assigned before any input is composed, so that none leaks between the splits.
    """
    is_original = first_occurrence(source.images) == np.arange(len(source.images))
    pools: dict[str, list[np.ndarray]] = {split: [] for split in ("train", *_POOL_SHARES)}
    for label in np.unique(source.classes):
        in_class = is_original & (source.classes == label)
        remaining = random.permutation(np.flatnonzero(in_class & ~source.is_test))
        official_test = random.permutation(np.flatnonzero(in_class & source.is_test))
        class_size = len(remaining)
        if class_size < 8 or (source.is_test.any() and len(official_test) < 2):
            raise RecomboError(
                f"Class {label} of the source has too few distinct images. "
                "It needs 8 for training, and 2 in the test file if there is one."
            )
        for split, share in _POOL_SHARES.items():
            if split.startswith("test") and len(official_test):
                start = 1 if split == "test_seen" else 0
                pools[split].append(official_test[start::2])
                continue
            count = max(1, round(share * class_size))
            if split.startswith("val"):
                count = min(count, _MAX_VALIDATION_IMAGES)
            pools[split].append(remaining[:count])
            remaining = remaining[count:]
        pools["train"].append(remaining)
    return pools


def _outlines() -> dict[str, np.ndarray]:
    """The polygon of each shape: vertices (x, y) between −1 and 1, shape (vertices, 2)."""
    angle = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    ring = np.stack([np.sin(angle), -np.cos(angle)], 1)
    heart_y = 13 * np.cos(angle) - 5 * np.cos(2 * angle) - 2 * np.cos(3 * angle) - np.cos(4 * angle)
    half_ring = ring[:21]
    crescent = np.concatenate([half_ring * (-1.1, 1), half_ring[::-1] * (-0.4, 1)])
    return {
        "heart": np.stack([np.sin(angle) ** 3, -(heart_y + 2.5) / 15], 1),
        "moon": crescent + np.array([0.4, 0]),
        "star": ring[::4] * np.tile([1, 0.45], 5)[:, None],
        "circle": 0.9 * ring,
        "square": 0.8 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]),
        "triangle": np.array([[0, -0.9], [1, 0.9], [-1, 0.9]]),
    }


def _draw_mask(outline: np.ndarray, centre: np.ndarray | float, radius: float) -> np.ndarray:
    """Draws a filled polygon as a uint8 image of shape (height, width)."""
    canvas = Image.new("L", (_SUPERSAMPLING * _IMAGE_SIZE,) * 2)
    vertices = _SUPERSAMPLING * (centre + radius * outline)
    ImageDraw.Draw(canvas).polygon(vertices.ravel().tolist(), fill=255)
    return np.asarray(canvas.reduce(_SUPERSAMPLING))


def colored_shapes(rows: int, random: np.random.Generator) -> dict[str, Samples]:
    """Maps a shape at a random position and size to the same one centred, in the same colour.

    Two of the six colours are held out for each shape: for the heart, yellow and blue.
    """
    outlines = list(_outlines().values())
    spec = InputSpec("image", (3, _IMAGE_SIZE, _IMAGE_SIZE))
    factors = {"shape": tuple(_outlines()), "color": tuple(COLORS)}
    schema = Schema(factors, spec, composition="mask_tint", target=spec)
    shapes, colors = np.indices(schema.level_counts)
    by_split = _combinations_by_split((colors - shapes) % 3 != 1, random)
    split_labels = [
        combinations.repeat(_rows_per_combination(by_split, split, rows, _MAX_EVALUATION_ROWS), 0)
        for split, combinations in by_split.items()
    ]
    labels = np.concatenate(split_labels)
    row_splits = np.repeat(list(by_split), [len(part) for part in split_labels])
    radii = random.uniform(_MIN_RADIUS, _MAX_RADIUS, (len(labels), 1))
    centres = radii + random.random((len(labels), 2)) * (_IMAGE_SIZE - 2 * radii)
    tints = np.array(list(COLORS.values()), np.uint8)[:, :, None, None]
    centred_masks = np.stack(
        [_draw_mask(outline, _IMAGE_SIZE / 2, _MAX_RADIUS) for outline in outlines]
    )

    def draw_inputs(indices: np.ndarray) -> np.ndarray:
        masks = [_draw_mask(outlines[labels[i, 0]], centres[i], radii[i, 0]) for i in indices]
        return np.stack(masks)[:, None] * tints[labels[indices, 1]]

    def draw_targets(indices: np.ndarray) -> np.ndarray:
        return centred_masks[labels[indices, 0], None] * tints[labels[indices, 1]]

    all_rows = np.arange(len(labels))
    inputs = collect(map(draw_inputs, blocks(all_rows, _BLOCK_ROWS)))
    ids = np.array([f"shape-{row}" for row in all_rows], object)
    targets = LazyRows(draw_targets, all_rows, spec.shape, np.dtype(np.uint8))
    samples = Samples(schema, ids, ids[:, None], labels, inputs, targets)
    # Two similar draws can round to the same image, so duplicates are dropped.
    distinct = random.permutation(all_rows[first_occurrence(inputs) == all_rows])
    return {split: samples.take(distinct[row_splits[distinct] == split]) for split in by_split}


def compound_words(random: np.random.Generator) -> dict[str, Samples]:
    """Each input is two month names, concatenated. Even index sums are trained.

    A combination has only one input. So test_seen repeats training rows, and `ceiling` is empty:
    its only rows would be the test rows.
    """
    alphabet, months = string.ascii_lowercase, tuple(_MONTHS.split())
    spec = InputSpec("text", (len(alphabet), 2 * max(map(len, months))), {"alphabet": alphabet})
    schema = Schema({"first": months, "second": months}, spec, "concatenation")
    by_split = _combinations_by_split(np.indices(schema.level_counts).sum(0) % 2 == 0, random)
    by_split["refit"] = by_split["ceiling"] = by_split["val_seen"] = by_split["train"][:0]
    splits = {}
    for split, labels in by_split.items():
        words = ["".join(schema.names_of(combination)) for combination in labels]
        ids = np.array([f"{split}-{word}" for word in words], object)
        splits[split] = Samples(schema, ids, ids[:, None], labels, one_hot(words, spec))
    return splits


def _all_commands() -> dict[str, list[str]]:
    """Every command of the grammar, with its action sequence."""
    phrases = dict(_VERBS)
    for verb, action in {**_VERBS, "turn": []}.items():
        for direction, turn in _TURNS.items():
            phrases[f"{verb} {direction}"] = turn + action
            phrases[f"{verb} opposite {direction}"] = 2 * turn + action
            phrases[f"{verb} around {direction}"] = 4 * (turn + action)
    clauses = {
        phrase + adverb: times * actions
        for phrase, actions in phrases.items()
        for adverb, times in (("", 1), (" twice", 2), (" thrice", 3))
    }
    commands = dict(clauses)
    for first, second in product(clauses, repeat=2):
        commands[f"{first} and {second}"] = clauses[first] + clauses[second]
        commands[f"{first} after {second}"] = clauses[second] + clauses[first]
    return commands


def scan_files(name: str, random: np.random.Generator) -> tuple[list[Pair], list[Pair]]:
    """The training and test pairs of a split of SCAN, generated from its grammar.

    Only `simple` is random, as published (Lake and Baroni 2018; Loula, Baroni and Lake 2018).
    """
    commands = _all_commands()
    phrase = name.replace("-", " ")
    if name == "simple":
        held_out = set(random.permutation(list(commands))[: len(commands) // 5])
    elif name == "length":
        held_out = {text for text in commands if len(commands[text]) > _MAX_TRAINING_ACTIONS}
    else:
        held_out = {text for text in commands if phrase in text}
    train = [text for text in commands if text not in held_out]
    test = [text for text in commands if text in held_out]

    if name == "around-right":
        test = [text for text in test if "turn around right" not in text]
    elif name not in ("simple", "length"):
        # The phrase is a primitive. It is trained only on its own, in a tenth of the lines.
        test.remove(phrase)
        train += [phrase] * (len(train) // 9)

    def to_pairs(texts: list[str]) -> list[Pair]:
        return [Pair(text, " ".join(commands[text]), f"scan-{name}") for text in texts]

    return to_pairs(train), to_pairs(test)
