"""Sequence models: primitive/function (Li, Zhao, Wang and Hestness 2019), and a baseline.

In the primitive/function model:

- A word has a function vector, which decides where attention goes, and a primitive vector,
  which decides the word's output. Neither path sees the other's vector.
- Words are already separate, so there is no h and no search.
- The decoder's input is always zero. It never reads an output, in training or after.
- Attention mixes the words' output distributions, not their vectors. An average of vectors has
  less noise, which would reward a word for copying its neighbour's meaning.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from recombo.data.kinds.text import END, PAD
from recombo.training.architectures import Network
from recombo.training.config import ModelSpec

# An LSTM's hidden state and cell state.
State = tuple[Tensor, Tensor]
# Consecutive ranges of output steps, each as (number of rows still being decoded, range).
Spans = list[tuple[int, slice]]
_FIRST_SPAN_STEPS = 12


def decoding_spans(lengths: np.ndarray) -> Spans:
    """Splits the output steps into growing ranges, for `lengths` sorted longest first.

    Short rows drop out between ranges, which halves the work of padding them all to the longest.
    """
    spans = []
    start = 0
    longest = int(lengths[0])
    while start < longest:
        stop = min(longest, max(_FIRST_SPAN_STEPS, start * 8 // 5))
        spans.append((int((lengths > start).sum()), slice(start, stop)))
        start = stop
    return spans


class BidirectionalLSTM(nn.Module):
    """An encoder that ignores padding, without packed sequences: those are far slower on a CPU."""

    def __init__(self, size: int, hidden: int) -> None:
        super().__init__()
        self.forwards = nn.LSTM(size, hidden, batch_first=True)
        self.backwards = nn.LSTM(size, hidden, batch_first=True)

    def forward(self, vectors: Tensor, mask: Tensor) -> tuple[Tensor, State]:
        """Returns the outputs (rows, words, 2 × hidden), and the decoder's initial state.

        `vectors` is (rows, words, size), and `mask` (rows, words) is false at padding.
        """
        last = mask.sum(1) - 1
        rows = torch.arange(len(vectors), device=vectors.device)
        # Indices that reverse each row's words and leave its padding at the end.
        reverse = (last[:, None] - torch.arange(vectors.shape[1], device=last.device)).clamp(min=0)
        forward = self.forwards(vectors)[0]
        backward = self.backwards(vectors[rows[:, None], reverse])[0]
        summary = torch.cat([forward[rows, last], backward[rows, last]], 1)[None]
        return torch.cat([forward, backward[rows[:, None], reverse]], 2), (summary, summary)


class SequenceModel(Network):
    """The base of both models: an LSTM encoder (`reader`) and attention decoder (`writer`)."""

    def __init__(self, spec: ModelSpec, word_size: int, decoder_input_size: int) -> None:
        super().__init__()
        self.spec = spec
        width = 2 * spec.hidden
        self.reader = BidirectionalLSTM(word_size, spec.hidden)
        self.writer = nn.LSTM(decoder_input_size, width, batch_first=True)
        self.query = nn.Linear(width, width)

    def preprocess(self, stored: np.ndarray) -> Tensor:
        """The tokens on the model's device, without the columns that are padding in every row."""
        tokens = torch.tensor(stored, device=self.device).long()
        return tokens[:, : int((tokens != PAD).sum(1).max())]

    def attend(
        self, decoder_inputs: Tensor, state: State, keys: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, State]:
        """Runs the decoder on `decoder_inputs` (rows, steps, size), for that many leading rows.

        Returns the attention (rows, steps, words), the decoder's outputs and its new state.
        """
        rows = len(decoder_inputs)
        outputs, state = self.writer(decoder_inputs, (state[0][:, :rows], state[1][:, :rows]))
        scores = self.query(outputs) @ keys[:rows].mT
        return scores.masked_fill(~mask[:rows, None], -torch.inf).softmax(2), outputs, state

    def generate(self, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields, without end, the output probabilities and attention of the next steps.

        Their shapes are (rows, steps, symbols) and (rows, steps, words).
        """
        raise NotImplementedError

    def decode(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Greedy decoding: the padded output tokens, their joint probability, and the attention.

        Their shapes are (rows, maximum length), (rows, 1) and (rows, steps, words).
        """
        max_length = self.spec.target_shape[0]
        chunks = []
        has_ended = tokens.new_zeros(len(tokens), dtype=torch.bool)
        length = 0
        for probabilities, attention in self.generate(tokens):
            best = probabilities[..., END:].max(2)  # Never predict padding.
            outputs = best.indices + END
            chunks.append((outputs, best.values, attention))
            has_ended |= (outputs == END).any(1)
            length += attention.shape[1]
            if length >= max_length or has_ended.all():
                break
        outputs, probabilities, attention = (
            torch.cat(tensors, 1)[:, :max_length] for tensors in zip(*chunks, strict=True)
        )
        is_end = outputs == END
        is_past_end = is_end.cumsum(1) - is_end.long() > 0
        outputs = pad(outputs.masked_fill(is_past_end, PAD), (0, max_length - outputs.shape[1]))
        return outputs, probabilities.masked_fill(is_past_end, 1).prod(1, keepdim=True), attention


class PrimitiveFunctionModel(SequenceModel):
    """Attends with the words' function vectors, and predicts from their primitive vectors."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec, word_size=spec.function_size, decoder_input_size=1)
        self.vectors = nn.Parameter(2 * torch.rand(spec.levels[0], spec.noise_shape[1]) - 1)
        self.lexicon = nn.Linear(spec.slot_size, spec.levels[1])

    def g(self, tokens: Tensor) -> Tensor:
        """Embeds each token as its primitive vector followed by its function vector."""
        return embedding(tokens, self.vectors)

    def split_vectors(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Splits embeddings into primitive vectors and function vectors."""
        return vectors[..., : self.spec.slot_size], vectors[..., self.spec.slot_size :]

    def generate(self, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        primitives, functions = self.split_vectors(self.g(tokens))
        keys, state = self.reader(functions, tokens != PAD)
        word_outputs = self.lexicon(primitives).softmax(2)
        decoder_inputs = keys.new_zeros(len(tokens), _FIRST_SPAN_STEPS, 1)
        while True:
            attention, _, state = self.attend(decoder_inputs, state, keys, tokens != PAD)
            yield attention @ word_outputs, attention


class Seq2Seq(SequenceModel):
    """The baseline: an autoregressive encoder-decoder with Luong attention."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec, word_size=spec.hidden, decoder_input_size=spec.hidden)
        self.words = nn.Embedding(spec.levels[0], spec.hidden)
        self.symbols = nn.Embedding(spec.levels[1], spec.hidden)
        width = 2 * spec.hidden
        self.head = nn.Sequential(
            nn.Linear(2 * width, width), nn.Tanh(), nn.Linear(width, spec.levels[1])
        )

    def step(
        self, previous: Tensor, state: State, keys: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, State]:
        """Returns the next-token logits for `previous` (rows, steps), attention and new state."""
        attention, outputs, state = self.attend(self.symbols(previous), state, keys, mask)
        context = attention @ keys[: len(previous)]
        return self.head(torch.cat([outputs, context], 2)), attention, state

    def generate(self, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        keys, state = self.reader(self.words(tokens), tokens != PAD)
        previous = torch.full_like(tokens[:, :1], PAD)
        while True:
            logits, attention, state = self.step(previous, state, keys, tokens != PAD)
            previous = logits[..., END:].argmax(2) + END
            yield logits.softmax(2), attention
