"""The exception for errors that the user can fix, their wording, and checks of arguments."""

import errno
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher
from numbers import Integral
from pathlib import Path
from typing import Any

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


class ArgumentError(RecomboError, ValueError):
    """An invalid argument. Also a ValueError, which code written for scikit-learn catches."""


def check_path(value: Any, argument_name: str) -> Path:
    """Validate a path argument and make it absolute, expanding `~`."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise ArgumentError(f"{argument_name} should be a path, and is {describe_value(value)}.")
    return Path(os.path.expanduser(text)).absolute()


def check_integer(name: str, value: Any, minimum: int, maximum: int) -> None:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or not minimum <= int(value) <= maximum:
        raise ArgumentError(
            f"{name} must be a whole number from {minimum} to {maximum:,}, not {value!r}."
        )


def check_names(value: Any, argument_name: str) -> list[str]:
    """Validate an argument that is None, a name or a list of names."""
    names = [] if value is None else [value] if isinstance(value, str) else value
    names = names.tolist() if hasattr(names, "tolist") else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ArgumentError(
            f"{argument_name} should be a list of names, and is {describe_value(value)}."
        )
    return list(dict.fromkeys(names))


def describe_value(value: Any) -> str:
    return "None" if value is None else f"of type {type(value).__name__} ({value!r:.60})"


def format_names(names: Sequence[str], limit: int = 30) -> str:
    """Join the first `limit` names with commas for a message, and count the rest."""
    text = ", ".join(names[:limit])
    return f"{text} and {len(names) - limit:,} more" if len(names) > limit else text
