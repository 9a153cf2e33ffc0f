"""Inputs made of symbols: single words as one-hot characters, and sequences as in SCAN."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.kinds.base import Kind, Preset
from recombo.data.readers.media import open_lines, with_texts
from recombo.data.readers.pairs import parse_input, read_pairs
from recombo.data.readers.source import Source
from recombo.data.readers.table import Request
from recombo.data.readers.table_files import TABLE_READERS
from recombo.data.readers.text_files import suffix_of
from recombo.data.schema import InputSpec
from recombo.data.tokens import encode_inputs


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


class LetterKind(Kind):
    """Words, stored as uint8 one-hot letters (alphabet, positions)."""

    full_scale = 1.0
    conv_domain = "frames"
    accepts_text = True

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return ["text"]

    def open_file(self, path: Path, request: Request, spec: InputSpec) -> Source | None:
        if suffix_of(path) != ".txt":
            return None
        lines = open_lines(path, request).items or ()
        return Source(str(path), items=[word for line in lines for word in line.split()])

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        source = with_texts(source, "text", "the model's inputs")
        return replace(source, ids=source.items)

    def convert(self, source: Source, spec: InputSpec) -> np.ndarray:
        return one_hot(source.items or (), spec)

    def to_user_format(self, rows: np.ndarray, spec: InputSpec) -> list[str]:
        return [self.show(row, spec)["text"] for row in np.asarray(rows)]

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset(
            encoder="mlp",
            hidden=128,
            slot_size=16,
            batch_size=64,
            steps=1000,
            trial_steps=400,
            reconstruction_scale=15,
            scales_steps_with_rows=False,
        )

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        return ["concatenation", "sum"]

    def show(self, scaled: np.ndarray, spec: InputSpec) -> dict[str, str]:
        alphabet = spec.options["alphabet"]
        letters = [alphabet[position.argmax()] for position in scaled.T if position.sum() > 0.5]
        return {"text": "".join(letters)}


class SequenceKind(Kind):
    """Sentences over a small vocabulary, stored as int32 token ids (positions,)."""

    accepts_text = True

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return ["text"]

    def open_file(self, path: Path, request: Request, spec: InputSpec) -> Source | None:
        if suffix_of(path) in TABLE_READERS.keys() - {".txt", ".tsv", ".tab"}:
            return None
        pairs = read_pairs(path, needs_targets=False)
        if pairs[0].text == "text" and "text" not in spec.options["words"]:
            pairs = pairs[1:]  # Skip the header line.
        return Source(
            str(path),
            items=[pair.text for pair in pairs],
            locations=[pair.location for pair in pairs],
        )

    def select_inputs(self, source: Source, request: Request, spec: InputSpec) -> Source:
        source = with_texts(source, "text", "the model's inputs")
        texts = [parse_input(text) for text in source.items or ()]
        return replace(source, items=texts, ids=texts)

    def convert(self, source: Source, spec: InputSpec) -> np.ndarray:
        locations = [source.where(row) for row in range(len(source))]
        return encode_inputs(source.items or (), locations, spec)

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset(
            encoder="lstm",
            hidden=32,
            slot_size=16,
            batch_size=128,
            steps=2500,
            trial_steps=1000,
            reconstruction_scale=0,
            norm_weight=0.1,
            alpha=1.0,
            prediction_weight=1.0,
            learning_rate=0.01,
            scales_steps_with_rows=False,
        )
