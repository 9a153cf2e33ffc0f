"""Decodes a text file as people save one."""

import codecs
from pathlib import Path

from recombo.core.errors import RecomboError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(content: bytes, path: Path) -> str:
    """UTF-8, UTF-16 or Windows-1252, with any line ending made into a line feed."""
    encodings = [encoding for mark, encoding in _MARKS if content.startswith(mark)][:1]
    head = content[:400]
    if not encodings and head.count(0) > len(head) / 4:
        encodings = ["utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    raise RecomboError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
