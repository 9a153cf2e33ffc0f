"""Samples a combination with the decoder h, taking each slot from a row with the right level."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from recombo.core.journal import Result
from recombo.data.kinds import KINDS
from recombo.data.lazy import blocks
from recombo.data.schema import Samples
from recombo.models.optimizer import AdamW
from recombo.models.slot_model import SlotModel

# A model stores as many examples as fit in this budget, within the limits below.
_EXAMPLE_BYTES = 1 << 21
_MIN_EXAMPLES = 64
_MAX_EXAMPLES = 1000
_BATCH_SIZE = 64
# Each matching level makes an example this many times as likely to be the base of a new row.
_MATCH_WEIGHT = 30.0
_SLOT_STEPS = 40
_SLOT_LEARNING_RATE = 0.02


def select_examples(rows: Samples) -> Result:
    """A random subset of the training rows, unchanged, with at least one of every level."""
    order = np.random.default_rng(0).permutation(len(rows))
    row_size = math.prod(rows.schema.input.shape)
    count = np.clip(_EXAMPLE_BYTES // row_size, _MIN_EXAMPLES, _MAX_EXAMPLES)
    one_per_level = [
        order[np.unique(factor_labels, return_index=True)[1]]
        for factor_labels in rows.labels[order].T
    ]
    examples = rows.take(np.unique(np.concatenate([order[:count], *one_per_level])))
    return Result({"examples": np.asarray(examples.inputs), "labels": examples.labels})


class DecoderSampler:
    """Makes new rows by replacing slots of a base example with the slots of donor examples.

    Without `examples` it decodes the slots in the model's memory, so its rows lack any detail that
    h cannot reconstruct.
    """

    def __init__(self, model: SlotModel, examples: Result | None) -> None:
        self._model = model
        self._slot_of_factor = getattr(model.f, "slot_of", torch.arange(model.spec.slots))
        self._inputs = None
        if examples:
            self._inputs = examples.arrays["examples"]
            self._labels = examples.arrays["labels"]
            batches = blocks(self._inputs, _BATCH_SIZE)
            self._slots = torch.cat([model.g(model.preprocess(batch)) for batch in batches])
        else:
            self._labels = model.predict(model.memory)[0].numpy()
            self._slots = model.memory
        if KINDS[model.spec.kind].accepts_text:
            self._slots = self._fit_level_slots()
            # A word has one spelling. Adding a base word's residual would only misspell it.
            self._inputs = None

    def _fit_level_slots(self) -> Tensor:
        """The examples' slots, tied within each level and optimised for reconstruction by h."""
        model = self._model
        slot_labels = torch.from_numpy(self._labels)[:, self._slot_of_factor.argsort()].T
        embeddings = []
        for slot, labels in enumerate(slot_labels):
            membership = one_hot(labels).float()
            counts = membership.sum(0).clamp(min=1)
            embeddings.append(nn.Parameter(membership.T @ self._slots[:, slot] / counts[:, None]))

        def tied_slots() -> Tensor:
            pairs = zip(embeddings, slot_labels, strict=True)
            return torch.stack([embedding[labels] for embedding, labels in pairs], 1)

        if self._inputs is not None and model.h is not None:
            inputs = model.preprocess(self._inputs)
            optimizer = AdamW(embeddings, weight_decay=0.0)
            for _ in range(_SLOT_STEPS):
                for embedding in embeddings:
                    embedding.grad = None
                with torch.enable_grad():
                    model.h.error(tied_slots(), inputs).mean().backward()
                optimizer.step(_SLOT_LEARNING_RATE)
        return tied_slots().detach()

    def can_draw(self, combination: np.ndarray) -> bool:
        """Whether every level of the combination occurs in some example."""
        return bool((self._labels == combination).any(0).all())

    def __call__(self, combination: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw (count, *input shape) rows of the combination, in the input's original units."""
        matches = self._labels == combination
        weights = _MATCH_WEIGHT ** matches.sum(1)
        bases = rng.choice(len(weights), count, p=weights / weights.sum())
        donors = self._draw_donors(combination, count, rng)
        # A base keeps its matching slots, unless all match: the new row would then be a copy.
        keeps_slot = matches[bases] & ~matches[bases].all(1, keepdims=True)
        return self._recombine(bases, np.where(keeps_slot, bases[:, None], donors))

    def change(
        self, rows: np.ndarray, source: np.ndarray, target: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Swap those slots of (rows, *input shape) in which the two combinations differ."""
        if self._inputs is None:
            return self(target, len(rows), rng)
        model, extended = self._model, copy.copy(self)
        slots = [model.g(model.preprocess(batch)) for batch in blocks(rows, _BATCH_SIZE)]
        extended._inputs = np.concatenate([self._inputs, rows])
        extended._slots = torch.cat([self._slots, *slots])
        bases = len(self._inputs) + np.arange(len(rows))
        donors = self._draw_donors(target, len(rows), rng)
        return extended._recombine(bases, np.where(source == target, bases[:, None], donors))

    def _draw_donors(
        self, combination: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """(count, factors) indices of examples that have each factor's level."""
        matches = self._labels == combination
        return np.stack([rng.choice(np.flatnonzero(mask), count) for mask in matches.T], 1)

    def _recombine(self, bases: np.ndarray, donors: np.ndarray) -> np.ndarray:
        """The examples `bases`, with each factor's slot from its column of `donors`."""
        sources = np.repeat(bases[:, None], 1 + donors.shape[1], 1)
        sources[:, 1 + self._slot_of_factor.numpy()] = donors
        scaler = self._model.scaler
        decoded = (self._decode(torch.from_numpy(batch)) for batch in blocks(sources, _BATCH_SIZE))
        return np.concatenate([(batch * scaler.scale + scaler.offset).numpy() for batch in decoded])

    def _decode(self, sources: Tensor) -> Tensor:
        """Decode (rows, 1 + slots) example indices: the base, then the donor of each slot."""
        model = self._model
        assert model.h is not None
        n_rows = len(sources)
        slot_indices = torch.arange(sources.shape[1] - 1)
        if self._inputs is None:
            return torch.as_tensor(model.h(self._slots[sources[:, 1:], slot_indices]))
        # `recombine` swaps within a batch: put the bases first, then the donors slot by slot.
        batch = sources.T.flatten()
        donors = torch.arange(len(batch))[:, None] % n_rows + n_rows * (1 + slot_indices)
        inputs = model.preprocess(self._inputs[batch.numpy()])
        return model.h.recombine(inputs, self._slots[batch], donors)[:n_rows].clamp(0, 1)
