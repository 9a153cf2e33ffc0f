"""Limits on input, set above real use, so that a mistake is refused before it fills memory."""

import shutil
import tempfile

from recombo.core.errors import RecomboError

MAX_FACTORS = 16
MAX_LEVELS = 2000
MAX_OUTCOMES = 100
MAX_PIXELS = 150_000_000  # of one image file
MAX_AUDIO_SECONDS = 600  # of one recording
MAX_AUDIO_SAMPLES = 120_000_000  # of one channel of it
MAX_SAMPLE_RATE = 768_000
MAX_LINE = 1 << 26  # characters in a line, or in a cell, of a text file
MAX_ROW_VALUES = 200_000  # of one converted row
MAX_CHARACTERS = 1_000_000  # of one text
MAX_WORDS = 500  # of one sequence
MAX_BYTES = 8 << 30  # of a file that must be read whole, decompressed


def check_size(size: int, name: object) -> None:
    """Raises if `size` bytes are too many to read into memory."""
    if size > MAX_BYTES:
        raise RecomboError(
            f"{name} takes {size / 2**30:.1f} GiB decompressed, and the limit is "
            f"{MAX_BYTES / 2**30:g} GiB. Use fewer rows, or save it as Parquet or .npy."
        )


def check_width(values: int) -> None:
    """Raises if a converted row would have too many values."""
    if values > MAX_ROW_VALUES:
        raise RecomboError(
            f"A row has {values:,} values, and the limit is {MAX_ROW_VALUES:,}. "
            "Choose fewer data.features."
        )


def check_disk_space(size: int, name: object) -> None:
    """Raises if the temporary folder, where large data is converted, lacks `size` free bytes."""
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    if size > free:
        raise RecomboError(
            f"{name} takes {size / 2**30:.1f} GiB decompressed, and {folder} has "
            f"{free / 2**30:.1f} GiB free. Point TMPDIR at a larger disk, or use fewer rows."
        )
