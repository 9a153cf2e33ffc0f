"""Free text: float32 (buckets,) of hashed word and character n-grams, of unit length."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.kinds.base import Kind, Preset
from recombo.data.lazy import AnyRows, LazyItems, collect
from recombo.data.levels import tidy
from recombo.data.limits import MAX_CHARACTERS
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table_files import read_table
from recombo.data.readers.text_files import suffix_of
from recombo.data.readers.texts import open_lines, with_texts
from recombo.data.schema import InputSpec

if TYPE_CHECKING:
    from recombo.core.settings import Data

_WIDTH = 2048
_BLOCK_ROWS = 512


class DocumentKind(Kind):
    caption = "Each stripe is one bucket of hashed words and letters."
    is_written = True
    keeps_blank_rows = True

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("mlp", 128, 16, 64, 800, 400, 3)

    def claims(self, source: Source, data: "Data") -> bool:
        return data.text is not None

    def learn(self, source: Source, data: "Data", notes: list[str]) -> tuple[InputSpec, AnyRows]:
        if empty := [row for row, text in enumerate(source.items or ()) if not text.strip()]:
            notes.append(f"{len(empty)} row(s) have no text, such as {source.where(empty[0])}.")
        reading = {"is_table": True} if suffix_of(Path(source.name)) == ".txt" else {}
        spec = InputSpec("document", (_WIDTH,), {"column": data.text, "reading": reading})
        return spec, self.convert(source, spec)

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return [spec.options["column"]]

    def open_own(self, path: Path, request: Request, spec: InputSpec) -> Source | None:
        if suffix_of(path) != ".txt":
            return None
        if spec.options.get("reading", {}).get("is_table"):
            # The training data was a table with that suffix, so this may be one too.
            with suppress(RecomboError):
                table = read_table(path, request)
                if table.find(spec.options["column"]) and table.reading["separator"] != " ":
                    return Source.of_table(table, None)
        return open_lines(path, request)

    def select(self, source: Source, request: Request, spec: InputSpec) -> Source:
        return with_texts(source, spec.options["column"], "the model's input")

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        """Half of a row counts words. The other counts letters, for scripts without spaces."""
        from sklearn.feature_extraction.text import HashingVectorizer
        from sklearn.preprocessing import normalize

        texts = source.items or ()
        for row, text in enumerate(texts):
            if len(text) > MAX_CHARACTERS:
                raise RecomboError(
                    f"{source.where(row)}: the text is past the limit of {MAX_CHARACTERS:,} "
                    "characters. Shorten it."
                )
        shared = {"n_features": spec.shape[0] // 2, "dtype": np.float32, "preprocessor": _folded}
        halves = [
            HashingVectorizer(ngram_range=(1, 2), token_pattern=r"\w+", **shared),
            HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), **shared),
        ]
        parts = (texts[at : at + _BLOCK_ROWS] for at in range(0, len(texts), _BLOCK_ROWS))
        return collect(
            normalize(np.hstack([half.transform(part).toarray() for half in halves]))
            for part in parts
        )

    def originals(self, source: Source, spec: InputSpec) -> LazyItems:
        texts = source.items or ()
        return LazyItems(lambda row: partial(str, texts[row]), np.arange(len(texts)))

    def describe(self, spec: InputSpec) -> str:
        return f"The words and letter groups of {spec.options['column']} are hashed into a row."


def _folded(text: str) -> str:
    return tidy(text).lower()
