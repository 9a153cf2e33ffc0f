"""The lines of a text file, compressed or not, in bounded memory."""

import bz2
import gzip
import io
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recombo.core.errors import RecomboError, damage_explained
from recombo.core.text import EVIDENCE_BYTES, encoding_of, undecodable
from recombo.data.limits import MAX_LINE, check_size
from recombo.data.readers.request import Request

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def suffix_of(path: Path) -> str:
    """That of the contents: .csv for rows.CSV.gz."""
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


class TextFile:
    def __init__(self, path: Path, request: Request) -> None:
        if not path.is_file():
            raise RecomboError(f"{path} is not a file. Check the path.")
        self._path, given = path, request.encoding
        check_size(path.stat().st_size, path)
        is_told = given and not request.is_new
        self.encoding = str(given) if is_told else encoding_of(self._evidence(), path, given)
        is_legacy = not self.encoding.startswith("utf")
        self.reading: dict[str, Any] = {"encoding": self.encoding} if is_told or is_legacy else {}
        guess = f"{path} is not UTF-8, and was read as {self.encoding}. If that garbles its text, "
        self.notes = [guess + "set data.encoding."] * (is_legacy and not given)

    def _open(self) -> Any:
        return _OPENERS.get(self._path.suffix.lower(), open)(self._path, "rb")

    def _evidence(self) -> bytes:
        """The first lines that are not ASCII, since a table's numbers say nothing."""
        found, size = bytearray(), 0
        with damage_explained(self._path, "text file"), self._open() as file:
            while len(found) < EVIDENCE_BYTES and (block := file.read(EVIDENCE_BYTES)):
                if not size and b"\0" in block:
                    # UTF-16 must not be cut inside a pair of surrogates.
                    return bytes(block[:-2] if {*block[-2:]} & {*range(0xD8, 0xDC)} else block)
                check_size(size := size + len(block), self._path)
                if not block.isascii():
                    lines = (block + file.readline(MAX_LINE)).splitlines(keepends=True)
                    found += b"".join(line for line in lines if not line.isascii())
        return bytes(found)

    def __iter__(self) -> Iterator[str]:
        path, size = self._path, 0
        with (
            damage_explained(path, "text file"),
            io.TextIOWrapper(self._open(), self.encoding) as file,
        ):
            try:
                while line := file.readline(MAX_LINE):
                    check_size(size := size + len(line), path)
                    if len(line) == MAX_LINE:
                        raise RecomboError(
                            f"{path} has a line past the limit of {MAX_LINE:,} characters."
                        )
                    if "\0" in line:
                        raise RecomboError(
                            f"{path} has a NUL in {line[:60]!r}, so is not text. Save it as UTF-8."
                        )
                    # Files that were joined end to end keep their byte order marks.
                    yield line.removeprefix("\ufeff").removesuffix("\x1a")
            except UnicodeError as error:
                raise undecodable(path, self.encoding, error) from None
