"""Images, from files or from an array. One range of pixel values applies to a whole dataset."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from recombo.core.errors import RecomboError, wrap_parse_errors
from recombo.data.kinds.base import FileKind, Preset, as_file, report_image
from recombo.data.lazy import AnyRows, LazyItems, blocks, collect
from recombo.data.readers.arrays import require_numbers
from recombo.data.readers.media import named_items
from recombo.data.readers.table import Request, Source
from recombo.data.schema import InputSpec, evenly_spaced

if TYPE_CHECKING:
    from recombo.core.sections import Data

MAX_PIXELS = 150_000_000  # of one file
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_CHANNELS = (1, 3, 4)
_EXIF_ORIENTATION = 0x0112
# Limit on the longest side, in pixels, under `data.image_size: auto`.
_MAX_AUTO_SIDE = 32
# Images whose pixels span less than this, of 255, are nearly blank.
_MIN_PIXEL_RANGE = 32
# White in Pillow's deep modes, of integers and of floats, unless the options have a range.
_FILE_WHITES = {"I": 65535.0, "F": 1.0}


class ImageKind(FileKind):
    """Images, stored as uint8 (channels, height, width)."""

    full_scale = 255.0
    conv_domain = "pixels"
    suffixes = frozenset(
        {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
    )

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        preset = Preset(hidden=256, batch_size=128, norm_weight=0.2)
        # `model.recipe: paper` trains for more steps. Its steps are cheaper, and its latent
        # search needs a well-trained decoder.
        if min(shape[1:]) < 16:
            return replace(preset, steps=2400 if is_paper else 1200, reconstruction_scale=30)
        preset = replace(preset, encoder="conv", slot_size=24, steps=3000, reconstruction_scale=12)
        return replace(preset, steps=3500, short_steps=700) if is_paper else preset

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        if slots == 2 and shape[0] > 1:
            return ["sum", "bounded_sum", "mask_color", "mask_tint"]
        return ["sum", "bounded_sum"]

    def show(self, scaled: np.ndarray, spec: InputSpec) -> dict[str, str]:
        return report_image(scaled)

    def recognises(self, content: Any) -> bool:
        try:
            with _open_image(content, ""):
                return True
        except RecomboError as error:
            # Any other error means a faulty image, which is reported when it is read.
            return not isinstance(error.__cause__, UnidentifiedImageError)

    def matches_dataset(self, source: Source, data: "Data") -> bool:
        """An array needs more than the shape of images, which multivariate time series have too."""
        if (array := source.array) is None:
            return super().matches_dataset(source, data)
        if array.dtype.kind not in "biuf" or not _is_batch_shape(array.shape):
            return False
        name = source.reading.get("array", "").rpartition("/")[2].lower()
        if data.image_size != "auto" or name in ("imgs", "images"):
            return True
        shorter, longer = sorted(_channels_last(np.asarray(array[:1])).shape[1:3])
        if shorter < 4 or (longer > 2 * shorter and array.dtype != "u1" and len(array.shape) == 3):
            return False
        low, high = _extremes(blocks(array))
        is_in_range = low >= -0.1 * high and (high <= 1.1 * 255 or array.dtype.kind != "f")
        return is_in_range and not any(np.isnan(block).any() for block in blocks(array))

    def fit_convert(self, source: Source, data: "Data") -> tuple[InputSpec, AnyRows]:
        channels, size, options = (_survey_files if source.array is None else _survey_array)(source)
        longest = min(max(size), _MAX_AUTO_SIDE) if data.image_size == "auto" else data.image_size
        height, width = (max(1, round(length * longest / max(size))) for length in size)
        options["reading"] = {"size": [round(length) for length in size]}
        spec = InputSpec("image", (channels, height, width), options)
        rows = self.convert(source, spec)
        if channels > 1 and all((block == block[:, :1]).all() for block in blocks(rows)):
            # All channels are equal, so store the images as greyscale.
            spec = replace(spec, shape=(1, height, width))
            rows = collect(block[:, :1] for block in blocks(rows))
        low, high = np.quantile(np.asarray(rows[evenly_spaced(len(rows), 256)]), [0.005, 0.995])
        if high - low < _MIN_PIXEL_RANGE:
            note = f"The images are nearly blank: most pixels are {low:.0f} to {high:.0f} of 255."
            if any(pair not in ([0, 1], [0, 255]) for pair in options["ranges"].values()):
                raise RecomboError(f"{note} Clip their extreme pixels, or scale them to 8 bits.")
            source.notes.append(
                f"{note} Colour files keep 8 bits, so save deeper ones as an array."
            )
        return spec, rows

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        if source.array is None:
            return super().select_inputs(source, request, spec)
        shape, (channels, height, width) = source.array.shape, spec.shape
        is_single_image = len(shape) == 2 and min(shape) > 1
        if len(shape) == 3:
            is_channels_first = shape[0] == channels and (
                channels > 1 or shape[1:] == (height, width)
            )
            is_single_image = is_channels_first or (shape[2] in _CHANNELS and shape[2] != width)
        return (
            Source(source.name, array=np.asarray(source.array)[None]) if is_single_image else source
        )

    def decode(self, item: Any, name: str, spec: InputSpec) -> Image.Image:
        with _open_image(item, name) as image:
            return _to_rgb(ImageOps.exif_transpose(image), spec.options)

    def to_array(self, original: Any, spec: InputSpec) -> np.ndarray:
        image = original.resize(spec.shape[:0:-1], Image.Resampling.BILINEAR)
        return np.atleast_3d(image.convert("L") if spec.shape[0] == 1 else image).transpose(2, 0, 1)

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        if source.array is None:
            return super().convert(source, spec)
        bounds = _array_range(source, spec.options)

        def convert_block(block: np.ndarray) -> np.ndarray:
            batch = _to_uint8(_channels_last(block), bounds)
            if batch.shape[1:] == (*spec.shape[1:], spec.shape[0]):
                return batch.transpose(0, 3, 1, 2).copy()
            return np.stack(
                [self.to_array(_from_pixels(each, spec.options), spec) for each in batch]
            )

        return collect(map(convert_block, blocks(source.array)))

    def originals(self, source: Source, spec: InputSpec) -> LazyItems | None:
        if source.array is None:
            return super().originals(source, spec)
        get_bounds = cache(partial(_array_range, source, spec.options))

        def make_decoder(row: int) -> Any:
            pixels = _channels_last(np.array(source.array[row : row + 1]))[0]
            return partial(_from_pixels, _to_uint8(pixels, get_bounds()), spec.options)

        return LazyItems(make_decoder, np.arange(len(source)))

    def describe(self, spec: InputSpec) -> str:
        (channels, height, width), options = spec.shape, spec.options
        if (size := options.get("reading", {}).get("size")) is None:
            return ""
        ranges = list(options.get("ranges", {}).values()) or [[0, options.get("white", 255)]]
        spans = " and ".join(f"{low:g} to {high:g}" for low, high in ranges)
        return (
            f"In raw form, images of about {size[1]} × {size[0]} pixels become {width} × {height}, "
            f"{'grey' if channels == 1 else 'in colour'}. Black to white is {spans}."
        )

    def to_user_format(self, rows: np.ndarray, spec: InputSpec) -> np.ndarray:
        pixels = np.asarray(rows, np.float32).clip(0, 255).round().astype(np.uint8)
        return pixels[:, 0] if spec.shape[0] == 1 else pixels.transpose(0, 2, 3, 1)


@contextmanager
def _open_image(item: Any, name: str) -> Iterator[Image.Image]:
    """Open a path, bytes or a PIL image without decoding it, and check its size."""
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
    with wrap_parse_errors(name, "image"), warnings.catch_warnings(action="ignore"):
        try:
            is_open = isinstance(item, Image.Image)
            with (
                nullcontext(item) if is_open else Image.open(as_file(item), "r", _FORMATS) as image
            ):
                if image.width * image.height > MAX_PIXELS:
                    raise RecomboError(too_large)
                yield image
        except Image.DecompressionBombError:
            raise RecomboError(too_large) from None


def _survey_files(source: Source) -> tuple[int, Sequence[float], dict[str, Any]]:
    """Return the channels, the median (height, width), and the pixel range of each deep mode."""
    sizes, paged, extremes = [], [], defaultdict(list)
    for item, name in named_items(source):
        with _open_image(item, name) as image:
            is_rotated = image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
            sizes.append(image.size if is_rotated else image.size[::-1])
            # The extra frames of a phone's JPEG (MPO) are previews, so nothing is lost.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                paged.append(name)
            if image.mode[0] in _FILE_WHITES:
                extremes[image.mode[0]].append(_extremes([np.asarray(image)]))
            elif image.has_transparency_data:
                _check_visible(np.asarray(image.convert("RGBA")), name)
    if paged:
        source.notes.append(
            f"Only the first page or frame is read of {len(paged)} file(s), such as {paged[0]}. "
            "If the pages are channels, save the set as an array."
        )
    # A few deep files among 8-bit ones keep their full scale.
    common = {mode: pairs for mode, pairs in extremes.items() if 2 * len(pairs) > len(sizes)}
    ranges = {mode: _choose_range(np.min(pairs), np.max(pairs)) for mode, pairs in common.items()}
    return 3, np.median(sizes, axis=0).tolist(), {"ranges": ranges}


def _survey_array(source: Source) -> tuple[int, Sequence[float], dict[str, Any]]:
    """Return the channels, the (height, width) and the pixel range of an array of images."""
    low, high = _extremes(blocks(source.array))
    is_8_bit = source.array.dtype.kind != "f" and low >= 0 and 1 < high <= 255
    bounds = [0.0, 255.0] if is_8_bit else _choose_range(low, high)
    _, height, width, channels = _channels_last(np.asarray(source.array[:1])).shape
    if channels == 4:
        source.notes.append(f"{source.name}: the fourth channel is taken as transparency.")
        for row, block in enumerate(blocks(source.array, 1)):
            _check_visible(_to_uint8(_channels_last(block), bounds), source.where(row))
    return min(channels, 3), (height, width), {"ranges": {"array": bounds}}


def _check_visible(pixels: np.ndarray, name: str) -> None:
    """Refuse a white shape on a transparent ground, since that ground becomes white."""
    shape = pixels[pixels[..., 3] > 0][:, :3]
    if 0 < len(shape) < pixels[..., 3].size and shape.min() > 230:
        raise RecomboError(f"{name} is white on a transparent ground. Give it a dark background.")


def _extremes(parts: Iterable[np.ndarray]) -> tuple[float, float]:
    finite = (part[np.isfinite(part)] if part.dtype.kind == "f" else part for part in parts)
    pairs = [(float(part.min()), float(part.max())) for part in finite if part.size] or [(0, 0)]
    return float(np.min(pairs)), float(np.max(pairs))


def _choose_range(low: float, high: float) -> list[float]:
    """Return [black, white]: a standard range that the pixels half fill, or else their own."""
    for white in (1.0, 255.0, 65535.0):
        # Allow for the overshoot that resampling leaves.
        if -0.1 * white <= low and high <= 1.1 * white and not 0 < high - low < white / 2:
            return [0.0, white]
    return [float(low), float(high if high > low else low + max(1.0, abs(low)))]


def _array_range(source: Source, options: dict[str, Any]) -> Sequence[float]:
    """Return the [black, white] of training for an array. Pixels on another scale are an error."""
    array, ranges = source.array, options.get("ranges", {})
    require_numbers(array, source.name)
    if not _is_batch_shape(array.shape):
        raise RecomboError(f"{source.name} has shape {array.shape}, and the model takes images.")
    lowest, highest = _extremes(blocks(array))
    mode, is_deep = "F" if array.dtype.kind in "fb" else "I", array.dtype not in ("u1", bool)
    white = _FILE_WHITES[mode] if mode == "F" or options.get("reading", {}).get("is_deep") else 255
    own = [0.0, options.get("white", white if is_deep or mode == "F" else 255.0)]
    low, high = ranges.get("array") or (is_deep and ranges.get(mode)) or own
    # The dtype decides between the ranges 0-1 and 0-255: uint8 values are never fractions.
    if (low, high) == (0, 1) and array.dtype == "u1" and highest > 2:
        return [0.0, 255.0]
    # New images may be somewhat brighter or darker than any in training, and are clipped.
    is_too_dark = mode == "F" and 0 < highest <= 1.1 and high > 16
    if is_too_dark or highest > high + (high - low) or lowest < low - (high - low) / 2:
        raise RecomboError(
            f"{source.name} has pixels from {lowest:g} to {highest:g}, and the model takes "
            f"{low:g} to {high:g}. Scale them as the training images were."
        )
    return [low, high]


def _to_rgb(image: Image.Image, options: dict[str, Any]) -> Image.Image:
    if (mode := image.mode[0]) in _FILE_WHITES:
        ranges, values = options.get("ranges", {}), np.asarray(image)
        if (bounds := ranges.get(mode) or ranges.get("array")) or mode == "F":
            image = Image.fromarray(_to_uint8(values, bounds or (0, 1)))
        else:
            # Pillow would clip 16-bit values instead of scaling them.
            image = Image.fromarray((values.clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, options.get("ground", "white"))
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_pixels(pixels: np.ndarray, options: dict[str, Any]) -> Image.Image:
    """Convert uint8 pixels, (height, width, channels), to an RGB image."""
    return _to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), options)


def _to_uint8(values: np.ndarray, bounds: Sequence[float]) -> np.ndarray:
    """Scale values from `bounds` to 0-255 as uint8. Values outside are clipped, and NaN is 0."""
    low, high = bounds
    if values.dtype == np.uint8 and (low, high) == (0, 255):
        return values
    scaled = values.astype(np.result_type(values.dtype, np.float32))
    scaled -= low
    scaled *= 255 / (high - low)
    np.nan_to_num(scaled.clip(0, 255, out=scaled), copy=False)
    return scaled.round(out=scaled).astype(np.uint8)


def _is_batch_shape(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is (N, H, W), (N, C, H, W) or (N, H, W, C), and is not empty."""
    has_channels = len(shape) == 4 and (shape[1] in _CHANNELS or shape[3] in _CHANNELS)
    return math.prod(shape) > 0 and (len(shape) == 3 or has_channels)


def _channels_last(batch: np.ndarray) -> np.ndarray:
    """Return a view of a batch of images as (n_images, height, width, channels)."""
    batch = batch[..., None] if batch.ndim == 3 else batch
    return batch if batch.shape[3] in _CHANNELS else batch.transpose(0, 2, 3, 1)
