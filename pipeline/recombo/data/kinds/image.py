"""Pictures: uint8 (channels, height, width)."""

from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from recombo.data.kinds.base import Preset, picture
from recombo.data.kinds.files import FileKind
from recombo.data.lazy import AnyRows, LazyItems, blocks, collect
from recombo.data.readers import image_sets, images
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.schema import InputSpec

if TYPE_CHECKING:
    from recombo.core.settings import Data

_AUTO_SIDE = 32
_FEW_SHADES = 16


class ImageKind(FileKind):
    dtype = np.uint8
    full_scale = 255.0
    convolved = "pixels"
    suffixes = frozenset(
        {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
    )

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        if min(shape[1:]) < 16:
            return Preset("mlp", 256, 16, 128, 1200, 400, 30, 0.2)
        # Without replay a step costs half as much, and the search needs a well-trained h.
        steps, trial_steps = (3500, 700) if is_paper else (3000, 400)
        return Preset("conv", 256, 24, 128, steps, trial_steps, 12, 0.2)

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        return ["sum", "bounded_sum"] + ["mask_color", "mask_tint"] * (slots == 2 and shape[0] > 1)

    def show(self, scaled: np.ndarray, spec: InputSpec) -> dict[str, str]:
        return picture(scaled)

    def recognises(self, content: Any) -> bool:
        return not isinstance(content, bytes) or images.is_image(content)

    def claims(self, source: Source, data: "Data") -> bool:
        if source.array is None:
            return super().claims(source, data)
        return image_sets.is_of_pictures(source, is_told=data.image_size != "auto")

    def learn(self, source: Source, data: "Data", notes: list[str]) -> tuple[InputSpec, AnyRows]:
        survey = image_sets.survey_files if source.array is None else image_sets.survey_array
        channels, size, options = survey(source, notes)
        longest = min(max(size), _AUTO_SIDE) if data.image_size == "auto" else data.image_size
        height, width = (max(1, round(length * longest / max(size))) for length in size)
        options["reading"] = {**options.get("reading", {}), "size": [round(n) for n in size]}
        spec = InputSpec("image", (channels, height, width), options)
        rows = self.convert(source, spec)
        if channels > 1 and all((block == block[:, :1]).all() for block in blocks(rows)):
            spec = replace(spec, shape=(1, height, width))
            rows = collect(block[:, :1] for block in blocks(rows))
        low, high = images.bounds_of([images.extremes_of(block) for block in blocks(rows)])
        if high - low < _FEW_SHADES:
            notes.append(
                f"The images are nearly blank: their pixels are {low:g} to {high:g} of 255. "
                "Colour files keep 8 bits, so save deeper ones as an array."
            )
        return spec, rows

    def select(self, source: Source, request: Request, spec: InputSpec) -> Source:
        if source.array is None:
            return super().select(source, request, spec)
        shape, (channels, height, width) = source.array.shape, spec.shape
        is_coloured = len(shape) == 3 and (
            (shape[2] in (1, 3, 4) and shape[2] != width)
            or (shape[0] == channels and (channels > 1 or shape[1:] == (height, width)))
        )
        if (len(shape) == 2 and min(shape) > 1) or is_coloured:
            # One image, without an axis for rows.
            return Source(source.name, array=np.asarray(source.array)[None])
        return source

    def decoded(self, item: Any, name: str, spec: InputSpec) -> Any:
        return images.decoded(item, name, spec.options)

    def stored(self, original: Any, spec: InputSpec) -> np.ndarray:
        return images.resized(original, spec.shape)

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        if source.array is None:
            return super().convert(source, spec)
        bounds = image_sets.range_of_array(source, spec)

        def stored(block: np.ndarray) -> np.ndarray:
            stack = images.channels_last(block)
            if stack.shape[1:] == (*spec.shape[1:], spec.shape[0]):
                return images.in_bytes(stack, bounds).transpose(0, 3, 1, 2).copy()
            pictures = (images.of_pixels(pixels, bounds, spec.options) for pixels in stack)
            return np.stack([self.stored(own, spec) for own in pictures])

        return collect(map(stored, blocks(source.array)))

    def originals(self, source: Source, spec: InputSpec) -> LazyItems | None:
        if source.array is None:
            return super().originals(source, spec)
        bounds = cache(partial(image_sets.range_of_array, source, spec))

        def make(row: int) -> Any:
            pixels = images.channels_last(np.array(source.array[row : row + 1]))[0]
            return partial(images.of_pixels, pixels, bounds(), spec.options)

        return LazyItems(make, np.arange(len(source)))

    def describe(self, spec: InputSpec) -> str:
        (channels, height, width), options = spec.shape, spec.options
        size = options.get("reading", {}).get("size")
        if size is None:
            return ""
        ranges = list(options.get("ranges", {}).values()) or [[0, options.get("white", 255)]]
        spans = " and ".join(f"{low:g} to {high:g}" for low, high in ranges)
        return (
            f"Images of about {size[1]} × {size[0]} pixels become {width} × {height}, "
            f"{'grey' if channels == 1 else 'in colour'}. Black to white is {spans}."
        )

    def rendered(self, rows: np.ndarray, spec: InputSpec) -> np.ndarray:
        pixels = np.asarray(rows, np.float32).clip(0, 255).round().astype(np.uint8)
        return pixels[:, 0] if spec.shape[0] == 1 else pixels.transpose(0, 2, 3, 1)
