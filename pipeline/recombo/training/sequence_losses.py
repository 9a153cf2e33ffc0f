"""The training loss of a sequence model. Each term is summed over tokens."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from recombo.data.lazy import blocks
from recombo.data.tokens import END, FIRST_WORD, PAD
from recombo.models.entropy import ent_reg, squared_norm
from recombo.models.sequence import PrimitiveFunctionModel, Seq2Seq, SequenceModel, Spans
from recombo.training.examples import Examples
from recombo.training.plan import LossSpec

_ALIGNMENT_SHARPNESS, _ALIGNMENT_FLOOR = 4, 1e-3


def alignment_prior(examples: Examples, counts: tuple[int, ...]) -> Tensor:
    """For each output symbol, how well each word's presence correlates with it; the best is 1.

    Where two words always occur together, as `around` and `left` may, either could carry the
    meaning. This leans to the one that also explains the symbol elsewhere.
    """
    both, words, symbols = np.zeros(counts), np.zeros(counts[0]), np.zeros(counts[1])
    for parts in zip(blocks(examples.inputs, 4096), blocks(examples.targets, 4096), strict=True):
        has_word, has_symbol = (np.zeros((len(parts[0]), count)) for count in counts)
        np.put_along_axis(has_word, parts[0], 1, 1)
        np.put_along_axis(has_symbol, parts[1], 1, 1)
        both += has_word.T @ has_symbol
        words += has_word.sum(0)
        symbols += has_symbol.sum(0)
    rows = len(examples.inputs)
    spread = np.sqrt(np.outer(words * (rows - words), symbols * (rows - symbols)))
    correlation = ((rows * both - np.outer(words, symbols)) / (spread + 1e-9)).clip(min=0)
    correlation[:FIRST_WORD] = correlation[:, :FIRST_WORD] = 0
    correlation[END, END] = 1
    relative = correlation / (correlation.max(0) + 1e-9)
    return torch.tensor(_ALIGNMENT_FLOOR + relative**_ALIGNMENT_SHARPNESS, dtype=torch.float32)


class SequenceLoss(nn.Module):
    alignment: Tensor

    def __init__(self, model: SequenceModel, spec: LossSpec, examples: Examples) -> None:
        super().__init__()
        self.model, self.spec = model, spec
        counts = model.spec.levels
        prior = alignment_prior(examples, counts) if spec.alignment else torch.ones(counts)
        self.register_buffer("alignment", prior)

    def forward(
        self, tokens: Tensor, targets: Tensor, noise: Tensor, spans: Spans | None
    ) -> dict[str, Tensor]:
        spans = spans or [(len(targets), slice(0, targets.shape[1]))]
        if isinstance(self.model, Seq2Seq):
            return {"prediction": _teacher_forced(self.model, tokens, targets, spans)}
        assert isinstance(self.model, PrimitiveFunctionModel)
        vectors = self.model.g(tokens)
        noisy = ent_reg(vectors, self.spec.alpha, noise[:, : tokens.shape[1]])
        parts = self.model.parts(vectors * (tokens != PAD)[..., None])
        # λ weighs a vector's mean square, so that the two sizes count alike.
        norm = torch.stack([squared_norm(part).sum() / part.shape[2] for part in parts]).sum()
        prediction = self._surprise(self.model, noisy, tokens, targets, spans)
        return {
            "prediction": self.spec.prediction_weight * prediction,
            "norm": self.spec.norm_weight * norm,
        }

    def _surprise(
        self,
        model: PrimitiveFunctionModel,
        vectors: Tensor,
        tokens: Tensor,
        targets: Tensor,
        spans: Spans,
    ) -> Tensor:
        primitives, functions = model.parts(vectors)
        keys, state = model.reader(functions, tokens != PAD)
        meanings = model.lexicon(primitives).softmax(2) * self.alignment[tokens]
        total = keys.new_zeros(())
        for rows, steps in spans:
            wanted = targets[:rows, steps, None]
            silence = keys.new_zeros(wanted.shape)
            attention, _, state = model.attend(silence, state, keys, tokens != PAD)
            chances = (attention @ meanings[:rows]).gather(2, wanted)
            total = total - ((chances + 1e-12).log() * (wanted != PAD)).sum()
        return total


def _teacher_forced(model: Seq2Seq, tokens: Tensor, targets: Tensor, spans: Spans) -> Tensor:
    keys, state = model.reader(model.words(tokens), tokens != PAD)
    previous, total = pad(targets, (1, 0), value=PAD), keys.new_zeros(())
    for rows, steps in spans:
        logits, _, state = model.step(previous[:rows, steps], state, keys, tokens != PAD)
        wanted = targets[:rows, steps].flatten()
        total = total + cross_entropy(
            logits.flatten(0, 1), wanted, ignore_index=PAD, reduction="sum"
        )
    return total
