"""Recordings as waves, and waves as log-mel frames."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError, damage_explained
from recombo.data.limits import MAX_AUDIO_SAMPLES, MAX_AUDIO_SECONDS, MAX_SAMPLE_RATE
from recombo.data.readers.media import stream_of
from recombo.data.schema import InputSpec

_WINDOW_SECONDS, _HOP_SECONDS = 0.025, 0.010
# Leading and trailing frames this far below the loudest are cut as silence.
_SILENCE_DECIBELS = 35
_BLOCK_VALUES, _BLOCK_FRAMES = 1 << 20, 2048


def is_recording(content: bytes) -> bool:
    import soundfile

    try:
        return bool(soundfile.info(stream_of(content)))
    except soundfile.SoundFileError:
        return False


@contextmanager
def opened(item: Any, name: str) -> Iterator[Any]:
    import soundfile

    with damage_explained(name, "recording"), soundfile.SoundFile(stream_of(item)) as file:
        rate, seconds = file.samplerate, file.frames / file.samplerate
        if seconds > MAX_AUDIO_SECONDS:
            raise RecomboError(
                f"{name} lasts {seconds:.0f} s, and the limit is {MAX_AUDIO_SECONDS} s. "
                "Cut it into clips."
            )
        if rate > MAX_SAMPLE_RATE or file.frames > MAX_AUDIO_SAMPLES:
            raise RecomboError(
                f"{name} has {file.frames:,} samples at {rate:,} Hz, and the limits are "
                f"{MAX_AUDIO_SAMPLES:,} and {MAX_SAMPLE_RATE:,} Hz. Resample it."
            )
        yield file


def decoded(item: Any, name: str) -> tuple[np.ndarray, int]:
    """A mono float32 wave and its rate. Channels are mixed a block at a time."""
    with opened(item, name) as file:
        wave, rate, filled = np.empty(file.frames, np.float32), int(file.samplerate), 0
        while len(block := file.read(_BLOCK_VALUES // file.channels, always_2d=True)):
            wave[filled : filled + len(block)] = block.mean(1)
            filled += len(block)
    if not filled or not np.isfinite(wave[:filled]).all():
        raise RecomboError(f"{name} holds no sound, or samples that are not numbers. Remove it.")
    return wave[:filled], rate


def log_mel(wave: np.ndarray, rate: int, spec: InputSpec) -> np.ndarray:
    """Trims silence, and stretches what is left to a fixed number of frames."""
    target = spec.options["sample_rate"]
    # Only a very long wave is too large for double precision.
    wave = wave.astype(float) if len(wave) < 16 * _BLOCK_VALUES else wave
    if rate != target:
        from scipy.signal import resample_poly

        common = math.gcd(rate, target)
        wave = resample_poly(wave, target // common, rate // common)
    bands, frames = spec.shape
    window, hop = max(round(_WINDOW_SECONDS * target), 2), max(round(_HOP_SECONDS * target), 1)
    size = 2 << (window - 1).bit_length()
    pieces = np.lib.stride_tricks.sliding_window_view(np.pad(wave, window // 2 + 1), window)[::hop]
    blocks = (pieces[at : at + _BLOCK_FRAMES] for at in range(0, len(pieces), _BLOCK_FRAMES))
    powers = (np.abs(np.fft.rfft(block * np.hanning(window), size)) ** 2 for block in blocks)
    mel = np.concatenate([power @ _mel_filters(target, size, bands).T for power in powers])
    loudness = mel.sum(1)
    loud = np.flatnonzero(loudness >= loudness.max() * 10 ** (-_SILENCE_DECIBELS / 10))
    logs = np.log(mel[loud[0] : loud[-1] + 1] + 1e-8)
    return _stretch(logs, frames).T.astype(np.float32)


def _stretch(rows: np.ndarray, count: int) -> np.ndarray:
    """Averages `rows` over `count` equal spans."""
    totals = np.concatenate([np.zeros_like(rows[:1]), rows.cumsum(0)])
    edges = np.linspace(0, len(rows), count + 1)
    whole = np.minimum(edges.astype(int), len(rows) - 1)
    at_edges = totals[whole] + (edges - whole)[:, None] * rows[whole]
    return np.diff(at_edges, axis=0) * count / len(rows)


@cache
def _mel_filters(rate: int, size: int, bands: int) -> np.ndarray:
    mels = np.linspace(0, math.log1p(rate / 2 / 700), bands + 2)
    corners = 700 * np.expm1(mels)
    hertz = np.fft.rfftfreq(size, 1 / rate)
    return np.stack([np.interp(hertz, corners[i : i + 3], [0, 1, 0]) for i in range(bands)])
