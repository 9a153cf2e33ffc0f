"""Code shared by the image and audio kinds."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.kinds.base import Kind
from recombo.data.lazy import AnyRows, LazyItems, collect
from recombo.data.limits import check_disk_space
from recombo.data.readers import media
from recombo.data.readers.source import Source
from recombo.data.readers.table import Request
from recombo.data.schema import InputSpec

if TYPE_CHECKING:
    from recombo.core.sections import Data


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
        first = source.items[0]
        if not isinstance(first, Path):
            return self.recognises(first)
        return first.suffix.lower() in self.suffixes

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return [spec.options.get("reading", {}).get("column", "file_name"), *media.FILE_COLUMNS]

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        if table := source.feature_table:
            only_column = table.names[0] if len(table.names) == 1 else None
            column = (
                only_column
                or media.file_column(table, request)
                or table.require("file_name", "which names the files")
            )
            return media.with_files(source, column)
        if source.items is None:
            raise RecomboError(
                f"The model takes {spec.kind} files, and {source.name} holds numbers."
            )
        return media.with_resolved_paths(source)

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        n_bytes = len(source) * math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
        check_disk_space(n_bytes, f"A set of {len(source)} files")
        originals = (self.decode(item, name, spec) for item, name in media.named_items(source))
        return collect(
            self.to_array(original, spec).astype(spec.dtype)[None] for original in originals
        )

    def originals(self, source: Source, spec: InputSpec) -> LazyItems | None:
        if source.items is None:
            return None

        def make_decoder(row: int) -> Any:
            assert source.items is not None
            item = source.items[row]
            name = media.item_name(item, source, row)
            content = item.read_bytes() if isinstance(item, Path) else item
            return partial(self.decode, content, name, spec)

        return LazyItems(make_decoder, np.arange(len(source)))
