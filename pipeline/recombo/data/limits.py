"""Limits on input, set above real use, so that a mistake is refused before it fills memory."""

from recombo.errors import RecomboError

MAX_FACTORS = 16
MAX_LEVELS = 2000
MAX_PIXELS = 150_000_000  # of one image file
MAX_AUDIO_SECONDS = 600  # of one recording
MAX_ROW_VALUES = 200_000  # of one converted row
MAX_BYTES = 8 << 30  # of a data set, decompressed


def check_size(size: int, what: object) -> None:
    if size > MAX_BYTES:
        raise RecomboError(
            f"{what} takes {size / 2**30:.1f} GiB decompressed, and the limit is "
            f"{MAX_BYTES / 2**30:g} GiB. Use fewer rows or smaller inputs."
        )
