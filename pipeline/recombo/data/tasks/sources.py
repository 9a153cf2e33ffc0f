"""Source images for the digit tasks: embedded handwriting, MNIST, or any folder of IDX files."""

import gzip
import hashlib
import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.files import replacing
from recombo.data.limits import MAX_BYTES, check_size

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
# Of the uncompressed bytes, since mirrors compress them differently.
MNIST_MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}


@dataclass(frozen=True)
class SourceImages:
    images: np.ndarray  # uint8 (count, size, size)
    classes: np.ndarray
    is_test: np.ndarray  # The publisher's test set; all false if there is none.


def load_source(source: str | None, study: Path) -> SourceImages:
    if source is None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = np.round(digits.images * 255 / 16).astype(np.uint8)
        return SourceImages(images, digits.target, np.zeros(len(images), bool))
    return read_idx_folder(
        fetch_mnist() if source == "mnist" else study / Path(source).expanduser()
    )


def fetch_mnist() -> Path:
    """The cache folder, with each file present and checked."""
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


def _check_md5(path: Path, md5: str, complaint: str) -> None:
    if hashlib.md5(_read_bytes(path), usedforsecurity=False).hexdigest() != md5:
        raise RecomboError(complaint)


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    content = bytearray()
    try:
        with gzip.open(path) if is_gzip else path.open("rb") as stream:
            while len(content) <= MAX_BYTES and (block := stream.read(1 << 24)):
                content += block
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise RecomboError(f"{path} is a damaged gzip file ({error}). Fetch it again.") from error
    check_size(len(content), path)
    return bytes(content)


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    content = _read_bytes(path)
    header = 4 + 4 * dimensions
    if len(content) < header or content[:4] != bytes([0, 0, 8, dimensions]):
        raise RecomboError(f"{path} is not an IDX file of bytes with {dimensions} dimension(s).")
    shape = np.frombuffer(content, ">u4", dimensions, 4).tolist()
    if len(content) - header != math.prod(shape):
        raise RecomboError(f"{path} is cut short or damaged: its header promises {shape}.")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def read_idx_folder(folder: Path) -> SourceImages:
    if not folder.is_dir():
        raise RecomboError(f"data.source: {folder} is not a folder. Give mnist or a folder.")
    train = _read_part(folder, ("train",))
    if train is None:
        raise RecomboError(
            f"{folder} lacks train-images-idx3-ubyte and train-labels-idx1-ubyte (or their .gz)."
        )
    parts = [part for part in (train, _read_part(folder, ("t10k", "test"))) if part is not None]
    shapes = {images.shape[1:] for images, _ in parts}
    if len(shapes) > 1 or len(set(train[0].shape[1:])) > 1:
        raise RecomboError(f"The images in {folder} must be square and of one size, not {shapes}.")
    classes = np.concatenate([classes for _, classes in parts]).astype(np.int64)
    images = np.concatenate([images for images, _ in parts])
    return SourceImages(images, classes, np.arange(len(classes)) >= len(train[1]))


def _read_part(folder: Path, prefixes: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray] | None:
    found = []
    for what in ("images", "labels"):
        paths = [p for prefix in prefixes for p in folder.glob(f"*{prefix}-{what}*ubyte*")]
        paths = sorted(p for p in paths if p.is_file() and not p.name.startswith("."))
        if len({path.name.removesuffix(".gz") for path in paths}) > 1:
            names = ", ".join(path.name for path in paths)
            raise RecomboError(f"{folder} holds several data sets ({names}). Keep one.")
        found += paths[:1]
    if not found:
        return None
    if len(found) == 1:
        raise RecomboError(f"{found[0]} lacks its partner: IDX images and labels come in pairs.")
    images, classes = read_idx(found[0], 3), read_idx(found[1], 1)
    if len(images) != len(classes):
        raise RecomboError(
            f"{found[0]} has {len(images)} images but {found[1]} has {len(classes)} labels."
        )
    return images, classes
