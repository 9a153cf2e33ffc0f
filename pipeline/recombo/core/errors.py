"""The exception for errors that the user can fix, and helpers that word its messages."""

import errno
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MIN_SIMILARITY = 0.5
# user:password@ before the host, as opposed to a port; or a parameter such as ?password=.
_PASSWORD = re.compile(
    r"(://)[^/\s:]*:(?!\d+/|//)\S+@"
    r"|([?&;])(?:sig|[\w-]*(?:password|passwd|pwd|secret|token|signature)[\w-]*)=\S+",
    re.IGNORECASE,
)


class RecomboError(Exception):
    """An error that the user can fix. The message gives the cause and the remedy.

    Examples
    --------
    >>> import recombo
    >>> try:
    ...     recombo.load("nowhere")
    ... except recombo.RecomboError as error:
    ...     print("is not a recombo model" in str(error))
    True
    """


def error_message(error: Exception) -> str:
    """Return the message to show for an error, with advice if disk or memory ran out."""
    if getattr(error, "errno", None) in _DISK_FULL_ERRNOS:
        return f"The disk is full ({error}). Free some space and run again: finished work is kept."
    if isinstance(error, MemoryError):
        return f"There is not enough memory ({error}). Use fewer or smaller inputs."
    return str(error)


def refuse_password(text: str, place: str) -> None:
    """Raise if `text` has an address with a password. The message does not repeat it."""
    if _PASSWORD.search(text):
        raise RecomboError(
            f"{place} has a password in an address, from where it would reach git, logs and the "
            "report. Remove it, and set environment variables instead: MLFLOW_TRACKING_USERNAME "
            "and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, for an MLflow server; "
            "MLFLOW_TRACKING_URI for a database; AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for "
            "S3; or RAY_AUTH_TOKEN for Ray."
        )


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1\2", text)


def nfkc_casefold(text: str) -> str:
    """Normalise text for comparison, so that case and full-width forms do not matter."""
    return unicodedata.normalize("NFKC", text).casefold()


def similarity(first: str, second: str) -> float:
    """difflib's similarity ratio of two names, from 0 to 1, after `nfkc_casefold`."""
    return SequenceMatcher(None, nfkc_casefold(first), nfkc_casefold(second)).ratio()


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """A space and a question that offers the nearest of `names`. Empty if none is near."""
    nearest = max(names, key=lambda other: similarity(name, other), default="")
    return f" Did you mean {nearest}?" if similarity(name, nearest) >= _MIN_SIMILARITY else ""


@contextmanager
def wrap_parse_errors(name: object, file_type: str) -> Iterator[None]:
    """Re-raise a parser's errors as a RecomboError that says the file `name` is unreadable.

    Third-party parsers can raise any exception on a corrupt file.
    """
    try:
        yield
    except (RecomboError, ImportError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) in _DISK_FULL_ERRNOS:
            raise
        cause = error_message(error).strip().partition("\n")[0][:200] or type(error).__name__
        if isinstance(error, RecursionError):
            cause = "it is nested too deeply"
        raise RecomboError(
            f"{name} is not a readable {file_type} ({cause}). Fix it, or save it again."
        ) from error
