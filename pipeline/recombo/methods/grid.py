"""The combinations that a method scores, and how scores become an answer.

A grid of moderate size is listed, and a row gets a score for each combination. A larger one is
not, and a row gets a score for each level. Either way the scores are blocks of rivals.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_softmax

from recombo.data.grid import is_among
from recombo.data.schema import Schema
from recombo.models.additive import design_of

MOST_LISTED = 2000


@dataclass(frozen=True)
class Answer:
    # The level of each scored factor, and that level's probability.
    found: np.ndarray
    chances: np.ndarray
    # The probability that every one is right.
    confidence: np.ndarray
    # For each factor, the probability of each level.
    marginals: list[np.ndarray]


@dataclass(frozen=True)
class Grid:
    levels: tuple[int, ...]
    trained: np.ndarray
    nuisance: int = 0

    @classmethod
    def of(cls, schema: Schema, trained: np.ndarray) -> "Grid":
        return cls(schema.level_counts, trained, schema.nuisance)

    @property
    def is_listed(self) -> bool:
        return math.prod(self.levels) <= MOST_LISTED

    @property
    def scored(self) -> int:
        return len(self.levels) - self.nuisance

    @cached_property
    def every(self) -> np.ndarray:
        return np.indices(self.levels).reshape(len(self.levels), -1).T

    @cached_property
    def is_seen(self) -> np.ndarray:
        return is_among(self.every, self.trained)

    @cached_property
    def blocks(self) -> list[slice]:
        edges = np.cumsum([0, *([len(self.every)] if self.is_listed else self.levels)]).tolist()
        return list(map(slice, edges[:-1], edges[1:]))

    def from_levels(self, logits: np.ndarray) -> np.ndarray:
        """From a logit for each level. A combination's score is the sum of its levels'."""
        return (design_of(self.every, self.levels) @ logits.T).T if self.is_listed else logits

    def places(self, labels: np.ndarray) -> np.ndarray:
        """Each row's column in each block."""
        if self.is_listed:
            return np.ravel_multi_index(tuple(labels.T), self.levels)[:, None]
        return labels + [block.start for block in self.blocks]

    def normalised(self, scores: np.ndarray) -> np.ndarray:
        return np.hstack([log_softmax(scores[:, block], 1) for block in self.blocks])

    def answer(self, log_chances: np.ndarray) -> Answer:
        """The likeliest combination, with none masked out. A nuisance factor is summed over."""
        chances, levels = np.exp(log_chances.astype(float)), self.levels[: self.scored]
        if self.is_listed:
            joint = chances.reshape(len(chances), math.prod(levels), -1 if len(chances) else 1).sum(
                2
            )
            found = np.stack(np.unravel_index(joint.argmax(1), levels), 1)
            cube, axes = joint.reshape(-1, *levels), range(1, len(levels) + 1)
            marginals = [cube.sum(tuple(set(axes) - {axis})) for axis in axes]
        else:
            marginals = [chances[:, block] for block in self.blocks[: self.scored]]
            found = np.stack([own.argmax(1) for own in marginals], 1)
        rows = np.arange(len(found))
        own = np.stack([m[rows, level] for m, level in zip(marginals, found.T, strict=True)], 1)
        confidence = joint.max(1) if self.is_listed else own.prod(1)
        return Answer(found, own.clip(max=1), confidence.clip(max=1), marginals)
