"""Sequence models: primitive/function (Li, Zhao, Wang and Hestness 2019), and its plain rival.

- A word has a function vector, which decides where attention goes, and a primitive vector,
  which decides what is written there. Neither path sees the other's vector.
- Words are already separate, so there is no h and no search.
- The decoder's input is always zero. It never reads an output, in training or after.
- Attention mixes the words' output distributions, not their vectors. An average of vectors has
  less noise, which would reward a word for copying its neighbour's meaning.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from recombo.data.tokens import END, PAD
from recombo.models.network import Network
from recombo.models.spec import ModelSpec

State = tuple[Tensor, Tensor]
Spans = list[tuple[int, slice]]
_FIRST_SPAN = 12


def spans(lengths: np.ndarray) -> Spans:
    """Runs of output steps, each with how many rows reach it. `lengths` are in falling order.

    Short rows drop out, which halves the work of padding them all to the longest.
    """
    runs, start, longest = [], 0, int(lengths[0])
    while start < longest:
        stop = min(longest, max(_FIRST_SPAN, start * 8 // 5))
        runs.append((int((lengths > start).sum()), slice(start, stop)))
        start = stop
    return runs


class Reader(nn.Module):
    """A bidirectional LSTM that ignores padding. Packed sequences are far slower on a CPU."""

    def __init__(self, size: int, hidden: int) -> None:
        super().__init__()
        self.forwards = nn.LSTM(size, hidden, batch_first=True)
        self.backwards = nn.LSTM(size, hidden, batch_first=True)

    def forward(self, vectors: Tensor, present: Tensor) -> tuple[Tensor, State]:
        last = present.sum(1) - 1
        rows = torch.arange(len(vectors), device=vectors.device)
        mirror = (last[:, None] - torch.arange(vectors.shape[1], device=last.device)).clamp(min=0)
        ahead = self.forwards(vectors)[0]
        behind = self.backwards(vectors[rows[:, None], mirror])[0]
        summary = torch.cat([ahead[rows, last], behind[rows, last]], 1)[None]
        return torch.cat([ahead, behind[rows[:, None], mirror]], 2), (summary, summary)


class SequenceModel(Network):
    def __init__(self, spec: ModelSpec, word_size: int, feedback_size: int) -> None:
        super().__init__(spec)
        width = 2 * spec.hidden
        self.reader = Reader(word_size, spec.hidden)
        self.writer = nn.LSTM(feedback_size, width, batch_first=True)
        self.query = nn.Linear(width, width)

    def scaled(self, stored: np.ndarray) -> Tensor:
        """Tokens, without the columns that are padding in every row."""
        tokens = torch.tensor(stored, device=self.device).long()
        return tokens[:, : int((tokens != PAD).sum(1).max())]

    def attend(
        self, feedback: Tensor, state: State, keys: Tensor, present: Tensor
    ) -> tuple[Tensor, Tensor, State]:
        """Steps the decoder for the first rows: its attention over words, outputs and state."""
        rows = len(feedback)
        outputs, state = self.writer(feedback, (state[0][:, :rows], state[1][:, :rows]))
        scores = self.query(outputs) @ keys[:rows].mT
        return scores.masked_fill(~present[:rows, None], -torch.inf).softmax(2), outputs, state

    def written(self, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Free-running, without end: the output probabilities and attention of further steps."""
        raise NotImplementedError

    def decode(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output tokens, their joint probability, and the attention at each step."""
        limit = self.spec.target_shape[0]
        parts: list[Any] = []
        has_ended, steps = tokens.new_zeros(len(tokens), dtype=torch.bool), 0
        for probabilities, attention in self.written(tokens):
            best = probabilities[..., END:].max(2)
            parts.append((best.indices + END, best.values, attention))
            has_ended |= (parts[-1][0] == END).any(1)
            steps += attention.shape[1]
            if steps >= limit or has_ended.all():
                break
        found, chances, attention = (
            torch.cat(own, 1)[:, :limit] for own in zip(*parts, strict=True)
        )
        is_past_end = (found == END).cumsum(1) - (found == END).long() > 0
        padded = nn.functional.pad(found.masked_fill(is_past_end, PAD), (0, limit - found.shape[1]))
        return padded, chances.masked_fill(is_past_end, 1).prod(1, keepdim=True), attention


class PrimitiveFunctionModel(SequenceModel):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec, spec.function_size, 1)
        self.vectors = nn.Parameter(2 * torch.rand(spec.levels[0], spec.noise_shape[1]) - 1)
        self.lexicon = nn.Linear(spec.slot_size, spec.levels[1])

    def g(self, tokens: Tensor) -> Tensor:
        return embedding(tokens, self.vectors)

    def parts(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The primitive vectors and the function vectors."""
        return vectors[..., : self.spec.slot_size], vectors[..., self.spec.slot_size :]

    def written(self, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        primitives, functions = self.parts(self.g(tokens))
        keys, state = self.reader(functions, tokens != PAD)
        meanings = self.lexicon(primitives).softmax(2)
        silence = keys.new_zeros(len(tokens), _FIRST_SPAN, 1)
        while True:
            attention, _, state = self.attend(silence, state, keys, tokens != PAD)
            yield attention @ meanings, attention


class Seq2Seq(SequenceModel):
    """An ordinary encoder and decoder with Luong attention, fed its previous output."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec, spec.hidden, spec.hidden)
        self.words = nn.Embedding(spec.levels[0], spec.hidden)
        self.symbols = nn.Embedding(spec.levels[1], spec.hidden)
        width = 2 * spec.hidden
        self.head = nn.Sequential(
            nn.Linear(2 * width, width), nn.Tanh(), nn.Linear(width, spec.levels[1])
        )

    def step(
        self, previous: Tensor, state: State, keys: Tensor, present: Tensor
    ) -> tuple[Tensor, Tensor, State]:
        """The logits that follow each of `previous`, the attention, and the new state."""
        attention, outputs, state = self.attend(self.symbols(previous), state, keys, present)
        context = attention @ keys[: len(previous)]
        return self.head(torch.cat([outputs, context], 2)), attention, state

    def written(self, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        keys, state = self.reader(self.words(tokens), tokens != PAD)
        previous = torch.full_like(tokens[:, :1], PAD)
        while True:
            logits, attention, state = self.step(previous, state, keys, tokens != PAD)
            previous = logits[..., END:].argmax(2) + END
            yield logits.softmax(2), attention
