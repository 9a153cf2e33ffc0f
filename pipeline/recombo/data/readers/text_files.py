"""Reads the lines of a text file, compressed or not, in bounded memory."""

import bz2
import gzip
import io
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError, wrap_parse_errors
from recombo.core.text import DETECTION_BYTES, decoding_error, detect_encoding, legacy_encoding_note
from recombo.data.limits import MAX_LINE, check_size
from recombo.data.readers.table import Request

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def suffix_of(path: Path) -> str:
    """Return the lowercase suffix, ignoring compression: .csv for rows.CSV.gz."""
    if path.suffix.lower() in _OPENERS:
        path = Path(path.stem)
    return path.suffix.lower()


class TextFile:
    """The decoded lines of a text file. Each iteration reads the file again."""

    def __init__(self, path: Path, request: Request) -> None:
        if not path.is_file():
            raise RecomboError(f"{path} is not a file. Check the path.")
        self._path = path
        check_size(path.stat().st_size, path)
        is_explicit = request.encoding and not request.for_prediction
        if is_explicit:
            self.encoding = str(request.encoding)
        else:
            self.encoding = detect_encoding(self._read_encoding_sample(), path, request.encoding)
        is_legacy = not self.encoding.startswith("utf")
        self.reading: dict[str, Any] = {}
        if is_explicit or is_legacy:
            self.reading["encoding"] = self.encoding
        self.notes: list[str] = []
        if is_legacy and not request.encoding:
            self.notes.append(legacy_encoding_note(path, self.encoding))

    def _open(self) -> Any:
        return _OPENERS.get(self._path.suffix.lower(), open)(self._path, "rb")

    def _read_encoding_sample(self) -> bytes:
        """Read the first non-ASCII lines, since ASCII lines say nothing about the encoding."""
        sample = bytearray()
        n_bytes = 0
        with wrap_parse_errors(self._path, "text file"), self._open() as file:
            while len(sample) < DETECTION_BYTES and (block := file.read(DETECTION_BYTES)):
                if n_bytes == 0 and b"\0" in block:
                    # NUL bytes suggest UTF-16, which must not be cut inside a surrogate pair.
                    ends_in_surrogate = any(0xD8 <= byte <= 0xDB for byte in block[-2:])
                    return bytes(block[:-2] if ends_in_surrogate else block)
                n_bytes += len(block)
                check_size(n_bytes, self._path)
                if not block.isascii():
                    lines = (block + file.readline(MAX_LINE)).splitlines(keepends=True)
                    sample += b"".join(line for line in lines if not line.isascii())
        return bytes(sample)

    def __iter__(self) -> Iterator[str]:
        path = self._path
        n_characters = 0
        with (
            wrap_parse_errors(path, "text file"),
            io.TextIOWrapper(self._open(), self.encoding) as file,
        ):
            try:
                while line := file.readline(MAX_LINE):
                    n_characters += len(line)
                    check_size(n_characters, path)
                    if len(line) == MAX_LINE:
                        raise RecomboError(
                            f"{path} has a line past the limit of {MAX_LINE:,} characters."
                        )
                    if "\0" in line:
                        raise RecomboError(
                            f"{path} has a NUL in {line[:60]!r}, so is not text. Save it as UTF-8."
                        )
                    # Concatenated files keep their byte order marks, so any line may have one.
                    yield line.removeprefix("\ufeff").removesuffix("\x1a")
            except UnicodeError as error:
                raise decoding_error(path, self.encoding, error) from None
