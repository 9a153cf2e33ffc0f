"""Bytes as text. UTF-8 is taken at its word, and charset-normalizer names any other encoding."""

import re

from recombo.core.errors import RecomboError

_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# What Windows and Excel write. With more to choose from, short labels are often misjudged.
_LEGACY = ["cp1252", "cp1251", "gb18030", "cp932", "cp949", "big5"]
# A lone µ, ° or é is Western, and too little for the library to judge.
_LONE_BYTE = re.compile(rb"(?<![\x80-\xff])[\x80\x84-\xff](?![\x80-\xff])")
EVIDENCE_BYTES = 1 << 16


def encoding_of(content: bytes, name: object, usual: str | None = None) -> str:
    """`usual` is the encoding to expect of text that is not Unicode."""
    head = content[:EVIDENCE_BYTES]
    is_wide = head.count(0) > max(1, len(head) / 50) or head[:2] in (b"\xff\xfe", b"\xfe\xff")
    if not is_wide:
        text = content.decode("utf-8", "surrogateescape")
        bad = len(re.findall("[\udc80-\udcff]", text))
        # Bad bytes among good letters are damage, which decoding then points at.
        if bad <= len(re.findall("[^\0-\x7f\udc80-\udcff]", text)):
            return "utf-8"
        if usual:
            return usual
        if 2 * len(_LONE_BYTE.findall(content)) > len(re.findall(rb"[\x80-\xff]", content)):
            return "cp1252"
    from charset_normalizer import from_bytes

    best = from_bytes(content, cp_isolation=_WIDE if is_wide else _LEGACY, threshold=1).best()
    if best is None:
        raise RecomboError(f"{name} is not text in any usual encoding. Save it as UTF-8.")
    return best.encoding


def undecodable(name: object, encoding: str, error: UnicodeError) -> RecomboError:
    near = ""
    if isinstance(error, UnicodeDecodeError):
        around = error.object[max(0, error.start - 30) : error.end + 30]
        near = f", near {around.decode(encoding, 'backslashreplace')!r}"
    return RecomboError(
        f"{name} has a byte that is not {encoding}{near}. "
        "Mend it, save the file as UTF-8, or set data.encoding."
    )


def decode_text(content: bytes, name: object, encoding: str | None = None) -> str:
    """With any line ending made into a line feed."""
    encoding = encoding or encoding_of(content, name)
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise undecodable(name, encoding, error) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
