"""Builds a user's own encoder or decoder from its import path."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from recombo.core.errors import RecomboError


def is_plugin(name: str | None) -> bool:
    """Whether `name` is an import path, `module:attribute`, and not a built-in name."""
    return name is not None and ":" in name


@contextmanager
def importable_from(folders: list[Path]) -> Iterator[None]:
    """Temporarily adds `folders` to `sys.path`.

    Their modules are unloaded afterwards, since two models may use the same module name.
    """
    sys.path[:0] = map(str, folders)
    importlib.invalidate_caches()
    already_imported = set(sys.modules)
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(str(folder))
        for name in set(sys.modules) - already_imported:
            origin = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            package = name.partition(".")[0]
            if any(origin.startswith(str(folder / package)) for folder in folders):
                del sys.modules[name]


def import_plugin(path: str) -> Any:
    module_name, _, attribute = path.partition(":")
    try:
        return getattr(importlib.import_module(module_name), attribute)
    except Exception as error:
        raise RecomboError(
            f"Cannot import the plug-in {path}: {type(error).__name__}: {error}. "
            "Put its module in the study's plugins/ folder, or install it."
        ) from error


def build_plugin(path: str, **arguments: Any) -> nn.Module:
    """Imports the class or function at `path`, and calls it to get an `nn.Module`."""
    factory = import_plugin(path)
    try:
        network = factory(**arguments)
    except Exception as error:
        raise RecomboError(
            f"The plug-in {path} failed when called with {', '.join(arguments)}: "
            f"{type(error).__name__}: {error}."
        ) from error
    if not isinstance(network, nn.Module):
        raise RecomboError(
            f"The plug-in {path} returned a {type(network).__name__}. Return a torch.nn.Module."
        )
    return network
