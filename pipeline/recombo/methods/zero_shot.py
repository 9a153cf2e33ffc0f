"""An image-text encoder's own classifier: each combination's prompt, with no training."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from recombo.data.schema import Schema
from recombo.methods.base import ClassificationMethod, Scorer, TrainingSet, learnt
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores, ScoreTable
from recombo.training.gaussians import design_matrix

ZERO_SHOT = "zero_shot"
# With more prompts than this, each level is encoded with a few random others. A combination's
# vector is then the sum of its levels' shares.
_MAX_PROMPTS = 5000
_PROMPTS_PER_LEVEL = 4


@dataclass(frozen=True)
class ZeroShot(ClassificationMethod):
    """Scores a photo by its product with each prompt's vector, without the text tower."""

    description = "The image-text encoder alone, which compares a photo with each prompt."
    reads = "unprojected"
    is_gated = False

    # The factors that the prompt names.
    factors: tuple[int, ...] = learnt()
    # (combinations of those, features), unless they are too many, and (all levels, features).
    vectors: np.ndarray | None = learnt()
    effects: np.ndarray = learnt()

    def with_prompts(self, schema: Schema, embed: Callable[[list[str]], np.ndarray]) -> Self:
        """`embed` is the text tower."""
        factors = schema.prompted
        counts = [schema.level_counts[factor] for factor in factors]
        if is_complete := math.prod(counts) <= _MAX_PROMPTS:
            levels = np.indices(counts).reshape(len(counts), -1).T
        else:
            numbers, random = np.arange(_PROMPTS_PER_LEVEL * max(counts)), np.random.default_rng(0)
            levels = np.stack([random.permutation(numbers % count) for count in counts], 1)
        combinations = np.zeros((len(levels), len(schema.factors)), np.int64)
        combinations[:, factors] = levels
        vectors = embed([prompt_of(schema, combination) for combination in combinations])
        design = design_matrix(combinations, schema.level_counts)
        gram = (design.T @ design).toarray() + 1e-6 * np.eye(design.shape[1])
        effects = np.linalg.solve(gram, design.T @ vectors).astype(np.float32)
        effects[~np.isin(np.repeat(range(len(schema.factors)), schema.level_counts), factors)] = 0
        return replace(
            self, factors=tuple(factors), vectors=vectors if is_complete else None, effects=effects
        )

    def fit(self, training: TrainingSet, device: str) -> Self:
        return self

    def scorer(self, grid: Grid, device: str, precision: str) -> Scorer:
        def score(rows: np.ndarray) -> Scores:
            # The image's vector is the last of the encoder's layers.
            images = rows[:, -self.effects.shape[1] :].astype(np.float32)
            by_level = grid.from_level_logits(images @ self.effects.T)
            if self.vectors is None:
                return Scores(by_level)
            table = ScoreTable(images @ self.vectors.T, self.factors)
            if grid.is_enumerated:
                return Scores(table.of_holes(grid, grid.combinations[None]))
            return Scores(by_level, distances=table)

        return score


def prompt_of(schema: Schema, combination: np.ndarray) -> str:
    """The prompt with these levels' names, in which an underscore stands for a space."""
    names = dict(zip(schema.factors, schema.names_of(combination), strict=True))
    return re.sub(r"\{([^{}]*)\}", lambda m: names[m[1]].replace("_", " "), schema.prompt or "")
