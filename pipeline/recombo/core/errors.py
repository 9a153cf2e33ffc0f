"""The one exception that recombo raises on purpose."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RecomboError(Exception):
    """A mistake that the user can mend. The message names the cause and the mend."""


def explained(error: Exception) -> str:
    if getattr(error, "errno", None) in _NO_ROOM:
        return f"The disk is full ({error}). Free some space and run again: finished work is kept."
    if isinstance(error, MemoryError):
        return f"There is not enough memory ({error}). Use fewer or smaller inputs."
    return str(error)


@contextmanager
def damage_explained(name: object, what: str) -> Iterator[None]:
    """For a library's parser, which may raise any exception at all on a damaged file."""
    try:
        yield
    except (RecomboError, ImportError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) in _NO_ROOM:
            raise
        cause = explained(error).strip().partition("\n")[0][:200] or type(error).__name__
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else cause
        raise RecomboError(
            f"{name} is not a readable {what} ({cause}). Mend it, or save it again."
        ) from error
