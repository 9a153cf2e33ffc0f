"""Validate and normalise the arguments of the Python API."""

import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError


class ArgumentError(RecomboError, ValueError):
    """An invalid argument. Also a ValueError, which code written for scikit-learn catches."""


def check_path(value: Any, argument_name: str) -> Path:
    """Validate a path argument and make it absolute, expanding `~`."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise ArgumentError(f"{argument_name} should be a path, and is {_describe_value(value)}.")
    return Path(os.path.expanduser(text)).absolute()


def check_integer(name: str, value: Any, minimum: int, maximum: int) -> None:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or not minimum <= int(value) <= maximum:
        raise ArgumentError(
            f"{name} must be a whole number from {minimum} to {maximum:,}, not {value!r}."
        )


def check_names(value: Any, argument_name: str) -> list[str]:
    """Validate an argument that is None, a name or a list of names."""
    names = [] if value is None else [value] if isinstance(value, str) else _to_builtin(value)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ArgumentError(
            f"{argument_name} should be a list of names, and is {_describe_value(value)}."
        )
    return list(dict.fromkeys(names))


def check_overrides(settings: Any) -> dict[str, Any]:
    """Validate the `settings` argument and return it as a dict of built-in types."""
    settings = {} if settings is None else settings
    if not isinstance(settings, Mapping) or not all(isinstance(key, str) for key in settings):
        raise ArgumentError(
            'settings should be a dict such as {"train.steps": 500}, '
            f"and is {_describe_value(settings)}."
        )
    return dict(_to_builtin(settings))


def _to_builtin(value: Any) -> Any:
    """Convert to types that YAML can hold. A hyperparameter search passes NumPy numbers."""
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_builtin, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _describe_value(value: Any) -> str:
    return "None" if value is None else f"of type {type(value).__name__} ({value!r:.60})"
