"""Storage that the driver and all workers share, and the journal that lets a stage resume."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import pyarrow as pa
from pyarrow import fs

from recombo.core.errors import RecomboError
from recombo.core.files import content_hash
from recombo.core.progress import status
from recombo.core.serialization import from_bytes, to_bytes

_COPY_BUFFER_BYTES = 8 << 20
# Seconds to wait for another machine's file. NFS caches a folder listing for up to a minute.
MAX_WAIT_SECONDS = 90.0


@cache
def _filesystem(uri: str) -> tuple[Any, str]:
    filesystem, root = fs.FileSystem.from_uri(uri) if "://" in uri else (fs.LocalFileSystem(), uri)
    return filesystem, root.rstrip("/")


@dataclass(frozen=True)
class Storage:
    """A file or folder on a PyArrow file system. Like a Path, it is extended with `/`."""

    uri: str
    # Path of the file or folder below `uri`, with a leading slash.
    folder: str = ""

    def __truediv__(self, name: str) -> "Storage":
        return Storage(self.uri, f"{self.folder}/{name}")

    @property
    def name(self) -> str:
        return self.folder.rpartition("/")[2]

    def __str__(self) -> str:
        return self.uri.partition("?")[0].rstrip("/") + self.folder

    @contextmanager
    def open_filesystem(self) -> Iterator[tuple[Any, str]]:
        """Yield the PyArrow file system and the path in it. I/O errors become RecomboErrors."""
        try:
            filesystem, root = _filesystem(self.uri)
            yield filesystem, root + self.folder
        except (OSError, pa.ArrowException) as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise RecomboError(
                f"Cannot use {self}: {cause}. Check that it has room and can be reached, then "
                "run again: finished work is kept."
            ) from error

    def exists(self) -> bool:
        with self.open_filesystem() as (filesystem, path):
            return bool(filesystem.get_file_info(path).type != fs.FileType.NotFound)

    def read(self) -> bytes | None:
        """Return the file's bytes, or None if it does not exist."""
        with self.open_filesystem() as (filesystem, path), suppress(FileNotFoundError):
            return bytes(filesystem.open_input_stream(path, compression=None).readall())
        return None

    def write(self, content: bytes | Path) -> None:
        """Write bytes, or copy a local file, atomically."""
        with self.open_filesystem() as (filesystem, path):
            is_local = isinstance(filesystem, fs.LocalFileSystem)
            # Uploads to an object store are already atomic, and it has no folders to create.
            temp_path = f"{path}.{uuid4().hex[:8]}.partial" if is_local else path
            if is_local:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            try:
                with filesystem.open_output_stream(temp_path, compression=None) as stream:
                    if isinstance(content, bytes):
                        stream.write(content)
                    else:
                        with content.open("rb") as file:
                            shutil.copyfileobj(file, stream, _COPY_BUFFER_BYTES)
            except BaseException:
                with suppress(OSError):
                    filesystem.delete_file(temp_path)
                raise
            if is_local:
                filesystem.move(temp_path, path)

    def save(self, value: Any) -> None:
        self.write(to_bytes(value))

    def load(self) -> Any:
        """Return what `save` wrote, or None if it is missing or damaged."""
        return from_bytes(self.read() or b"")

    def names(self) -> list[str]:
        """List the entries of this folder, sorted. A missing folder has none."""
        with self.open_filesystem() as (filesystem, path):
            entries = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True))
            return sorted(entry.base_name for entry in entries)

    def refresh_listing(self) -> None:
        """List this folder and its parents, to clear the NFS client's cache of missing names."""
        parts = self.folder.split("/")
        for depth in range(1, len(parts) + 1):
            Storage(self.uri, "/".join(parts[:depth])).names()

    def remove(self) -> None:
        with self.open_filesystem() as (filesystem, path), suppress(FileNotFoundError):
            file_type = filesystem.get_file_info(path).type
            if file_type == fs.FileType.File:
                filesystem.delete_file(path)
            elif file_type != fs.FileType.NotFound:
                filesystem.delete_dir(path)

    def keep_only(self, names: set[str]) -> None:
        """Delete every entry of this folder that is not in `names`."""
        for name in set(self.names()) - names:
            (self / name).remove()


def await_result(location: Storage, load: Callable[[Storage], Any]) -> Any:
    """Poll until the result that another machine saved in the folder `location` is visible."""
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while (result := load(location)) is None:
        if time.monotonic() > deadline:
            raise RecomboError(
                f"A worker saved {location}, but it is missing or damaged here. Check that "
                "cluster.storage is the same for every node."
            )
        with status(f"waiting for {location} to appear"):
            time.sleep(0.2)
            location.refresh_listing()
    return result


class Journal:
    """A result cache keyed by a hash of the code and all inputs, so that no entry is stale."""

    def __init__(self, storage: Storage, code_hash: str) -> None:
        self.storage = storage
        self._code_hash = code_hash
        self._used_names: set[str] = set()

    def entry_location(self, kind: str, *inputs: object) -> Storage:
        """Return the location of the entry for `inputs`, and mark it as used.

        The key hashes `repr(inputs)`, so pass only plain values and frozen dataclasses.
        """
        name = f"{kind}-{content_hash(self._code_hash, repr(inputs))}"
        self._used_names.add(name)
        return self.storage / name

    def remove_unused(self) -> None:
        """Delete every entry that this instance has not used."""
        self.storage.keep_only(self._used_names)
