"""Results of computations: their files, and the cache that lets a stopped stage resume."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from recombo.core.errors import RecomboError
from recombo.core.files import content_hash
from recombo.core.record import status
from recombo.core.storage import Storage

Arrays = dict[str, np.ndarray]
_NOTES_KEY = ".notes"
_DIGEST_BYTES = 32
# Seconds to wait for another machine's file. NFS caches a folder listing for up to a minute.
MAX_WAIT_SECONDS = 90.0


@dataclass(frozen=True)
class Result:
    """The output of a computation: named arrays, and JSON-serialisable metadata in `notes`."""

    arrays: Arrays = field(default_factory=dict)
    notes: Any = None


def save_result(location: Storage, result: Result) -> None:
    """Write a result as safetensors, followed by its SHA-256 checksum."""
    notes = np.frombuffer(json.dumps(result.notes).encode(), np.uint8)
    arrays = {name: np.array(array, order="C") for name, array in result.arrays.items()}
    content = safetensors.numpy.save({**arrays, _NOTES_KEY: notes})
    location.write(content + hashlib.sha256(content).digest())


def load_result(location: Storage) -> Result | None:
    """Read a result. Return None if it is missing or corrupt, so that it is recomputed."""
    stored = location.read() or b""
    content = stored[:-_DIGEST_BYTES]
    digest = stored[-_DIGEST_BYTES:]
    if hashlib.sha256(content).digest() != digest:
        return None
    arrays = safetensors.numpy.load(content)
    notes = json.loads(arrays.pop(_NOTES_KEY).tobytes())
    return Result(arrays, notes)


def await_result(location: Storage, load: Callable[[Storage], Result | None]) -> Result:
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


def pack_results(parts: Mapping[str, Result]) -> Result:
    """Merge named results into one, whose array keys are "name/key"."""
    arrays = {
        f"{name}/{key}": array for name, part in parts.items() for key, array in part.arrays.items()
    }
    return Result(arrays, {name: part.notes for name, part in parts.items()})


def unpack_results(merged: Result) -> dict[str, Result]:
    """Split a result made by `pack_results` into its named parts."""
    parts = {name: Result({}, notes) for name, notes in merged.notes.items()}
    for key, array in merged.arrays.items():
        name, _, array_name = key.partition("/")
        parts[name].arrays[array_name] = array
    return parts


def write_result(path: Path, result: Result) -> None:
    save_result(Storage(str(path.parent.absolute())) / path.name, result)


def read_result(path: Path) -> Result:
    if (result := load_result(Storage(str(path.parent.absolute())) / path.name)) is None:
        raise RecomboError(f"{path} is missing or damaged. Run `recombo run` to make it.")
    return result


def digest_of(result: Result) -> str:
    """A hash of a result's notes and arrays, to stand for it in a journal key."""
    digest = hashlib.sha256(repr(result.notes).encode())
    for _, array in sorted(result.arrays.items()):
        digest.update(array.tobytes())
    return digest.hexdigest()
