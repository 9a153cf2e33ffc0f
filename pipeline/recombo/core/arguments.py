"""The arguments of the Python API, checked and made plain."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError


class ArgumentError(RecomboError, ValueError):
    """Code that is written for scikit-learn catches a ValueError."""


def path_of(given: Any, what: str) -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or "\0" in text:
        raise ArgumentError(f"{what} should be a path, and is {_shown(given)}.")
    return Path(os.path.expanduser(text)).absolute()


def overrides_of(settings: Any) -> dict[str, Any]:
    settings = {} if settings is None else settings
    if not isinstance(settings, Mapping) or not all(isinstance(key, str) for key in settings):
        raise ArgumentError(
            f'settings should be a dict such as {{"train.steps": 500}}, and is {_shown(settings)}.'
        )
    return dict(_plain(settings))


def _plain(value: Any) -> Any:
    """As params.yaml would hold it. A search over settings gives NumPy's numbers."""
    if isinstance(value, Mapping):
        return {key: _plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _shown(value: Any) -> str:
    return "None" if value is None else f"of type {type(value).__name__} ({value!r:.60})"
