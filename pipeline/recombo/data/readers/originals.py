"""Inputs at full quality, for a pretrained encoder that may run on another host."""

import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recombo.data.lazy import AnyRows, LazyItems
from recombo.data.readers import audio, images
from recombo.data.schema import InputSpec


def of_items(contents: Sequence[Any], names: Sequence[str], spec: InputSpec) -> LazyItems:
    def make(row: int) -> Any:
        content = contents[row]
        content = content.read_bytes() if isinstance(content, Path) else content
        return partial(_decoded, content, names[row], spec.kind)

    return LazyItems(make, np.arange(len(contents)))


def of_array(array: AnyRows, spec: InputSpec) -> LazyItems | None:
    def make(row: int) -> Any:
        pixels: Any = images.channels_last(np.array(array[row : row + 1]))
        white = spec.options.get("white", 1.0 if pixels.dtype.kind in "fb" else 255.0)
        return partial(_of_pixels, pixels[0], white)

    return LazyItems(make, np.arange(len(array))) if spec.kind == "image" else None


def of_texts(texts: Sequence[str]) -> LazyItems:
    return LazyItems(lambda row: partial(str, texts[row]), np.arange(len(texts)))


def _of_pixels(pixels: np.ndarray, white: float) -> Any:
    return images.in_rgb(images.picture_of(pixels, white))


def _decoded(content: Any, name: str, kind: str) -> Any:
    if kind == "audio":
        wave, rate = audio.read_wave(io.BytesIO(content), name)
        return wave.astype(np.float32), rate
    if not isinstance(content, bytes):
        return images.in_rgb(content)
    with images._opened(io.BytesIO(content), name) as image:
        return images.in_rgb(image)
