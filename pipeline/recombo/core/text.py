"""Turns bytes into text with charset-normalizer, and escapes text for spreadsheets."""

import math
import re
from typing import Any

from recombo.core.errors import RecomboError

# Encodings that Windows and Excel write. With more candidates, short texts are often misdetected.
_WINDOWS_ENCODINGS = ["cp1252", "cp1251", "gb18030", "cp932", "cp949", "big5"]
# What a spreadsheet would evaluate, such as =1+1, after any apostrophes that escape it.
_FORMULA = re.compile(r"'*([=@\t\r]|[-+](?!\d*\.?\d*$))")


def detect_encoding(content: bytes, declared: str | None = None) -> str:
    """Return the encoding of `content`. A `declared` one applies unless it is UTF-8 or UTF-16."""
    from charset_normalizer import from_bytes

    others = [declared] if declared else ["utf_16_le", "utf_16_be", "utf_32", *_WINDOWS_ENCODINGS]
    matches = from_bytes(content, cp_isolation=["utf_8", "utf_16", *others], threshold=math.inf)
    return min(matches, key=_preference).encoding if matches else declared or "utf_8"


def _preference(match: Any) -> tuple[bool, bool, float, list[bool]]:
    """Sort key. The library's own order misreads short labels, such as "≥5" in UTF-8."""
    order = [encoding not in match.could_be_from_charset for encoding in _WINDOWS_ENCODINGS]
    return "\0" in str(match), match.encoding != "utf_8", round(match.chaos, 1), order


def decoding_error(name: object, error: UnicodeDecodeError) -> RecomboError:
    """Build the error for a decoding failure, quoting the bytes around the invalid one."""
    return RecomboError(
        f"{name} has a byte that is not {error.encoding}, near "
        f"{error.object[max(0, error.start - 30) : error.end + 30]!r}. "
        "Fix it, save the file as UTF-8, or set data.encoding."
    )


def decode_text(content: bytes, name: object, encoding: str | None = None) -> str:
    """Decode the contents of the file `name`, without a byte order mark and with Unix line ends."""
    try:
        text = content.decode(encoding or detect_encoding(content))
    except UnicodeDecodeError as error:
        raise decoding_error(name, error) from None
    return re.sub("\r\n?", "\n", text.removeprefix("\ufeff").rstrip("\x1a"))


def escape_formula(text: str) -> str:
    """Add the apostrophe that makes a spreadsheet show a cell such as =1+1 as text."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_formula(text: str) -> str:
    """The inverse of `escape_formula`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
