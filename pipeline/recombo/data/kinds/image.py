"""Image inputs."""

from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from recombo.data.kinds.base import Preset, report_image
from recombo.data.kinds.files import FileKind
from recombo.data.lazy import AnyRows, LazyItems, blocks, collect
from recombo.data.readers import image_sets, images
from recombo.data.readers.source import Source
from recombo.data.readers.table import Request
from recombo.data.schema import InputSpec

if TYPE_CHECKING:
    from recombo.core.sections import Data

# Limit on the longest side, in pixels, under `data.image_size: auto`.
_MAX_AUTO_SIDE = 32
# A dataset whose pixel values span less than this gets a warning.
_MIN_PIXEL_RANGE = 16


class ImageKind(FileKind):
    """Images, from files or from an array, stored as uint8 (channels, height, width)."""

    full_scale = 255.0
    conv_domain = "pixels"
    suffixes = frozenset(
        {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
    )

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        if min(shape[1:]) < 16:
            return Preset(
                encoder="mlp",
                hidden=256,
                slot_size=16,
                batch_size=128,
                steps=1200,
                trial_steps=400,
                reconstruction_scale=30,
                norm_weight=0.2,
            )
        # The paper's recipe gets more steps: without replay a step costs half as much, and its
        # search needs a well-trained h.
        return Preset(
            encoder="conv",
            hidden=256,
            slot_size=24,
            batch_size=128,
            steps=3500 if is_paper else 3000,
            trial_steps=700 if is_paper else 400,
            reconstruction_scale=12,
            norm_weight=0.2,
        )

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        if slots == 2 and shape[0] > 1:
            return ["sum", "bounded_sum", "mask_color", "mask_tint"]
        return ["sum", "bounded_sum"]

    def show(self, scaled: np.ndarray, spec: InputSpec) -> dict[str, str]:
        return report_image(scaled)

    def recognises(self, content: Any) -> bool:
        return not isinstance(content, bytes) or images.is_image(content)

    def matches_dataset(self, source: Source, data: "Data") -> bool:
        if source.array is None:
            return super().matches_dataset(source, data)
        has_image_size = data.image_size != "auto"
        return image_sets.is_image_array(source, has_image_size)

    def fit_convert(
        self, source: Source, data: "Data", notes: list[str]
    ) -> tuple[InputSpec, AnyRows]:
        survey = (
            image_sets.infer_file_properties
            if source.array is None
            else image_sets.infer_array_properties
        )
        channels, size, options = survey(source, notes)
        longest = min(max(size), _MAX_AUTO_SIDE) if data.image_size == "auto" else data.image_size
        height, width = (max(1, round(length * longest / max(size))) for length in size)
        options["reading"] = {**options.get("reading", {}), "size": [round(n) for n in size]}
        spec = InputSpec("image", (channels, height, width), options)
        rows = self.convert(source, spec)
        if channels > 1 and all((block == block[:, :1]).all() for block in blocks(rows)):
            # All channels are equal, so store the images as greyscale.
            spec = replace(spec, shape=(1, height, width))
            rows = collect(block[:, :1] for block in blocks(rows))
        low, high = images.combine_extremes(
            [images.pixel_extremes(block) for block in blocks(rows)]
        )
        if high - low < _MIN_PIXEL_RANGE:
            notes.append(
                f"The images are nearly blank: their pixels are {low:g} to {high:g} of 255. "
                "Colour files keep 8 bits, so save deeper ones as an array."
            )
        return spec, rows

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        if source.array is None:
            return super().select_inputs(source, request, spec)
        shape = source.array.shape
        channels, height, width = spec.shape
        if len(shape) == 3:
            is_channels_last = shape[2] in (1, 3, 4) and shape[2] != width
            is_channels_first = shape[0] == channels and (
                channels > 1 or shape[1:] == (height, width)
            )
            is_single_image = is_channels_last or is_channels_first
        else:
            is_single_image = len(shape) == 2 and min(shape) > 1
        if is_single_image:
            # Add the batch axis.
            return Source(source.name, array=np.asarray(source.array)[None])
        return source

    def decode(self, item: Any, name: str, spec: InputSpec) -> Any:
        return images.decode_image(item, name, spec.options)

    def to_array(self, original: Any, spec: InputSpec) -> np.ndarray:
        return images.resize_to_array(original, spec.shape)

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        if source.array is None:
            return super().convert(source, spec)
        bounds = image_sets.array_pixel_range(source, spec)

        def convert_block(block: np.ndarray) -> np.ndarray:
            batch = images.channels_last(block)
            if batch.shape[1:] == (*spec.shape[1:], spec.shape[0]):
                return images.scale_to_uint8(batch, bounds).transpose(0, 3, 1, 2).copy()
            originals = (images.pixels_to_image(pixels, bounds, spec.options) for pixels in batch)
            return np.stack([self.to_array(original, spec) for original in originals])

        return collect(map(convert_block, blocks(source.array)))

    def originals(self, source: Source, spec: InputSpec) -> LazyItems | None:
        if source.array is None:
            return super().originals(source, spec)
        get_bounds = cache(partial(image_sets.array_pixel_range, source, spec))

        def make_decoder(row: int) -> Any:
            pixels = images.channels_last(np.array(source.array[row : row + 1]))[0]
            return partial(images.pixels_to_image, pixels, get_bounds(), spec.options)

        return LazyItems(make_decoder, np.arange(len(source)))

    def describe(self, spec: InputSpec) -> str:
        channels, height, width = spec.shape
        options = spec.options
        size = options.get("reading", {}).get("size")
        if size is None:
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
