"""The one exception that recombo raises on purpose."""

import errno


class RecomboError(Exception):
    """A mistake that the user can mend. The message names the cause and the mend."""


def explained(error: Exception) -> str:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error}). Free some space and run again: finished work is kept."
    return str(error)
