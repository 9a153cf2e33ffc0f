"""What a fine-tuning fit is given: its plan, and the file of its rows."""

import hashlib
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from recombo.core.journal import Result, load_result, save_result
from recombo.core.storage import Storage
from recombo.data.pretrained.weights import EncoderSpec
from recombo.training.plan import FitPlan

ReadRows = Callable[[Sequence[int] | np.ndarray], list[np.ndarray]]


@dataclass(frozen=True)
class RowFile:
    """A reference to arrays of shape (length, *item_shape), which lie end to end in a file.

    It is small enough to send to any worker, and its repr identifies the file's contents.
    """

    location: Storage = field(repr=False)
    lengths: np.ndarray = field(repr=False)
    item_shape: tuple[int, ...]
    dtype: str
    digest: str

    @classmethod
    def write(cls, folder: Storage, arrays: Iterable[np.ndarray]) -> "RowFile":
        """Writes one or more arrays into `folder`, holding only one in memory at a time."""
        lengths, digest = [], hashlib.sha256()
        with tempfile.NamedTemporaryFile() as file:
            for array in arrays:
                content = array.tobytes()
                file.write(content)
                digest.update(content)
                lengths.append(len(array))
            file.flush()
            (folder / "rows").write(Path(file.name))
        digest.update(np.array(lengths).tobytes())
        notes = [array.shape[1:], array.dtype.name, digest.hexdigest()]
        index = Result({"lengths": np.array(lengths, np.int32)}, notes)
        # The index is written last, so it marks a complete file.
        save_result(folder / "index", index)
        return cls._from_index(folder, index)

    @classmethod
    def find(cls, folder: Storage) -> "RowFile | None":
        """The file that an earlier run wrote into `folder`, if it is complete."""
        index = load_result(folder / "index")
        return cls._from_index(folder, index) if index and (folder / "rows").exists() else None

    @classmethod
    def _from_index(cls, folder: Storage, index: Result) -> "RowFile":
        item_shape, dtype, digest = index.notes
        return cls(folder / "rows", index.arrays["lengths"], tuple(item_shape), dtype, digest)

    @contextmanager
    def open(self) -> Iterator[ReadRows]:
        """Yields a function that reads rows by index. Any thread may call it."""
        item_bytes = math.prod(self.item_shape) * np.dtype(self.dtype).itemsize
        offsets = item_bytes * np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])

        def read_row(row: int) -> np.ndarray:
            start, end = offsets[row : row + 2].tolist()
            values = np.frombuffer(file.read_at(end - start, start), self.dtype)
            return values.reshape(self.lengths[row], *self.item_shape)

        with (
            self.location.open_filesystem() as (filesystem, path),
            filesystem.open_input_file(path) as file,
        ):
            yield lambda rows: list(map(read_row, rows))


@dataclass(frozen=True)
class FinetunePlan:
    """The hyperparameters of one fine-tuning run."""

    encoder: EncoderSpec
    # The number of top layers that are trained, and their peak learning rate.
    layers: int
    learning_rate: float
    # The slots, h and f on top of the encoder. It also has the seed, steps, batch and precision.
    head: FitPlan

    @property
    def steps(self) -> int:
        return self.head.steps

    @property
    def hyperparameters(self) -> dict[str, float]:
        """What tuning chooses, by the names of the settings."""
        loss = self.head.loss
        return {
            "learning_rate": self.learning_rate,
            "lambda": loss.norm_weight,
            "alpha": loss.alpha,
        }


@dataclass(frozen=True, repr=False)
class LabelledRows:
    """Some rows of a `RowFile`, with their labels. Its repr identifies its contents."""

    file: RowFile
    # Whether the file holds the frozen layers' output instead of the inputs.
    is_cached: bool
    indices: np.ndarray
    # (rows, factors)
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        digest = hashlib.sha256(self.indices.tobytes() + self.labels.tobytes()).hexdigest()
        return f"LabelledRows({self.file!r}, {self.is_cached}, {digest})"
