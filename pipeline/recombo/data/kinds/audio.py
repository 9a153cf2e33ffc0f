"""Audio inputs."""

from typing import TYPE_CHECKING, Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.kinds.base import Preset
from recombo.data.kinds.files import FileKind
from recombo.data.lazy import AnyRows
from recombo.data.readers import audio
from recombo.data.readers.media import named_items
from recombo.data.readers.source import Source
from recombo.data.readers.table import Request
from recombo.data.schema import InputSpec

if TYPE_CHECKING:
    from recombo.core.sections import Data

_MEL_BANDS = 40
_FRAMES = 32
_MAX_SAMPLE_RATE = 16_000


class AudioKind(FileKind):
    """Recordings, stored as float32 log-mel spectrograms (mel bands, frames)."""

    # One mean and standard deviation per mel band, shared over time.
    pooled_axes = (0, 2)
    conv_domain = "frames"
    augmentation = "frames"
    caption = "Time runs across, and pitch up."
    blank_description = "are silent"
    suffixes = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"})

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset(
            encoder="conv",
            hidden=128,
            slot_size=16,
            batch_size=64,
            steps=1500,
            trial_steps=400,
            reconstruction_scale=0.5,
        )

    def recognises(self, content: Any) -> bool:
        return isinstance(content, bytes) and audio.is_recording(content)

    def fit_convert(
        self, source: Source, data: "Data", notes: list[str]
    ) -> tuple[InputSpec, AnyRows]:
        """Resample all recordings to one low rate, so that bandwidth cannot leak the label.

        The rate is the 10th percentile and not the minimum, which a single odd file would set.
        """
        rates = []
        for item, name in named_items(source):
            with audio.open_recording(item, name) as file:
                rates.append((int(file.samplerate), name))
        rates.sort()
        min_rate, min_rate_file = rates[0]
        max_rate = rates[-1][0]
        rate = min(rates[len(rates) // 10][0], _MAX_SAMPLE_RATE)
        n_below = sum(file_rate < rate for file_rate, _ in rates)
        if n_below:
            notes.append(
                f"{n_below} recording(s) have a sample rate below the set's {rate:,} Hz, and lack "
                f"its high pitches, such as {min_rate_file} at {min_rate:,} Hz."
            )
        elif rate < min(max_rate, _MAX_SAMPLE_RATE):
            notes.append(
                f"Every recording is downsampled to {rate:,} Hz, to match files such as "
                f"{min_rate_file}."
            )
        spec = InputSpec("audio", (_MEL_BANDS, _FRAMES), {"sample_rate": rate})
        return spec, self.convert(source, spec)

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        is_spectrograms = source.array is not None and source.array.shape[1:] == spec.shape
        return source if is_spectrograms else super().select_inputs(source, request, spec)

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        """Recordings become spectrograms. An array of those, as `imagine` gives, stays as it is."""
        if source.items is not None:
            return super().convert(source, spec)
        spectrograms = np.asarray(source.array, np.float32)
        if not np.isfinite(spectrograms).all():
            raise RecomboError(f"{source.name} has values that are not finite numbers.")
        return spectrograms

    def decode(self, item: Any, name: str, spec: InputSpec) -> tuple[np.ndarray, int]:
        return audio.decode_recording(item, name)

    def to_array(self, original: Any, spec: InputSpec) -> np.ndarray:
        waveform, sample_rate = original
        return audio.log_mel(waveform, sample_rate, spec)

    def is_blank(self, rows: np.ndarray) -> np.ndarray:
        # Digital silence has the same value in every band and frame.
        return np.asarray(np.ptp(rows, axis=(1, 2)) < 1e-3)

    def describe(self, spec: InputSpec) -> str:
        return (
            f"Recordings become mono at a sample rate of {spec.options['sample_rate']:,} Hz, lose "
            f"their silent ends, and are {spec.shape[0]} log-mel bands by {spec.shape[1]} frames."
        )

    def to_user_format(self, rows: np.ndarray, spec: InputSpec) -> np.ndarray:
        return np.asarray(rows, np.float32)
