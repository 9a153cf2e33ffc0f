"""Recordings as log-mel frames."""

import math
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.limits import MAX_AUDIO_SECONDS
from recombo.data.schema import InputSpec

AUDIO_SUFFIXES = {".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"}
BANDS = 40
FRAMES = 32
HIGHEST_RATE = 16_000
_WINDOW_SECONDS, _HOP_SECONDS = 0.025, 0.010
# Leading and trailing frames this far below the loudest are cut as silence.
_SILENCE_DECIBELS = 35


def audio_spec(rates: list[int]) -> InputSpec:
    """The lowest rate is shared by all, so that bandwidth cannot give a recording away."""
    return InputSpec("audio", (BANDS, FRAMES), {"sample_rate": min(*rates, HIGHEST_RATE)})


def sample_rate_of(file: Path | BinaryIO, name: str) -> int:
    import soundfile

    try:
        info = soundfile.info(file)
    except soundfile.SoundFileError as error:
        raise RecomboError(
            f"{name} is not a readable recording ({error}). Mend or remove it."
        ) from error
    if info.duration > MAX_AUDIO_SECONDS:
        raise RecomboError(
            f"{name} lasts {info.duration:.0f} s, and the limit is {MAX_AUDIO_SECONDS} s. "
            "Cut it into clips."
        )
    return int(info.samplerate)


def read_audio(file: Path | BinaryIO, name: str, spec: InputSpec) -> np.ndarray:
    return log_mel(*read_wave(file, name), spec)


def read_wave(file: Path | BinaryIO, name: str) -> tuple[np.ndarray, int]:
    import soundfile

    sample_rate_of(file, name)
    if not isinstance(file, Path):
        file.seek(0)
    try:
        wave, rate = soundfile.read(file, always_2d=True)
    except soundfile.SoundFileError as error:
        raise RecomboError(f"{name} is damaged ({error}). Mend or remove it.") from error
    if not len(wave) or not np.isfinite(wave).all():
        raise RecomboError(f"{name} holds no sound, or samples that are not numbers. Remove it.")
    return wave.mean(1), rate


def log_mel(wave: np.ndarray, rate: int, spec: InputSpec) -> np.ndarray:
    """Trims silence, and stretches what is left to a fixed number of frames."""
    target = spec.options["sample_rate"]
    if rate != target:
        from scipy.signal import resample_poly

        common = math.gcd(rate, target)
        wave = resample_poly(wave, target // common, rate // common)
    bands, frames = spec.shape
    window, hop = max(round(_WINDOW_SECONDS * target), 2), max(round(_HOP_SECONDS * target), 1)
    size = 2 << (window - 1).bit_length()
    pieces = np.lib.stride_tricks.sliding_window_view(np.pad(wave, window // 2 + 1), window)[::hop]
    power = np.abs(np.fft.rfft(pieces * np.hanning(window), size)) ** 2
    mel = power @ _mel_filters(target, size, bands).T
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
