"""Image files and pixel arrays as uint8 (channels, height, width)."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from recombo.core.errors import RecomboError
from recombo.data.lazy import AnyRows, blocks, collect
from recombo.data.limits import MAX_PIXELS
from recombo.data.schema import InputSpec

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
AUTO_SIDE = 32
_EXIF_ORIENTATION = 0x0112


@contextmanager
def _opened(file: Path | BinaryIO, name: str) -> Iterator[Image.Image]:
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise RecomboError(too_large)
                yield image
    except Image.DecompressionBombError:
        raise RecomboError(too_large) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise RecomboError(
            f"{name} is not a readable image ({error}). Mend or remove it."
        ) from error


def upright_size(file: Path | BinaryIO, name: str) -> tuple[int, int]:
    with _opened(file, name) as image:
        is_turned = image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
        return (image.width, image.height) if is_turned else (image.height, image.width)


def image_spec(sizes: list[tuple[int, int]], side: int | str, channels: int = 3) -> InputSpec:
    """The median size, scaled so that its longer side is `side`, or at most AUTO_SIDE."""
    size = np.median(sizes, 0)
    longest = side if isinstance(side, int) else min(size.max(), AUTO_SIDE)
    height, width = (max(1, round(length * longest / size.max())) for length in size)
    return InputSpec("image", (channels, height, width))


def read_image(file: Path | BinaryIO, name: str, spec: InputSpec) -> np.ndarray:
    with _opened(file, name) as image:
        return from_picture(image, spec)


def in_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit values instead of scaling them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray((np.asarray(image).clip(0, 1) * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def from_picture(image: Image.Image, spec: InputSpec) -> np.ndarray:
    channels, height, width = spec.shape
    image = in_rgb(image).resize((width, height), Image.Resampling.BILINEAR)
    return (
        np.asarray(image.convert("L"))[None]
        if channels == 1
        else np.asarray(image).transpose(2, 0, 1)
    )


def without_idle_color(spec: InputSpec, images: AnyRows) -> tuple[InputSpec, AnyRows]:
    """One channel, if every image is grey."""
    if spec.shape[0] == 1 or any((block != block[:, :1]).any() for block in blocks(images)):
        return spec, images
    grey = collect(block[:, :1] for block in blocks(images))
    return InputSpec("image", (1, *spec.shape[1:]), spec.options), grey


def channels_last(array: np.ndarray) -> np.ndarray | None:
    """A stack of images as (rows, height, width, channels), or None if it cannot be one."""
    if array.ndim == 3:
        return array[..., None]
    if array.ndim == 4 and array.shape[3] in (1, 3, 4):
        return array
    return array.transpose(0, 2, 3, 1) if array.ndim == 4 and array.shape[1] in (1, 3, 4) else None


def white_level(array: AnyRows) -> float | None:
    """The value of a full pixel, or None if these numbers are not pixels."""
    bounds = np.array([(block.min(), block.max()) for block in blocks(array)])
    lowest, highest = bounds.min(), bounds.max()
    if not 0 <= lowest <= highest <= 255:
        return None
    return 1.0 if highest <= 1 else 255.0


def from_pixels(array: np.ndarray, white: float, spec: InputSpec) -> np.ndarray:
    """`array` is (rows, height, width, channels)."""
    if array.shape[1:] == (*spec.shape[1:], spec.shape[0]):
        return (array * (255 / white)).round().astype(np.uint8).transpose(0, 3, 1, 2).copy()
    images = np.empty((len(array), *spec.shape), np.uint8)
    for row, pixels in enumerate(array):
        images[row] = from_picture(picture_of(pixels, white), spec)
    return images


def picture_of(pixels: np.ndarray, white: float) -> Image.Image:
    scaled = (pixels * (255 / white)).round().astype(np.uint8)
    return Image.fromarray(scaled[..., 0] if scaled.shape[2] == 1 else scaled)
