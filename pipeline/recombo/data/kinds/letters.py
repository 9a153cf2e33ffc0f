"""Single words, letter by letter: uint8 one-hot (alphabet, positions)."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from recombo.data.kinds.base import Kind, Preset
from recombo.data.letters import one_hot
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.readers.text_files import suffix_of
from recombo.data.readers.texts import open_lines, with_texts
from recombo.data.schema import InputSpec


class LetterKind(Kind):
    dtype = np.uint8
    full_scale = 1.0
    convolved = "frames"
    is_written = True

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return ["text"]

    def open_own(self, path: Path, request: Request, spec: InputSpec) -> Source | None:
        if suffix_of(path) != ".txt":
            return None
        lines = open_lines(path, request).items or ()
        return Source(str(path), items=[word for line in lines for word in line.split()])

    def select(self, source: Source, request: Request, spec: InputSpec) -> Source:
        source = with_texts(source, "text", "the model's inputs")
        return replace(source, ids=source.items)

    def convert(self, source: Source, spec: InputSpec) -> np.ndarray:
        return one_hot(source.items or (), spec)

    def rendered(self, rows: np.ndarray, spec: InputSpec) -> list[str]:
        return [self.show(row, spec)["text"] for row in np.asarray(rows)]

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        return Preset("mlp", 128, 16, 64, 1000, 400, 15, follows_rows=False)

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        return ["concatenation", "sum"]

    def show(self, scaled: np.ndarray, spec: InputSpec) -> dict[str, str]:
        alphabet = spec.options["alphabet"]
        return {"text": "".join(alphabet[c.argmax()] for c in scaled.T if c.sum() > 0.5)}
