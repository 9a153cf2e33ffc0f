"""Image files and pixel arrays as 8-bit pictures, by a range that the whole set shares."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from recombo.core.errors import RecomboError, damage_explained
from recombo.data.limits import MAX_PIXELS
from recombo.data.readers.media import stream_of

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_EXIF_ORIENTATION = 0x0112
# So many pixels may hold one that is dead or hot.
_PIXELS_AN_OUTLIER = 10_000


@contextmanager
def opened(item: Any, name: str) -> Iterator[Image.Image]:
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
    with damage_explained(name, "image"), warnings.catch_warnings(action="ignore"):
        try:
            is_open = isinstance(item, Image.Image)
            with (
                nullcontext(item)
                if is_open
                else Image.open(stream_of(item), formats=_FORMATS) as image
            ):
                if image.width * image.height > MAX_PIXELS:
                    raise RecomboError(too_large)
                yield image
        except Image.DecompressionBombError:
            raise RecomboError(too_large) from None


def is_image(content: bytes) -> bool:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(stream_of(content), formats=_FORMATS),
        ):
            return True
    except Exception as error:
        # Any other complaint is about an image, and reading it will explain that.
        return not isinstance(error, UnidentifiedImageError)


def upright_size(image: Image.Image) -> tuple[int, int]:
    is_turned = image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
    return (image.width, image.height) if is_turned else (image.height, image.width)


def depth_of(image: Image.Image) -> str | None:
    """ "I" for integers of more than 8 bits, and "F" for floats."""
    return image.mode[0] if image.mode[0] in "IF" else None


def decoded(item: Any, name: str, options: dict[str, Any]) -> Image.Image:
    """Upright, in 8-bit RGB."""
    with opened(item, name) as image:
        return in_rgb(ImageOps.exif_transpose(image), options)


def in_rgb(image: Image.Image, options: dict[str, Any]) -> Image.Image:
    if depth := depth_of(image):
        ranges, values = options.get("ranges", {}), np.asarray(image)
        if own := ranges.get(depth) or ranges.get("array"):
            image = Image.fromarray(in_bytes(values, own))
        elif depth == "I":
            # Pillow would clip 16-bit values instead of scaling them.
            image = Image.fromarray((values.clip(0, 65535) >> 8).astype(np.uint8))
        else:
            image = Image.fromarray(in_bytes(values, (0, 1)))
    if image.has_transparency_data:
        ground = Image.new("RGBA", image.size, options.get("ground", "white"))
        image = Image.alpha_composite(ground, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def of_pixels(pixels: np.ndarray, bounds: Sequence[float], options: dict[str, Any]) -> Image.Image:
    """`pixels` is (height, width, channels)."""
    scaled = in_bytes(pixels, bounds)
    return in_rgb(Image.fromarray(scaled[..., 0] if scaled.shape[2] == 1 else scaled), options)


def in_bytes(values: np.ndarray, bounds: Sequence[float]) -> np.ndarray:
    low, high = bounds
    if values.dtype == np.uint8 and (low, high) == (0, 255):
        return values
    scaled = values.astype(np.result_type(values.dtype, np.float32))
    scaled -= low
    scaled *= 255 / (high - low)
    np.nan_to_num(scaled.clip(0, 255, out=scaled), copy=False)
    return scaled.round(out=scaled).astype(np.uint8)


def resized(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    channels, height, width = shape
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return (
        np.asarray(image.convert("L"))[None]
        if channels == 1
        else np.asarray(image).transpose(2, 0, 1)
    )


def is_stack(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 or (len(shape) == 4 and not {shape[1], shape[3]}.isdisjoint((1, 3, 4)))


def channels_last(stack: np.ndarray) -> np.ndarray:
    """As (rows, height, width, channels)."""
    if stack.ndim == 3:
        return stack[..., None]
    return stack if stack.shape[3] in (1, 3, 4) else stack.transpose(0, 2, 3, 1)


def extremes_of(stack: np.ndarray) -> np.ndarray:
    """The lowest value, the lowest and the highest but for outliers, and the highest."""
    rows = stack.reshape(len(stack), -1)
    if rows.dtype.kind == "b" or rows.dtype == np.uint8:
        return np.array([rows.min(), rows.min(), rows.max(), rows.max()], float)
    if not (is_finite := np.isfinite(rows)).all():
        rows = np.where(is_finite, rows, np.median(rows[is_finite]) if is_finite.any() else 0)
    last = rows.shape[1] - 1
    outliers = min(1 + last // _PIXELS_AN_OUTLIER, last // 2)
    lows, highs = np.partition(rows, [outliers, last - outliers])[:, [outliers, last - outliers]].T
    return np.array([rows.min(), lows.min(), highs.max(), rows.max()], float)


def bounds_of(extremes: Sequence[np.ndarray]) -> tuple[float, float]:
    """Those of a whole set, without any lone pixels that lie far from the rest."""
    lowest, low = np.min(extremes, 0)[:2]
    high, highest = np.max(extremes, 0)[2:]
    reach = (high - low) / 2 or np.inf
    return float(lowest if lowest >= low - reach else low), float(
        highest if highest <= high + reach else high
    )


def range_for(
    bounds: tuple[float, float], whites: Sequence[float], share: float = 0.5
) -> list[float]:
    """A usual range if the set fills `share` of it, and otherwise the set's own."""
    low, high = bounds
    for white in whites:
        # Resampling leaves some overshoot.
        fits = -0.1 * white <= low and high <= 1.1 * white
        if fits and (high - low >= share * white or high == low):
            return [0.0, white]
    return [low, high if high > low else low + max(1.0, abs(low))]


def grounds_that_hide(image: Image.Image) -> set[str]:
    """Those on which a shape of one colour, cut out by its transparency, would vanish."""
    pixels = np.asarray(image.convert("RGBA"))
    if pixels[..., 3].min() == 255 or not len(shown := pixels[pixels[..., 3] > 0][:, :3]):
        return set()
    return {
        name for name, hides in (("white", shown.min() > 230), ("black", shown.max() < 25)) if hides
    }
