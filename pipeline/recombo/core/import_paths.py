"""Recognises the `module:attribute` form in which settings name a user's own code."""

import re
from collections.abc import Iterable

from recombo.core.errors import RecomboError


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def top_module(path: str) -> str:
    return path.partition(":")[0].partition(".")[0]


def refuse_script_classes(paths: Iterable[str]) -> None:
    """Raises for a network that only the running script or notebook can import."""
    for path in paths:
        if top_module(path) == "__main__":
            raise RecomboError(
                f"{path} is defined in the running script or notebook, so no other process could "
                "load the model. Move it to a module, and name it as module:Class."
            )
