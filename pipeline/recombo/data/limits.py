"""Limits on input, set above real use, so that a mistake is refused before it fills memory."""

import shutil
import tempfile

from recombo.core.errors import RecomboError

MAX_FACTORS = 16
MAX_LEVELS = 2000
MAX_PIXELS = 150_000_000  # of one image file
MAX_AUDIO_SECONDS = 600  # of one recording
MAX_AUDIO_SAMPLES = 120_000_000  # of one channel of it
MAX_SAMPLE_RATE = 768_000
MAX_LINE = 1 << 26  # characters in a line, or in a cell, of a text file
MAX_ROW_VALUES = 200_000  # of one converted row
MAX_CHARACTERS = 1_000_000  # of one text
MAX_WORDS = 500  # of one sequence
MAX_BYTES = 8 << 30  # of a file that must be read whole, decompressed


def check_size(size: int, what: object) -> None:
    if size > MAX_BYTES:
        raise RecomboError(
            f"{what} takes {size / 2**30:.1f} GiB decompressed, and the limit is "
            f"{MAX_BYTES / 2**30:g} GiB. Use fewer rows, or save it as Parquet or .npy."
        )


def check_width(values: int) -> None:
    if values > MAX_ROW_VALUES:
        raise RecomboError(
            f"A row has {values:,} values, and the limit is {MAX_ROW_VALUES:,}. "
            "Choose fewer data.features."
        )


def check_room(size: int, what: object) -> None:
    """Data that is converted a block at a time passes through a temporary file."""
    folder = tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise RecomboError(
            f"{what} takes {size / 2**30:.1f} GiB decompressed, and {folder} has "
            f"{free / 2**30:.1f} GiB free. Point TMPDIR at a larger disk, or use fewer rows."
        )
