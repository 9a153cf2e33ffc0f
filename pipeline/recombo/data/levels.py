"""The names of a factor's levels."""

import re
import unicodedata
from collections.abc import Sequence

from recombo.core.errors import RecomboError


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


def level_index(given: object, factor: str, levels: Sequence[str], key: str) -> int:
    """The level of that name, or else the only one of that value.

    DVC and Python turn 01 into 1, 1.10 into 1.1, and TRUE into True.
    """
    name = tidy(str(given))
    if name in levels:
        return levels.index(name)
    alike = [at for at, level in enumerate(levels) if _value(level) == _value(name)]
    if len(alike) != 1:
        raise RecomboError(
            f"{key}: {name!r} is no level of {factor}. Its levels are {', '.join(levels[:20])}."
        )
    return alike[0]


def _value(name: str) -> float | str:
    if re.fullmatch(r"[-+]?(\d{1,15}(\.\d*)?|\.\d+)([eE][-+]?\d+)?", name):
        return float(name)
    return name.lower() if name.lower() in ("true", "false") else name.removesuffix(" 00:00:00")
