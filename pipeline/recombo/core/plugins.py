"""Imports, builds and copies a user's own code, which settings name as `module:attribute`."""

import ast
import importlib
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError

# Classes that were defined inside a function, by the path that `path_of` gave them.
_UNIMPORTABLE: dict[str, Any] = {}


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


def path_of(plugin: Any) -> str:
    """The import path of a class or a function. One that has none counts as the script's own."""
    path = f"{plugin.__module__}:{plugin.__name__}"
    if getattr(sys.modules.get(plugin.__module__), plugin.__name__, None) is not plugin:
        path = f"__main__:{re.sub(r'[^0-9A-Za-z]', '_', plugin.__name__)}_{id(plugin)}"
        _UNIMPORTABLE[path] = plugin
    return path


def import_plugin(path: str) -> Any:
    if path in _UNIMPORTABLE:
        return _UNIMPORTABLE[path]
    module_name, _, attribute = path.partition(":")
    try:
        return getattr(importlib.import_module(module_name), attribute)
    except Exception as error:
        raise RecomboError(
            f"Cannot import the plug-in {path}: {type(error).__name__}: {error}. "
            "Put its module in the study's plugins/ folder, or install it."
        ) from error


def build_plugin(path: str, **arguments: Any) -> Any:
    """Imports the class or function at `path`, and calls it to get an `nn.Module`."""
    # Late, because the settings import this module.
    from torch import nn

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


def copy_plugins(paths: Iterable[str], target: Path) -> None:
    """Copies the code behind these import paths to `target`, unless it is an installed package."""
    pending: list[tuple[str, Path | None]] = [(top_module(path), None) for path in paths]
    copied = set()
    while pending:
        name, parent = pending.pop()
        spec = PathFinder.find_spec(name, [str(parent)]) if parent else find_spec(name)
        # A helper has an origin. A folder of data that shares an imported name has none.
        if spec is None or name in copied or (parent and not spec.origin):
            continue
        copied.add(name)
        source = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
        if source.parent.name == "plugins":
            # This folder is the user's bundle of code, with any files that the code reads.
            _copy(source.parent, target)
        elif not source.parent.name.endswith("-packages"):
            _copy(source, target / source.name)
            pending += [(imported, source.parent) for imported in _imported_modules(source)]


def _copy(source: Path, target: Path) -> None:
    if source.resolve() == target.resolve():
        return
    if source.is_dir():
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, target, ignore=ignore, dirs_exist_ok=True)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


def _imported_modules(source: Path) -> Iterator[str]:
    """The top-level modules that a file or a package imports."""
    for file in source.rglob("*.py") if source.is_dir() else [source]:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (top_module(alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield top_module(node.module)


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def top_module(path: str) -> str:
    return path.partition(":")[0].partition(".")[0]


def refuse_script_classes(paths: Iterable[str]) -> None:
    """Raises for a network that only the running script or notebook can import."""
    for path in paths:
        if top_module(path) == "__main__":
            raise RecomboError(
                f"{path} is defined in a function, a script or a notebook, so no other process "
                "could load the model. Move it to a module, and name it as module:Class."
            )
