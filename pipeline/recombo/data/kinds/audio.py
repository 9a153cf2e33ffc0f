"""Recordings: float32 (mel bands, frames)."""

from typing import TYPE_CHECKING, Any

import numpy as np

from recombo.data.kinds.base import Preset
from recombo.data.kinds.files import FileKind
from recombo.data.lazy import AnyRows
from recombo.data.readers import audio
from recombo.data.readers.media import named_items
from recombo.data.readers.source import Source
from recombo.data.schema import InputSpec

if TYPE_CHECKING:
    from recombo.core.settings import Data

_BANDS, _FRAMES = 40, 32
_HIGHEST_RATE = 16_000


class AudioKind(FileKind):
    # A band has one mean and one scale, wherever in time.
    pooled_axes = (0, 2)
    convolved = "frames"
    augmentation = "frames"
    caption = "Time runs across, and pitch up."
    suffixes = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"})

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("conv", 128, 16, 64, 1500, 400, 0.5)

    def recognises(self, content: Any) -> bool:
        return isinstance(content, bytes) and audio.is_recording(content)

    def learn(self, source: Source, data: "Data", notes: list[str]) -> tuple[InputSpec, AnyRows]:
        """All share a low rate, so that bandwidth cannot give a recording away. It is not the
        very lowest, which one odd file would set."""
        rates = []
        for item, name in named_items(source):
            with audio.opened(item, name) as file:
                rates.append((int(file.samplerate), name))
        rates.sort()
        rate = min(rates[len(rates) // 10][0], _HIGHEST_RATE)
        if lower := sum(own < rate for own, _ in rates):
            notes.append(
                f"{lower} recording(s) have a sample rate below the set's {rate:,} Hz, and lack "
                f"its high pitches, such as {rates[0][1]} at {rates[0][0]:,} Hz."
            )
        elif rate < min(rates[-1][0], _HIGHEST_RATE):
            notes.append(
                f"Every recording is cut to the {rate:,} Hz of those such as {rates[0][1]}."
            )
        spec = InputSpec("audio", (_BANDS, _FRAMES), {"sample_rate": rate})
        return spec, self.convert(source, spec)

    def decoded(self, item: Any, name: str, spec: InputSpec) -> tuple[np.ndarray, int]:
        return audio.decoded(item, name)

    def stored(self, original: Any, spec: InputSpec) -> np.ndarray:
        return audio.log_mel(original[0], original[1], spec)

    def describe(self, spec: InputSpec) -> str:
        return (
            f"Recordings become mono at a sample rate of {spec.options['sample_rate']:,} Hz, lose "
            f"their silent ends, and are {spec.shape[0]} log-mel bands by {spec.shape[1]} frames."
        )

    def rendered(self, rows: np.ndarray, spec: InputSpec) -> np.ndarray:
        return np.asarray(rows, np.float32)
