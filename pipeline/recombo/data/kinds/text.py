"""Inputs made of symbols: free text, single words as one-hot letters, and sequences as in SCAN."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.kinds.base import Kind, Preset
from recombo.data.lazy import AnyRows, LazyItems, collect
from recombo.data.levels import normalize_text
from recombo.data.readers.media import read_lines, read_pairs, split_pair, with_texts
from recombo.data.readers.table import Request, Source
from recombo.data.readers.table_files import TABLE_READERS, read_table, suffix_of
from recombo.data.schema import MAX_LEVELS, InputSpec

if TYPE_CHECKING:
    from recombo.core.sections import Data

MAX_CHARACTERS = 1_000_000  # of one text
_N_FEATURES, _BLOCK_ROWS = 2048, 512
# The token ids of a sequence are padding, the end token, and then the vocabulary.
PAD = 0
END = 1
FIRST_WORD = 2
# Stands for an unknown word or an overlong sequence in a test target. No prediction matches it.
_UNKNOWN = -1


class _TextKind(Kind):
    """Base class for kinds whose inputs are strings."""

    accepts_text = True

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return [spec.options.get("column", "text")]

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        return with_texts(source, self.expected_columns(spec)[0], "the model's input")


class DocumentKind(_TextKind):
    """Text, stored as L2-normalised float32 vectors of hashed word and character n-grams."""

    caption = "Each stripe is one bucket of hashed words and letters."
    keeps_blank_rows = True
    blank_description = "have no text"

    def matches_dataset(self, source: Source, data: "Data") -> bool:
        return data.text is not None

    def fit_convert(self, source: Source, data: "Data") -> tuple[InputSpec, AnyRows]:
        reading = {"is_table": True} if suffix_of(Path(source.name)) == ".txt" else {}
        spec = InputSpec("document", (_N_FEATURES,), {"column": data.text, "reading": reading})
        return spec, self.convert(source, spec)

    def open_file(self, path: Path, request: Request, spec: InputSpec) -> Source | None:
        if suffix_of(path) != ".txt":
            return None
        if spec.options.get("reading", {}).get("is_table"):
            # The training data was a table with that suffix, so this may be one too.
            with suppress(RecomboError):
                table = read_table(path, request)
                if table.find(spec.options["column"]) and table.reading["separator"] != " ":
                    return Source.from_table(table, None)
        lines = read_lines(path, request.encoding)
        return Source(str(path), items=list(lines.values()), ids=[f"row-{n}" for n in lines])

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
        hasher = partial(HashingVectorizer, n_features=spec.shape[0] // 2, dtype=np.float32)
        words = hasher(ngram_range=(1, 2), token_pattern=r"\w+")
        characters = hasher(analyzer="char_wb", ngram_range=(2, 4))

        def vectorize(start: int) -> np.ndarray:
            batch = list(map(normalize_text, texts[start : start + _BLOCK_ROWS]))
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


def one_hot(words: Sequence[str], spec: InputSpec) -> np.ndarray:
    """Encodes words as uint8 (words, alphabet, positions). Unused positions are all zero."""
    alphabet = spec.options["alphabet"]
    max_length = spec.shape[1]
    encoded = np.zeros((len(words), *spec.shape), np.uint8)
    for row, word in enumerate(words):
        letters = word.strip().lower()
        if not 0 < len(letters) <= max_length or not set(letters) <= set(alphabet):
            raise RecomboError(
                f"Cannot read {word!r}: this model takes 1 to {max_length} letters of {alphabet}."
            )
        encoded[row, [alphabet.index(letter) for letter in letters], range(len(letters))] = 1
    return encoded


class LetterKind(_TextKind):
    """Words, stored as uint8 one-hot letters (alphabet, positions)."""

    full_scale = 1.0
    conv_domain = "frames"

    def open_file(self, path: Path, request: Request, spec: InputSpec) -> Source | None:
        if suffix_of(path) != ".txt":
            return None
        lines = read_lines(path, request.encoding).values()
        return Source(str(path), items=[word for line in lines for word in line.split()])

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        source = super().select_inputs(source, request, spec)
        return replace(source, ids=source.items)

    def convert(self, source: Source, spec: InputSpec) -> np.ndarray:
        return one_hot(source.items or (), spec)

    def to_user_format(self, rows: np.ndarray, spec: InputSpec) -> list[str]:
        return [self.show(row, spec)["text"] for row in np.asarray(rows)]

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset(steps=1000, reconstruction_scale=15, scales_steps_with_rows=False)

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        return ["concatenation", "sum"]

    def show(self, scaled: np.ndarray, spec: InputSpec) -> dict[str, str]:
        alphabet = spec.options["alphabet"]
        letters = [alphabet[position.argmax()] for position in scaled.T if position.sum() > 0.5]
        return {"text": "".join(letters)}


class SequenceKind(_TextKind):
    """Sentences over a small vocabulary, stored as int32 token ids (positions,)."""

    def open_file(self, path: Path, request: Request, spec: InputSpec) -> Source | None:
        if suffix_of(path) in TABLE_READERS.keys() - {".txt", ".tsv", ".tab"}:
            return None
        pairs = read_pairs(path, needs_targets=False)
        if pairs[0].text == "text" and "text" not in spec.options["words"]:
            pairs = pairs[1:]  # Skip the header line.
        locations = [pair.location for pair in pairs]
        return Source(str(path), items=[pair.text for pair in pairs], locations=locations)

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        source = super().select_inputs(source, request, spec)
        texts = [split_pair(text)[0] for text in source.items or ()]
        return replace(source, items=texts, ids=texts)

    def convert(self, source: Source, spec: InputSpec) -> np.ndarray:
        locations = [source.where(row) for row in range(len(source))]
        return encode_inputs(source.items or (), locations, spec)

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset(
            encoder="lstm",
            hidden=32,
            batch_size=128,
            steps=2500,
            short_steps=1000,
            reconstruction_scale=0,
            norm_weight=0.1,
            alpha=1.0,
            prediction_weight=1.0,
            learning_rate=0.01,
            scales_steps_with_rows=False,
        )


def sequence_spec(texts: Iterable[str], length_multiple: int) -> InputSpec:
    """Builds the vocabulary. A row fits `length_multiple` times the longest text, plus END."""
    rows = [text.split() for text in set(texts)]
    words = sorted({word for row in rows for word in row})
    if len(words) > MAX_LEVELS:
        raise RecomboError(
            f"The training file has {len(words):,} different words on one side, and the limit is "
            f"{MAX_LEVELS:,}. Replace the rare ones."
        )
    return InputSpec("sequence", (length_multiple * max(map(len, rows)) + 1,), {"words": words})


def token_count(spec: InputSpec) -> int:
    """The vocabulary size, including PAD and END."""
    return FIRST_WORD + len(spec.options["words"])


def encode(texts: Sequence[str], spec: InputSpec) -> np.ndarray:
    """Padded token ids, int32 of shape (texts, length)."""
    word_ids = {word: index for index, word in enumerate(spec.options["words"], FIRST_WORD)}
    tokens = np.full((len(texts), *spec.shape), PAD, np.int32)
    for row, text in enumerate(texts):
        ids = [word_ids.get(word, _UNKNOWN) for word in text.split()] + [END]
        if len(ids) > spec.shape[0]:
            ids = [_UNKNOWN]
        tokens[row, : len(ids)] = ids
    return tokens


def encode_inputs(texts: Sequence[str], locations: Sequence[str], spec: InputSpec) -> np.ndarray:
    """Like `encode`, but raises on an unknown word or a bad length, naming the text's location."""
    vocabulary = set(spec.options["words"])
    max_words = spec.shape[0] - 1
    for text, location in zip(texts, locations, strict=True):
        words = text.split()
        if unknown := [word for word in words if word not in vocabulary]:
            similar = [word for word in vocabulary if word.casefold() == unknown[0].casefold()]
            hint = (
                f"Did you mean {similar[0]!r}?" if similar else "Train on it, or remove the line."
            )
            raise RecomboError(
                f"{location}: the word {unknown[0]!r} is in no training input. {hint}"
            )
        if not 0 < len(words) <= max_words:
            raise RecomboError(
                f"{location}: the input has {len(words)} words. The model takes 1 to {max_words}, "
                "twice its longest training input. Shorten it, or train on longer ones."
            )
    return encode(texts, spec)


def decode(tokens: np.ndarray, spec: InputSpec) -> list[str]:
    """Converts token ids (rows, length) to texts, dropping PAD and END."""
    words = spec.options["words"]
    return [" ".join(words[t - FIRST_WORD] for t in row[row >= FIRST_WORD]) for row in tokens]
