"""The overlapping digits and colored digits tasks.

Source images are assigned to the splits before any input is composed, so none leaks between them.
"""

import gzip
import hashlib
import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.files import replacing
from recombo.data.lazy import LazyRows
from recombo.data.leaks import first_occurrence
from recombo.data.limits import MAX_BYTES, check_size
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.data.splitting.holdout import (
    combinations_by_split,
    validation_combinations,
)

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
# Checksums of the uncompressed bytes, because mirrors compress them differently.
MNIST_MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
# The share of each class's source images that is reserved for a split. Training gets the rest.
_POOL_SHARES = {"val_seen": 0.05, "val_unseen": 0.09, "test_seen": 0.08, "test_unseen": 0.14}
_MAX_VALIDATION_IMAGES = 300  # per class and validation split
_MAX_ROWS = {"val_seen": 2000, "val_unseen": 2000, "test_seen": 5000, "test_unseen": 5000}
# The published task numbers red 0, blue 1 and green 2.
_CHANNELS = {"red": 0, "blue": 2, "green": 1}

# Maps source image indices (rows, images per row) and labels (rows, factors) to input images.
Compose = Callable[[np.ndarray, np.ndarray], np.ndarray]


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
    return read_idx_folder(folder)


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
    if hashlib.md5(_read_bytes(path), usedforsecurity=False).hexdigest() != md5:
        raise RecomboError(message)


def _read_bytes(path: Path) -> bytes:
    """Reads a plain or gzipped file. Raises if it holds more than MAX_BYTES."""
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    content = bytearray()
    try:
        with gzip.open(path) if is_gzip else path.open("rb") as stream:
            while block := stream.read(1 << 24):
                content += block
                if len(content) > MAX_BYTES:
                    break
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise RecomboError(f"{path} is a damaged gzip file ({error}). Fetch it again.") from error
    check_size(len(content), path)
    return bytes(content)


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Reads a uint8 array in IDX, the file format of MNIST."""
    content = _read_bytes(path)
    header_size = 4 + 4 * dimensions
    if len(content) < header_size or content[:4] != bytes([0, 0, 8, dimensions]):
        raise RecomboError(f"{path} is not an IDX file of bytes with {dimensions} dimension(s).")
    shape = np.frombuffer(content, ">u4", count=dimensions, offset=4).tolist()
    if len(content) - header_size != math.prod(shape):
        raise RecomboError(f"{path} is cut short or damaged: its header declares {shape}.")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


def read_idx_folder(folder: Path) -> SourceImages:
    """Reads a folder laid out like MNIST. The test files are optional."""
    if not folder.is_dir():
        raise RecomboError(f"data.source: {folder} is not a folder. Give mnist or a folder.")
    train = _read_subset(folder, ("train",))
    if train is None:
        raise RecomboError(
            f"{folder} lacks train-images-idx3-ubyte and train-labels-idx1-ubyte (or their .gz)."
        )
    test = _read_subset(folder, ("t10k", "test"))
    parts = [train] if test is None else [train, test]
    train_images, _ = train
    shapes = {images.shape[1:] for images, _ in parts}
    if len(shapes) > 1 or train_images.shape[1] != train_images.shape[2]:
        raise RecomboError(f"The images in {folder} must be square and of one size, not {shapes}.")
    classes = np.concatenate([classes for _, classes in parts]).astype(np.int64)
    images = np.concatenate([images for images, _ in parts])
    return SourceImages(images, classes, np.arange(len(classes)) >= len(train_images))


def _read_subset(folder: Path, prefixes: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray] | None:
    """Reads the images and labels whose file names have one of the prefixes, if there are any."""
    files = []
    for content in ("images", "labels"):
        paths = [p for prefix in prefixes for p in folder.glob(f"*{prefix}-{content}*ubyte*")]
        paths = sorted(p for p in paths if p.is_file() and not p.name.startswith("."))
        if len({path.name.removesuffix(".gz") for path in paths}) > 1:
            names = ", ".join(path.name for path in paths)
            raise RecomboError(f"{folder} holds several data sets ({names}). Keep one.")
        files += paths[:1]
    if not files:
        return None
    if len(files) == 1:
        raise RecomboError(f"{files[0]} lacks its partner: IDX images and labels come in pairs.")
    images, classes = read_idx(files[0], 3), read_idx(files[1], 1)
    if len(images) != len(classes):
        raise RecomboError(
            f"{files[0]} has {len(images)} images but {files[1]} has {len(classes)} labels."
        )
    return images, classes


def overlapping_digits(
    source: SourceImages, rows: int, random: np.random.Generator
) -> dict[str, Samples]:
    """Each input averages one image and the transpose of another. Even label sums are trained."""
    classes = np.unique(source.classes)
    levels = tuple(map(str, classes))
    spec = InputSpec("image", (1, *source.images.shape[1:]))
    schema = Schema({"first": levels, "second": levels}, spec, "bounded_sum")
    combinations = np.array(list(product(range(len(classes)), repeat=2)))

    def compose(image_indices: np.ndarray, _labels: np.ndarray) -> np.ndarray:
        first = source.images[image_indices[:, 0]].astype(np.uint16)
        second = source.images[image_indices[:, 1]].transpose(0, 2, 1)
        return ((first + second) // 2).astype(np.uint8)[:, None]

    is_training = classes[combinations].sum(1) % 2 == 0
    return _make_splits(
        schema, source, combinations, is_training, compose, rows, random, images_per_row=2
    )


def colored_digits(
    source: SourceImages, rows: int, random: np.random.Generator
) -> dict[str, Samples]:
    """Each input is an image in one colour channel. Digit d is held out in colour d mod 3."""
    classes = np.unique(source.classes)
    spec = InputSpec("image", (3, *source.images.shape[1:]))
    factors = {"digit": tuple(map(str, classes)), "color": tuple(_CHANNELS)}
    combinations = np.array(list(product(range(len(classes)), range(3))))

    def compose(image_indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
        images = np.zeros((len(image_indices), *spec.shape), np.uint8)
        channels = np.array(list(_CHANNELS.values()))[labels[:, 1]]
        images[np.arange(len(image_indices)), channels] = source.images[image_indices[:, 0]]
        return images

    is_training = classes[combinations[:, 0]] % 3 != combinations[:, 1]
    schema = Schema(factors, spec, "mask_color")
    return _make_splits(
        schema, source, combinations, is_training, compose, rows, random, images_per_row=1
    )


def _make_splits(
    schema: Schema,
    source: SourceImages,
    combinations: np.ndarray,
    is_training: np.ndarray,
    compose: Compose,
    rows: int,
    random: np.random.Generator,
    images_per_row: int,
) -> dict[str, Samples]:
    """Draws the rows of every split. The first `images_per_row` factors are image classes."""
    source_ids = np.arange(len(source.images)).astype(str).astype(object)
    training, held_out = combinations[is_training], combinations[~is_training]
    if not len(held_out) or schema.level_counts[0] < 3:
        raise RecomboError("The source needs at least three classes, some odd and some even.")
    pools = _partition_sources(source, random)
    splits = {}
    by_split = combinations_by_split(training, validation_combinations(training, random), held_out)
    for split, split_combinations in by_split.items():
        class_pools = pools.get(split, pools["train"])
        if split in _MAX_ROWS:
            rows_each = math.ceil(min(_MAX_ROWS[split], rows) / max(len(split_combinations), 1))
        else:
            rows_each = math.ceil(rows / len(training))
        draws = [
            _sample_product([class_pools[label] for label in image_classes], rows_each, random)
            for image_classes in split_combinations[:, :images_per_row]
        ]
        image_indices = np.concatenate([np.zeros((0, images_per_row), np.int64), *draws])
        labels = split_combinations.repeat([len(draw) for draw in draws], 0)
        ids = np.array([f"{split}-{row}" for row in range(len(image_indices))], object)
        inputs = LazyRows(
            partial(_compose_rows, compose, image_indices, labels),
            np.arange(len(image_indices)),
            schema.input.shape,
            source.images.dtype,
        )
        samples = Samples(schema, ids, source_ids[image_indices], labels, inputs)
        splits[split] = samples.take(random.permutation(len(image_indices)))
    return splits


def _compose_rows(
    compose: Compose, image_indices: np.ndarray, labels: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    return compose(image_indices[rows], labels[rows])


def _sample_product(pools: list[np.ndarray], count: int, random: np.random.Generator) -> np.ndarray:
    """Up to `count` distinct tuples from the pools' Cartesian product, shape (tuples, pools)."""
    sizes = [len(pool) for pool in pools]
    total = math.prod(sizes)
    positions = np.unravel_index(random.choice(total, min(count, total), replace=False), sizes)
    return np.stack([pool[indices] for pool, indices in zip(pools, positions, strict=True)], 1)


def _partition_sources(
    source: SourceImages, random: np.random.Generator
) -> dict[str, list[np.ndarray]]:
    """For each split and class, the indices of the source images that only this split may use."""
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
