"""h draws a combination, from slots that each come from a row with the level that is wanted."""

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

_KEPT_BYTES, _KEPT_ROWS, _CHUNK_ROWS = 1 << 21, (64, 1000), 64
# A row is so many times as likely to be painted over for each level that it has right.
_LIKENESS = 30.0
_SEARCH_STEPS, _SEARCH_RATE = 40, 0.02


def examples_of(rows: Samples) -> Result:
    """Some training rows as they are, among them one of each level."""
    order = np.random.default_rng(0).permutation(len(rows))
    count = np.clip(_KEPT_BYTES // math.prod(rows.schema.input.shape), *_KEPT_ROWS)
    firsts = [order[np.unique(own, return_index=True)[1]] for own in rows.labels[order].T]
    kept = rows.take(np.unique(np.concatenate([order[:count], *firsts])))
    return Result({"examples": np.asarray(kept.inputs), "labels": kept.labels})


class Painter:
    """Without examples it paints from the model's memory, and rows lack what h cannot draw."""

    def __init__(self, model: SlotModel, examples: Result | None) -> None:
        self._model, self._examples = model, examples.arrays["examples"] if examples else None
        self._slot_of = getattr(model.f, "slot_of", torch.arange(model.spec.slots))
        if examples:
            chunks = blocks(self._examples, _CHUNK_ROWS)
            self._slots = torch.cat([model.g(model.scaled(chunk)) for chunk in chunks])
            self._labels = examples.arrays["labels"]
        else:
            self._slots, self._labels = model.memory, model.answer(model.memory)[0].numpy()
        if KINDS[model.spec.kind].is_written:
            # A word has one spelling, and what h leaves of another word would only misspell it.
            self._slots, self._examples = self._slots_of_levels(), None

    def _slots_of_levels(self) -> Tensor:
        """Rows of one level share a slot, which is searched for so that h spells them all."""
        model, labels = self._model, torch.from_numpy(self._labels)[:, self._slot_of.argsort()]
        members = [one_hot(own).float() for own in labels.T]
        means = [
            nn.Parameter(own.T @ self._slots[:, k] / own.sum(0).clamp(min=1)[:, None])
            for k, own in enumerate(members)
        ]

        def shared() -> Tensor:
            return torch.stack([own[labels[:, k]] for k, own in enumerate(means)], 1)

        if self._examples is not None and model.h is not None:
            inputs = model.scaled(self._examples)
            optimizer = AdamW(means, 0.0)
            for _ in range(_SEARCH_STEPS):
                for own in means:
                    own.grad = None
                with torch.enable_grad():
                    model.h.error(shared(), inputs).mean().backward()
                optimizer.step(_SEARCH_RATE)
        return shared().detach()

    def knows(self, combination: np.ndarray) -> np.ndarray:
        """For each factor, whether some row has its level."""
        return np.asarray((self._labels == combination).any(0))

    def __call__(
        self, combination: np.ndarray, count: int, random: np.random.Generator
    ) -> np.ndarray:
        is_right = self._labels == combination
        chances = _LIKENESS ** is_right.sum(1)
        bases = random.choice(len(chances), count, p=chances / chances.sum())
        donors = np.stack([random.choice(np.flatnonzero(own), count) for own in is_right.T], 1)
        # A row keeps the slots that it has right, unless that would only copy it.
        is_kept = is_right[bases] & ~is_right[bases].all(1, keepdims=True)
        rows = np.repeat(bases[:, None], 1 + len(combination), 1)
        rows[:, 1 + self._slot_of.numpy()] = np.where(is_kept, bases[:, None], donors)
        scaler = self._model.scaler
        painted = (self._painted(torch.from_numpy(own)) for own in blocks(rows, _CHUNK_ROWS))
        return np.concatenate([(own * scaler.scale + scaler.offset).numpy() for own in painted])

    def _painted(self, rows: Tensor) -> Tensor:
        """`rows` has the example to paint over, and then the one that gives each slot."""
        model, slots = self._model, torch.arange(rows.shape[1] - 1)
        assert model.h is not None
        if self._examples is None:
            return torch.as_tensor(model.h(self._slots[rows[:, 1:], slots]))
        batch = rows.T.flatten()
        donors = torch.arange(len(batch))[:, None] % len(rows) + len(rows) * (1 + slots)
        inputs = model.scaled(self._examples[batch.numpy()])
        return model.h.recombine(inputs, self._slots[batch], donors)[: len(rows)].clamp(0, 1)
