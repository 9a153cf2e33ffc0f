"""Recognises the `module:attribute` form in which settings name a user's own code."""

import re


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None
