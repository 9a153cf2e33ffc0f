"""Finished results of work, kept so that a stage that was stopped need not repeat them."""

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

from recombo.core.errors import RecomboError
from recombo.core.files import content_hash
from recombo.core.record import status
from recombo.core.storage import Storage

Arrays = dict[str, np.ndarray]
_NOTES, _DIGEST_BYTES = ".notes", 32
# NFS caches a folder for up to a minute.
LONGEST_DELAY = 90.0


@dataclass(frozen=True)
class Result:
    arrays: Arrays = field(default_factory=dict)
    notes: Any = None


def save_result(place: Storage, result: Result) -> None:
    notes = np.frombuffer(json.dumps(result.notes).encode(), np.uint8)
    arrays = {name: np.array(array, order="C") for name, array in result.arrays.items()}
    content = safetensors.numpy.save({**arrays, _NOTES: notes})
    place.write(content + hashlib.sha256(content).digest())


def load_result(place: Storage) -> Result | None:
    """None if it is missing or damaged: either way the work is done again."""
    stored = place.read() or b""
    content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    if hashlib.sha256(content).digest() != digest:
        return None
    arrays = safetensors.numpy.load(content)
    notes = json.loads(arrays.pop(_NOTES).tobytes())
    return Result(arrays, notes)


def await_result(place: Storage, load: Callable[[Storage], Result | None]) -> Result:
    """What another machine has just saved in the folder `place`."""
    deadline = time.monotonic() + LONGEST_DELAY
    while (result := load(place)) is None:
        if time.monotonic() > deadline:
            raise RecomboError(
                f"A worker saved {place}, but it is missing or damaged here. Check that "
                "cluster.storage is one and the same for every node."
            )
        with status(f"waiting for {place} to appear"):
            time.sleep(0.2)
            place.forget_misses()
    return result


class Journal:
    """Names each result by a hash of the code and of all that went in, so none is ever stale."""

    def __init__(self, storage: Storage, code_hash: str) -> None:
        self.storage, self._code_hash = storage, code_hash
        self._used: set[str] = set()

    def place(self, kind: str, *inputs: object) -> Storage:
        """`inputs` are plain values and frozen dataclasses, whose repr says all about them."""
        name = f"{kind}-{content_hash(self._code_hash, repr(inputs))}"
        self._used.add(name)
        return self.storage / name

    def forget_the_rest(self) -> None:
        self.storage.keep_only(self._used)
