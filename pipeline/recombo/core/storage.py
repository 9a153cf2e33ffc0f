"""A folder that the driver and every worker can reach: a path, or a URI such as s3://bucket/runs."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import pyarrow as pa
from pyarrow import fs

from recombo.core.errors import RecomboError


@cache
def _filesystem(uri: str) -> tuple[Any, str]:
    filesystem, root = fs.FileSystem.from_uri(uri) if "://" in uri else (fs.LocalFileSystem(), uri)
    return filesystem, root.rstrip("/")


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]*@", "", text)


@dataclass(frozen=True)
class Storage:
    uri: str
    folder: str = ""

    def __truediv__(self, name: str) -> "Storage":
        return Storage(self.uri, f"{self.folder}/{name}")

    @property
    def name(self) -> str:
        return self.folder.rpartition("/")[2]

    def __str__(self) -> str:
        return without_password(self.uri.partition("?")[0].rstrip("/")) + self.folder

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, str]]:
        """Arrow's file system, and this place's path in it. Any failure becomes a clear error."""
        try:
            filesystem, root = _filesystem(self.uri)
            yield filesystem, root + self.folder
        except (OSError, pa.ArrowException) as error:
            cause = without_password(str(error).strip().partition("\n")[0][:300])
            raise RecomboError(
                f"Cannot use {self}: {cause}. Check that it has room and can be reached, then "
                "run again: finished work is kept."
            ) from error

    def exists(self) -> bool:
        with self.opened() as (filesystem, path):
            return bool(filesystem.get_file_info(path).type != fs.FileType.NotFound)

    def read(self) -> bytes | None:
        with self.opened() as (filesystem, path), suppress(FileNotFoundError):
            return bytes(filesystem.open_input_stream(path, compression=None).readall())
        return None

    def write(self, content: bytes | Path) -> None:
        """A reader sees all of the content or none."""
        with self.opened() as (filesystem, path):
            is_local = isinstance(filesystem, fs.LocalFileSystem)
            # An object store shows an upload only once it ends, and has no folders.
            partial = f"{path}.{uuid4().hex[:8]}.partial" if is_local else path
            if is_local:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            try:
                with filesystem.open_output_stream(partial, compression=None) as stream:
                    if isinstance(content, bytes):
                        stream.write(content)
                    else:
                        with content.open("rb") as file:
                            shutil.copyfileobj(file, stream, 1 << 23)
            except BaseException:
                with suppress(OSError):
                    filesystem.delete_file(partial)
                raise
            if is_local:
                filesystem.move(partial, path)

    def names(self) -> list[str]:
        with self.opened() as (filesystem, path):
            found = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True))
            return sorted(entry.base_name for entry in found)

    def forget_misses(self) -> None:
        """NFS remembers that a name was missing until its folder is listed again. For a folder."""
        parts = self.folder.split("/")
        for depth in range(1, len(parts) + 1):
            Storage(self.uri, "/".join(parts[:depth])).names()

    def remove(self) -> None:
        with self.opened() as (filesystem, path), suppress(FileNotFoundError):
            kind = filesystem.get_file_info(path).type
            if kind != fs.FileType.NotFound:
                (filesystem.delete_file if kind == fs.FileType.File else filesystem.delete_dir)(
                    path
                )

    def keep_only(self, names: set[str]) -> None:
        for name in set(self.names()) - names:
            (self / name).remove()
