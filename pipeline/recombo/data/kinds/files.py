"""What the kinds share whose inputs are each a file."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.kinds.base import Kind
from recombo.data.lazy import AnyRows, LazyItems, collect
from recombo.data.limits import check_room
from recombo.data.readers import media
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.schema import InputSpec

if TYPE_CHECKING:
    from recombo.core.settings import Data


class FileKind(Kind):
    def decoded(self, item: Any, name: str, spec: InputSpec) -> Any:
        """One input at full quality."""
        raise NotImplementedError

    def stored(self, original: Any, spec: InputSpec) -> np.ndarray:
        raise NotImplementedError

    def claims(self, source: Source, data: "Data") -> bool:
        if source.items is None or data.text:
            return False
        first = source.items[0]
        if not isinstance(first, Path):
            return self.recognises(first)
        return first.suffix.lower() in self.suffixes

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return [spec.options.get("reading", {}).get("column", "file_name"), *media.FILE_COLUMNS]

    def select(self, source: Source, request: Request, spec: InputSpec) -> Source:
        if table := source.columns:
            only = table.names[0] if len(table.names) == 1 else None
            column = only or media.file_column(table, request)
            return media.with_files(
                source, column or table.require("file_name", "which names the files")
            )
        if source.items is None:
            raise RecomboError(
                f"The model takes {spec.kind} files, and {source.name} holds numbers."
            )
        return media.with_located(source)

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        size = len(source) * math.prod(spec.shape) * np.dtype(self.dtype).itemsize
        check_room(size, f"A set of {len(source)} files")
        originals = (self.decoded(item, name, spec) for item, name in media.named_items(source))
        return collect(self.stored(own, spec).astype(self.dtype)[None] for own in originals)

    def originals(self, source: Source, spec: InputSpec) -> LazyItems | None:
        def make(row: int) -> Any:
            assert source.items is not None
            item = source.items[row]
            name = media.name_of(item, source, row)
            content = item.read_bytes() if isinstance(item, Path) else item
            return partial(self.decoded, content, name, spec)

        return LazyItems(make, np.arange(len(source)))
