"""Samples pictures and words of any combination, by decoding recombined slots with h."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from recombo.core.serialization import Storable
from recombo.data.kinds import KINDS
from recombo.data.lazy import AnyRows, blocks
from recombo.data.leaks import secret_generator
from recombo.nn.compositions import swap_slots
from recombo.training.networks import SlotNetwork
from recombo.training.optimizer import AdamW

_MAX_EXAMPLES = 1000
_BATCH_SIZE = 64
_SLOT_STEPS = 40
_SLOT_LEARNING_RATE = 0.02


@dataclass(frozen=True)
class SlotExamples(Storable):
    """(rows, slots, slot size) slots, and the (rows, factors) levels that they stand for."""

    slots: np.ndarray
    labels: np.ndarray
    # A warning for the user about the rows that these give.
    caveat: str | None = None


def encode_examples(model: SlotNetwork, inputs: AnyRows, labels: np.ndarray) -> SlotExamples:
    """The slots of some rows, with at least one of every level.

    Each factor's column is shuffled on its own, so that no row can be decoded.
    """
    order = np.random.default_rng(0).permutation(len(labels))
    one_per_level = [order[np.unique(column, return_index=True)[1]] for column in labels[order].T]
    rows = np.unique(np.concatenate([order[:_MAX_EXAMPLES], *one_per_level]))
    inputs, labels = np.asarray(inputs[rows]), labels[rows]
    slots = model.encode_stored(inputs)
    if KINDS[model.spec.kind].accepts_text:
        slots = tie_level_slots(model, slots, labels, inputs)
    donors = secret_generator(inputs).permuted(np.indices(labels.shape)[0], axis=0)
    shuffled = swap_slots(_by_slot(model, donors), slots)
    return SlotExamples(shuffled.numpy(), np.take_along_axis(labels, donors, 0))


def _by_slot(model: SlotNetwork, by_factor: np.ndarray) -> Tensor:
    """Reorders (rows, factors) columns. Without labels, a factor may have ended up in any slot."""
    slot_of_factor = getattr(model.f, "slot_of", torch.arange(model.spec.slots))
    return torch.from_numpy(by_factor)[:, slot_of_factor.argsort()]


def tie_level_slots(
    model: SlotNetwork, slots: Tensor, labels: np.ndarray, inputs: np.ndarray | None
) -> Tensor:
    """The slots, tied within each level and optimised for h, because a word has one spelling."""
    slot_labels, embeddings = _by_slot(model, labels).T, []
    for slot, levels in enumerate(slot_labels):
        membership = one_hot(levels).float()
        counts = membership.sum(0).clamp(min=1)
        embeddings.append(nn.Parameter(membership.T @ slots[:, slot] / counts[:, None]))

    def tied_slots() -> Tensor:
        pairs = zip(embeddings, slot_labels, strict=True)
        return torch.stack([embedding[levels] for embedding, levels in pairs], 1)

    if inputs is not None and model.h is not None:
        optimizer, scaled = AdamW(embeddings, weight_decay=0.0), model.preprocess(inputs)
        for _ in range(_SLOT_STEPS):
            for embedding in embeddings:
                embedding.grad = None
            with torch.enable_grad():
                model.h.error(tied_slots(), scaled).mean().backward()
            optimizer.step(_SLOT_LEARNING_RATE)
    return tied_slots().detach()


class DecoderSampler:
    """Decodes slots that come from different rows."""

    def __init__(self, model: SlotNetwork, examples: SlotExamples) -> None:
        self._model, self._decoder = model, model.h
        self._is_text = KINDS[model.spec.kind].accepts_text
        self._slots, self._labels = torch.tensor(examples.slots), examples.labels

    def can_draw(self, combination: np.ndarray) -> bool:
        """Whether every level of the combination has a slot."""
        return bool((self._labels == combination).any(0).all())

    def __call__(self, combination: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw (count, *input shape) rows of the combination, in the input's original units."""
        slots = self._draw_slots(combination, count, rng)
        return self._unscale(torch.cat(list(map(self._decoder, slots.split(_BATCH_SIZE)))))

    def change(
        self, rows: np.ndarray, source: np.ndarray, target: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Swap those slots of (rows, *input shape) in which the two combinations differ."""
        if self._is_text:
            return self(target, len(rows), rng)
        model, changed = self._model, []
        is_swapped = _by_slot(model, (source != target)[None])
        for batch in blocks(rows, _BATCH_SIZE):
            inputs, drawn = model.preprocess(batch), self._draw_slots(target, len(batch), rng)
            # `recombine` swaps within a batch, so the drawn rows follow the given ones.
            slots = torch.cat([model.g(inputs), drawn])
            inputs = torch.cat([inputs, self._decoder(drawn)])
            donors = torch.arange(len(slots))[:, None] % len(batch) + len(batch) * is_swapped
            changed.append(self._decoder.recombine(inputs, slots, donors)[: len(batch)])
        return self._unscale(torch.cat(changed))

    def _draw_slots(self, combination: np.ndarray, count: int, rng: np.random.Generator) -> Tensor:
        """(count, slots, slot size), each of which has its factor's level."""
        matches = self._labels == combination
        donors = np.stack([rng.choice(np.flatnonzero(mask), count) for mask in matches.T], 1)
        return swap_slots(_by_slot(self._model, donors), self._slots)

    def _unscale(self, decoded: Tensor) -> np.ndarray:
        scaler = self._model.scaler
        if KINDS[self._model.spec.kind].full_scale:
            decoded = decoded.clamp(0, 1)
        return (decoded * scaler.scale + scaler.offset).numpy()
