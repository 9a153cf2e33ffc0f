"""Sentences of a small language: int32 tokens (positions,)."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from recombo.data.kinds.base import Kind, Preset
from recombo.data.readers.pairs import input_of, read_pairs
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.table_files import TABLE_READERS
from recombo.data.readers.text_files import suffix_of
from recombo.data.readers.texts import with_texts
from recombo.data.schema import InputSpec
from recombo.data.tokens import encode_inputs


class SequenceKind(Kind):
    dtype = np.int32
    is_written = True

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return ["text"]

    def open_own(self, path: Path, request: Request, spec: InputSpec) -> Source | None:
        if suffix_of(path) in TABLE_READERS.keys() - {".txt", ".tsv", ".tab"}:
            return None
        pairs = read_pairs(path, needs_targets=False)
        if pairs[0].text == "text" and "text" not in spec.options["words"]:
            pairs = pairs[1:]
        return Source(
            str(path), items=[pair.text for pair in pairs], places=[p.place for p in pairs]
        )

    def select(self, source: Source, request: Request, spec: InputSpec) -> Source:
        source = with_texts(source, "text", "the model's inputs")
        texts = [input_of(text) for text in source.items or ()]
        return replace(source, items=texts, ids=texts)

    def convert(self, source: Source, spec: InputSpec) -> np.ndarray:
        places = [source.where(row) for row in range(len(source))]
        return encode_inputs(source.items or (), places, spec)

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("lstm", 32, 16, 128, 2500, 1000, 0, 0.1, 1.0, 1.0, 0.01, follows_rows=False)
