"""What a set of images shares: its size, its range of values and its ground."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from PIL import Image

from recombo.core.errors import RecomboError
from recombo.data.lazy import AnyRows, blocks
from recombo.data.readers import images
from recombo.data.readers.arrays import require_numbers
from recombo.data.readers.media import named_items
from recombo.data.readers.source import Source
from recombo.data.schema import InputSpec

# The channels, the height and width, and the options of the InputSpec.
Survey = tuple[int, tuple[float, float], dict[str, Any]]
# The range that a deep file has unless the set says otherwise, and then other usual ones.
_WHITES = {"I": (65535.0, 255.0), "F": (1.0, 255.0)}
_ARRAY_WHITES = (1.0, 255.0, 65535.0)


def survey_files(source: Source, notes: list[str]) -> Survey:
    """Only deep and transparent images are decoded."""
    sizes, paged, hiding, extremes = [], [], set[str](), defaultdict(list)
    for item, name in named_items(source):
        with images.opened(item, name) as image:
            sizes.append(images.upright_size(image))
            # A phone's JPEG may hold previews, which are no loss.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                paged.append(name)
            if depth := images.depth_of(image):
                extremes[depth].append(images.extremes_of(np.asarray(image)[None]))
            elif image.has_transparency_data:
                hiding |= images.grounds_that_hide(image)
    options = _ground(hiding, notes)
    for depth, own in extremes.items():
        # Among 8-bit files, a deep one was most likely saved from the same scale.
        share = 0.5 if 2 * len(own) > len(sizes) else 1 / 16
        found = images.range_for(images.bounds_of(own), _WHITES[depth], share)
        if found != [0, _WHITES[depth][0]]:
            options.setdefault("ranges", {})[depth] = found
    if "I" in extremes:
        options["reading"] = {"is_deep": True}
    if paged:
        notes.append(
            f"Only the first page or frame is read of {len(paged)} file(s), such as {paged[0]}. "
            "If the pages are channels, save the set as an array."
        )
    height, width = np.median(sizes, 0).tolist()
    return 3, (height, width), options


def _ground(hiding: set[str], notes: list[str]) -> dict[str, Any]:
    if "white" not in hiding:
        return {}
    ground = "gray" if "black" in hiding else "black"
    notes.append(f"Transparent pixels are {ground}, since some shapes would vanish on white.")
    return {"ground": ground}


def _bounds(array: AnyRows) -> tuple[float, float]:
    return images.bounds_of([images.extremes_of(block) for block in blocks(array)])


def is_of_pictures(source: Source, is_told: bool) -> bool:
    """Series of measurements have three axes too, and resizing would mix their sensors."""
    array = source.array
    if array.dtype.kind not in "biuf" or not math.prod(array.shape):
        return False
    if not images.is_stack(array.shape):
        return False
    name = source.reading.get("array", "").rpartition("/")[2].lower()
    if is_told or name in ("imgs", "images"):
        return True
    shorter, longer = sorted(images.channels_last(np.asarray(array[:1])).shape[1:3])
    if shorter < 4 or (longer > 2 * shorter and array.dtype != np.uint8 and len(array.shape) == 3):
        return False
    if array.dtype.kind in "bu":
        return True
    low, high = _bounds(array)
    has_gaps = array.dtype.kind == "f" and any(np.isnan(block).any() for block in blocks(array))
    return low >= -0.1 * high and (high <= 1.1 * 255 or array.dtype.kind == "i") and not has_gaps


def survey_array(source: Source, notes: list[str]) -> Survey:
    array, (low, high) = source.array, _bounds(source.array)
    _, height, width, channels = images.channels_last(np.asarray(array[:1])).shape
    is_whole = array.dtype.kind != "f"
    if is_whole and 0 <= low <= high <= 255:
        found = [0.0, 1.0 if high <= 1 else 255.0]
    else:
        found = images.range_for((low, high), _ARRAY_WHITES[is_whole:])
    options: dict[str, Any] = {"ranges": {"array": found}}
    if found in ([0, 1], [0, 255]):
        options = {"white": found[1]}
    if channels == 4:
        stacks = (images.in_bytes(images.channels_last(block), found) for block in blocks(array))
        pictures = (Image.fromarray(pixels) for stack in stacks for pixels in stack)
        options |= _ground({g for own in pictures for g in images.grounds_that_hide(own)}, notes)
        notes.append(f"{source.name}: the fourth channel is taken as transparency.")
    return min(channels, 3), (height, width), options | {"reading": {"is_whole": is_whole}}


def range_of_array(source: Source, spec: InputSpec) -> list[float]:
    """That of the training set, unless these pixels are plainly on the other usual scale."""
    array, options = source.array, spec.options
    require_numbers(array, source.name)
    if not images.is_stack(array.shape):
        raise RecomboError(f"{source.name} has shape {array.shape}, and the model takes images.")
    is_float, ranges = array.dtype.kind == "f", options.get("ranges", {})
    of_files = None if array.dtype in (np.uint8, bool) else ranges.get("F" if is_float else "I")
    reading = options.get("reading", {})
    is_deep = array.dtype == np.uint16 and reading.get("is_deep")
    usual = 65535.0 if is_deep else 1.0 if array.dtype.kind in "fb" else 255.0
    low, high = ranges.get("array") or of_files or [0.0, options.get("white", usual)]
    lowest, highest = _bounds(array)
    was_whole = reading.get("is_whole", True)
    is_fraction = (is_float or array.dtype == bool) and 0 < highest <= 1.1 and high > 16
    if is_fraction and was_whole and (low, high) == (0, 255):
        return [0.0, 1.0]
    has_bytes = array.dtype == np.uint8 or not ("white" in options or ranges)
    if (low, high) == (0, 1) and 2 < highest <= 255 and lowest >= 0 and has_bytes:
        return [0.0, 255.0]
    # New images may be somewhat brighter or darker than any in training, and are clipped.
    if is_fraction or highest > high + (high - low) or lowest < low - (high - low) / 2:
        raise RecomboError(
            f"{source.name} has pixels from {lowest:g} to {highest:g}, and the model takes "
            f"{low:g} to {high:g}. Scale them as the training images were."
        )
    return [low, high]
