"""Free-text inputs."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.kinds.base import Kind, Preset
from recombo.data.lazy import AnyRows, LazyItems, collect
from recombo.data.levels import normalize_text
from recombo.data.limits import MAX_CHARACTERS
from recombo.data.readers.media import open_lines, with_texts
from recombo.data.readers.source import Source
from recombo.data.readers.table import Request
from recombo.data.readers.table_files import read_table
from recombo.data.readers.text_files import suffix_of
from recombo.data.schema import InputSpec

if TYPE_CHECKING:
    from recombo.core.sections import Data

_N_FEATURES = 2048
_BLOCK_ROWS = 512


class DocumentKind(Kind):
    """Text, stored as L2-normalised float32 vectors of hashed word and character n-grams."""

    caption = "Each stripe is one bucket of hashed words and letters."
    accepts_text = True
    keeps_blank_rows = True
    blank_description = "have no text"

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset(
            encoder="mlp",
            hidden=128,
            slot_size=16,
            batch_size=64,
            steps=800,
            trial_steps=400,
            reconstruction_scale=3,
        )

    def matches_dataset(self, source: Source, data: "Data") -> bool:
        return data.text is not None

    def fit_convert(
        self, source: Source, data: "Data", notes: list[str]
    ) -> tuple[InputSpec, AnyRows]:
        reading = {"is_table": True} if suffix_of(Path(source.name)) == ".txt" else {}
        spec = InputSpec("document", (_N_FEATURES,), {"column": data.text, "reading": reading})
        return spec, self.convert(source, spec)

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return [spec.options["column"]]

    def open_file(self, path: Path, request: Request, spec: InputSpec) -> Source | None:
        if suffix_of(path) != ".txt":
            return None
        if spec.options.get("reading", {}).get("is_table"):
            # The training data was a table with that suffix, so this may be one too.
            with suppress(RecomboError):
                table = read_table(path, request)
                if table.find(spec.options["column"]) and table.reading["separator"] != " ":
                    return Source.from_table(table, None)
        return open_lines(path, request)

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        return with_texts(source, spec.options["column"], "the model's input")

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        """Hash word n-grams into one half of each vector and character n-grams into the other.

        The character n-grams cover scripts that are written without spaces.
        """
        from sklearn.feature_extraction.text import HashingVectorizer
        from sklearn.preprocessing import normalize

        texts = source.items or ()
        for row, text in enumerate(texts):
            if len(text) > MAX_CHARACTERS:
                raise RecomboError(
                    f"{source.where(row)}: the text is past the limit of {MAX_CHARACTERS:,} "
                    "characters. Shorten it."
                )
        make_vectorizer = partial(
            HashingVectorizer,
            n_features=spec.shape[0] // 2,
            dtype=np.float32,
            preprocessor=_normalize_text,
        )
        words = make_vectorizer(ngram_range=(1, 2), token_pattern=r"\w+")
        characters = make_vectorizer(analyzer="char_wb", ngram_range=(2, 4))

        def vectorize(start: int) -> np.ndarray:
            batch = texts[start : start + _BLOCK_ROWS]
            halves = [words.transform(batch).toarray(), characters.transform(batch).toarray()]
            return np.asarray(normalize(np.hstack(halves)))

        return collect(map(vectorize, range(0, len(texts), _BLOCK_ROWS)))

    def is_blank(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(~rows.any(axis=1))

    def originals(self, source: Source, spec: InputSpec) -> LazyItems:
        texts = source.items or ()
        return LazyItems(lambda row: partial(str, texts[row]), np.arange(len(texts)))

    def describe(self, spec: InputSpec) -> str:
        return f"The words and letter groups of {spec.options['column']} are hashed into a row."


def _normalize_text(text: str) -> str:
    return normalize_text(text).lower()
