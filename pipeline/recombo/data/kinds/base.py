"""Base class for input kinds (image, audio, table, ...), and their default hyperparameters."""

import base64
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from recombo.core.errors import RecomboError
from recombo.data.lazy import AnyRows, LazyItems, check_disk_space, collect, split_by_key
from recombo.data.readers import media
from recombo.data.readers.table import Request, Source
from recombo.data.schema import InputSpec, Originals

if TYPE_CHECKING:
    # Training and search must import without pydantic, as `make gpu` does.
    from recombo.core.sections import Data

_MAX_SHOWN_FEATURES = 128
# One task decodes files of about this size, counting the arrays that they become.
_CHUNK_BYTES = 1 << 20
# Fewer chunks than this take about a second, and need no workers.
_MIN_CHUNKS = 16
# Limits the memory of the process that reads the files.
_CHUNKS_AT_ONCE = 128


@dataclass(frozen=True)
class Preset:
    """Default hyperparameters of the networks g, h and f, for settings left at `auto`."""

    encoder: str = "mlp"
    hidden: int = 128
    slot_size: int = 16
    batch_size: int = 64
    steps: int = 800
    short_steps: int = 400
    # The full recipe's reconstruction weight, before division by the inputs' total std.
    reconstruction_scale: float = 3
    norm_weight: float = 0.5
    alpha: float = 0.3
    prediction_weight: float = 10.0
    learning_rate: float = 8e-3
    # Whether to reduce `steps` for small datasets. A few hundred rows converge much sooner.
    scales_steps_with_rows: bool = True


class Kind:
    """How one kind of input is read, converted, scaled and displayed.

    The defaults suit a flat vector of measurements.
    """

    # Values are divided by this to lie in [0, 1]. If None, they are standardised instead.
    full_scale: float | None = None
    # Axes of a batch that are reduced to compute the mean and standard deviation.
    pooled_axes: tuple[int, ...] = (0,)
    # What the `conv` networks convolve over: "pixels" (2-D), "frames" (1-D) or None.
    conv_domain: str | None = None
    # Name of the data augmentation in training/batches.py.
    augmentation: str | None = None
    # Whether columns can have different units, as in a table.
    has_units = False
    # Caption for the example images in the report.
    caption = ""
    # Suffixes of the files that hold one input each.
    suffixes: frozenset[str] = frozenset()
    # Whether a str can be the input itself, and not only a path to it.
    accepts_text = False
    # Whether a row of empty cells still gets a prediction.
    keeps_blank_rows = False
    # Completes "3 row(s) ..." for the rows that `is_blank` marks.
    blank_description = "are blank"

    def recognises(self, content: Any) -> bool:
        """Return whether a file's bytes, or a Python object, is one input of this kind."""
        return False

    def matches_dataset(self, source: Source, data: "Data") -> bool:
        """Return whether the training data is of this kind."""
        return False

    def fit_convert(self, source: Source, data: "Data") -> tuple[InputSpec, AnyRows]:
        """Fit the conversion and apply it, like `fit_transform`. Warnings go to `source.notes`."""
        raise NotImplementedError

    def expected_columns(self, spec: InputSpec) -> list[str]:
        """Return the column names to look for in a table of new inputs."""
        return []

    def open_file(self, path: Path, request: Request, spec: InputSpec) -> Source | None:
        """Open new inputs in a format specific to this kind. None defers to the usual readers."""
        return None

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        """Locate the model's inputs in new data, for example by picking a column."""
        return source

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        """Convert inputs to an array (rows, *spec.shape), for both training and prediction."""
        raise NotImplementedError

    def is_blank(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask, (rows,), of the converted inputs that hold nothing to predict from."""
        return np.zeros(len(rows), bool)

    def originals(self, source: Source, spec: InputSpec) -> LazyItems | None:
        """Return a function per row that decodes it at full quality. See `schema.Originals`."""
        return None

    def describe(self, spec: InputSpec) -> str:
        """Describe the conversion in words, for `recombo check`."""
        return ""

    def to_user_format(self, rows: np.ndarray, spec: InputSpec) -> Any:
        """Turn real or generated rows (rows, *spec.shape) back into the user's format."""
        raise RecomboError(f"A row of this model cannot be turned back into a {spec.kind} input.")

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        """Return the defaults for inputs of this shape, under the paper's or the full recipe."""
        return Preset()

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        """Return the built-in compositions that can produce such inputs, the default first."""
        return ["sum"]

    def show(self, scaled: np.ndarray, spec: InputSpec) -> dict[str, str]:
        """Display one scaled input for the report, as {"image": data URI} or {"text": text}."""
        # Map ±2.5 standard deviations to [0, 1], with the first axis running upwards.
        heatmap = np.atleast_2d(scaled[..., :_MAX_SHOWN_FEATURES])[None, ::-1]
        return report_image(heatmap / 5 + 0.5)


class FileKind(Kind):
    """Base class for kinds with one file per input."""

    def decode(self, item: Any, name: str, spec: InputSpec) -> Any:
        """Decode one input at full quality. `name` identifies it in error messages."""
        raise NotImplementedError

    def to_array(self, original: Any, spec: InputSpec) -> np.ndarray:
        """Convert a decoded input to an array of shape `spec.shape`."""
        raise NotImplementedError

    def matches_dataset(self, source: Source, data: "Data") -> bool:
        if source.items is None or data.text:
            return False
        item = source.items[0]
        return (
            item.suffix.lower() in self.suffixes
            if isinstance(item, Path)
            else self.recognises(item)
        )

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return [spec.options.get("reading", {}).get("column", "file_name"), *media.FILE_COLUMNS]

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        if table := source.feature_table:
            column = table.names[0] if len(table.names) == 1 else media.file_column(table, request)
            return media.with_files(source, column or table.require("file_name", "names of files"))
        if source.items is None:
            raise RecomboError(f"The model takes {spec.kind} files, and {source.name} has numbers.")
        return media.with_resolved_paths(source)

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        row_bytes = math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
        check_disk_space(len(source) * row_bytes, f"A set of {len(source)} files")
        if source.side_by_side and source.items:
            sizes = [f.stat().st_size if isinstance(f, Path) else len(f) for f in source.items]
            numbers = np.cumsum(np.add(sizes, row_bytes)) // _CHUNK_BYTES
            if numbers[-1] >= _MIN_CHUNKS:
                return collect(self._convert_side_by_side(source, spec, numbers))
        decoders = (partial(self.decode, *named, spec) for named in media.named_items(source))
        return collect(self._to_arrays([decoder], spec) for decoder in decoders)

    def _convert_side_by_side(
        self, source: Source, spec: InputSpec, chunk_numbers: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Workers are sent the files' contents, since other nodes may not see the files."""
        decoders = self.originals(source, spec)
        assert decoders and source.side_by_side
        for wave in split_by_key(np.arange(len(source)), chunk_numbers // _CHUNKS_AT_ONCE):
            work = {
                f"file {rows[0]}": partial(self._to_arrays, list(decoders[rows]), spec)
                for rows in split_by_key(wave, chunk_numbers[wave])
            }
            yield from source.side_by_side(work).values()

    def _to_arrays(self, decoders: Originals, spec: InputSpec) -> np.ndarray:
        return np.stack([self.to_array(decode(), spec) for decode in decoders]).astype(spec.dtype)

    def originals(self, source: Source, spec: InputSpec) -> LazyItems | None:
        def make_decoder(row: int) -> Any:
            content = item.read_bytes() if isinstance(item := items[row], Path) else item
            return partial(self.decode, content, media.item_name(source, row), spec)

        items = source.items or ()
        return LazyItems(make_decoder, np.arange(len(items))) if items else None


def as_file(item: Path | bytes) -> Any:
    return item if isinstance(item, Path) else io.BytesIO(item)


def report_image(values: np.ndarray) -> dict[str, str]:
    """Encode a (channels, height, width) array in [0, 1] as {"image": PNG data URI}."""
    return {"image": data_uri((values.clip(0, 1) * 255).round().astype(np.uint8))}


def data_uri(pixels: np.ndarray) -> str:
    """Encodes a uint8 image of shape (channels, height, width) as a PNG data URI."""
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    stream = io.BytesIO()
    image.save(stream, "PNG")
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
