"""Recordings: decoded to waveforms, and stored as log-mel spectrograms."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from recombo.core.errors import RecomboError, wrap_parse_errors
from recombo.data.kinds.base import FileKind, Preset, as_file
from recombo.data.lazy import AnyRows
from recombo.data.readers.media import named_items
from recombo.data.readers.table import Request, Source
from recombo.data.schema import InputSpec

if TYPE_CHECKING:
    from recombo.core.sections import Data

# The limits for one channel of one recording.
MAX_AUDIO_SECONDS, MAX_AUDIO_SAMPLES, MAX_SAMPLE_RATE = 600, 120_000_000, 768_000
_MEL_BANDS, _FRAMES = 40, 32
_TELEPHONE_RATE, _MAX_RATE = 8000, 16_000
_WINDOW_SECONDS, _HOP_SECONDS = 0.025, 0.010
# Leading and trailing frames this far below the loudest frame are trimmed as silence.
_SILENCE_DECIBELS = 35
# Channels cancel if their mean has less than this share of the energy of unrelated channels' mean.
_MIN_MIXED_ENERGY = 0.1
_BLOCK_SAMPLES, _BLOCK_FRAMES = 1 << 20, 2048
# A longer waveform stays in float32, to save memory.
_MAX_FLOAT64_SAMPLES = 1 << 24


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
        return Preset("conv", steps=1500, reconstruction_scale=0.5)

    def recognises(self, content: Any) -> bool:
        import soundfile

        try:
            return isinstance(content, bytes) and bool(soundfile.info(as_file(content)))
        except soundfile.SoundFileError:
            return False

    def fit_convert(self, source: Source, data: "Data") -> tuple[InputSpec, AnyRows]:
        """Resample all recordings to the lowest rate, so that bandwidth cannot leak the label."""
        rates = []
        for item, name in named_items(source):
            with _open_recording(item, name) as file:
                rates.append((min(int(file.samplerate), _MAX_RATE), name))
        rate, name = min(rates)
        if rate < max(rates)[0]:
            note = f"Every recording is downsampled to {rate:,} Hz, to match files such as {name}."
            if rate < _TELEPHONE_RATE:
                raise RecomboError(f"{note} That loses too much. Remove those, or resample all.")
            source.notes.append(note)
        spec = InputSpec("audio", (_MEL_BANDS, _FRAMES), {"sample_rate": rate})
        return spec, self.convert(source, spec)

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        is_spectrograms = source.array is not None and source.array.shape[1:] == spec.shape
        return source if is_spectrograms else super().select_inputs(source, request, spec)

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        """Recordings become spectrograms. An array of those, as `imagine` gives, stays as it is."""
        if source.items is not None:
            return super().convert(source, spec)
        spectrograms = np.asarray(source.array).astype(np.float32)
        if not np.isfinite(spectrograms).all():
            raise RecomboError(f"{source.name} has values that are not finite numbers.")
        return spectrograms

    def decode(self, item: Any, name: str, spec: InputSpec) -> tuple[np.ndarray, int]:
        """Return the mean of the channels as float32, (n_samples,), and the sample rate."""
        with _open_recording(item, name) as file:
            parts, energy = [np.zeros(0, np.float32)], 0.0
            while len(block := file.read(_BLOCK_SAMPLES // file.channels, always_2d=True)):
                parts.append(block.mean(axis=1).astype(np.float32))
                energy += np.square(block).sum() / file.channels**2
            waveform, rate = np.concatenate(parts), int(file.samplerate)
        if not len(waveform) or not np.isfinite(waveform).all():
            raise RecomboError(
                f"{name} holds no sound, or samples that are not numbers. Remove it."
            )
        if np.dot(waveform, waveform) < _MIN_MIXED_ENERGY * energy:
            raise RecomboError(
                f"The channels of {name} cancel each other. Save one as a mono file."
            )
        return waveform, rate

    def to_array(self, original: Any, spec: InputSpec) -> np.ndarray:
        """Compute the log-mel spectrogram between the silent ends, stretched to `spec.shape`."""
        (waveform, original_rate), rate = original, spec.options["sample_rate"]
        if len(waveform) < _MAX_FLOAT64_SAMPLES:
            waveform = waveform.astype(float)
        n_mels, n_frames = spec.shape
        window = max(round(_WINDOW_SECONDS * rate), 2)
        hop, n_fft = max(round(_HOP_SECONDS * rate), 1), 2 << (window - 1).bit_length()
        padded = np.pad(resample(waveform, original_rate, rate), window // 2 + 1)
        frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop]
        blocks = np.split(frames, range(_BLOCK_FRAMES, len(frames), _BLOCK_FRAMES))
        powers = (np.abs(np.fft.rfft(block * np.hanning(window), n_fft)) ** 2 for block in blocks)
        mel = np.concatenate([power @ _mel_filterbank(rate, n_fft, n_mels).T for power in powers])
        energy = mel.sum(axis=1)
        audible = np.flatnonzero(energy >= energy.max() * 10 ** (-_SILENCE_DECIBELS / 10))
        return _resample_frames(np.log(mel[audible[0] : audible[-1] + 1] + 1e-8), n_frames).T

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


@contextmanager
def _open_recording(item: Any, name: str) -> Iterator[Any]:
    """Open a path or bytes as a `soundfile.SoundFile`, and check its length and sample rate."""
    import soundfile

    with wrap_parse_errors(name, "recording"), soundfile.SoundFile(as_file(item)) as file:
        rate = file.samplerate
        if rate > MAX_SAMPLE_RATE or file.frames > min(MAX_AUDIO_SAMPLES, MAX_AUDIO_SECONDS * rate):
            raise RecomboError(
                f"{name} lasts {file.frames / rate:.0f} s at {rate:,} Hz, and the limits are "
                f"{MAX_AUDIO_SECONDS} s, {MAX_AUDIO_SAMPLES:,} samples and {MAX_SAMPLE_RATE:,} Hz. "
                "Cut it into clips, or resample it."
            )
        yield file


def resample(waveform: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """Change the sample rate by polyphase filtering."""
    from scipy.signal import resample_poly

    return np.asarray(resample_poly(waveform, new_rate, rate))


def _resample_frames(frames: np.ndarray, n_frames: int) -> np.ndarray:
    """Average (n, n_mels) frames over equal spans of time, giving (n_frames, n_mels)."""
    cumulative = np.concatenate([np.zeros_like(frames[:1]), frames.cumsum(axis=0)])
    edges = np.linspace(0, len(frames), n_frames + 1)
    indices = np.minimum(edges.astype(int), len(frames) - 1)
    integrals = cumulative[indices] + (edges - indices)[:, None] * frames[indices]
    return np.diff(integrals, axis=0) * n_frames / len(frames)


@cache
def _mel_filterbank(sample_rate: int, n_fft: int, n_mels: int) -> np.ndarray:
    """Return triangular filters on the HTK mel scale, (n_mels, n_fft // 2 + 1)."""
    mels = np.linspace(0, math.log1p(sample_rate / 2 / 700), n_mels + 2)
    edges = 700 * np.expm1(mels)
    frequencies = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    return np.stack([np.interp(frequencies, edges[i : i + 3], [0, 1, 0]) for i in range(n_mels)])
