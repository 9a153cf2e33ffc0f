"""Predicts the levels of a user's batch, with the notes that concern the batch as a whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from warnings import warn

import numpy as np

from recombo.bundle import CONFORMAL_PART, Bundle
from recombo.core.errors import RecomboError
from recombo.data.possible import Possible
from recombo.decision.distribution import Prediction
from recombo.decision.known import is_seen_combination
from recombo.decision.prediction_sets import KINDS, MAX_SET_SIZE, Conformal
from recombo.decision.unseen_share import estimate_share
from recombo.models.targets import TARGETS
from recombo.serving.assumptions import why_not_validated
from recombo.serving.batch import Batch
from recombo.serving.inference import Inference

# The share of unseen rows is estimated from so many rows at most.
_SHARE_ROWS = 5000


@dataclass(frozen=True)
class BatchPredictor:
    """Predicts one batch, a chunk at a time, under what the user says about it."""

    bundle: Bundle
    inference: Inference
    batch: Batch
    # It includes the seen combinations.
    possible: Possible | None = None

    def resolve_share(self, unseen_share: float | str) -> float:
        """The share to predict with. It says what `auto` found, and warns of drift."""
        batch = self.batch.without_blanks()
        if self.inference.has_drifted(batch):
            warn(
                "These rows have drifted as a whole: few are close to any combination of training, "
                "as on a new day or with a new device. Seen combinations may be taken for unseen "
                "ones, and the confidence is too high. Use `adapt` on them, or train with "
                "data.session.",
                stacklevel=4,
            )
        if not isinstance(unseen_share, str):
            return unseen_share
        probabilities = [
            self.inference.distribution(chunk, self.possible).hole_probabilities()
            for chunk in batch.sample(_SHARE_ROWS).chunks()
        ]
        share = estimate_share(np.concatenate([[], *probabilities]))
        warn(
            f"unseen_share: about {share:.1%} of these rows seem to be of combinations that "
            "training lacked, and the predictions assume so.",
            stacklevel=4,
        )
        return share

    def predictions(self, share: float) -> Iterator[Prediction]:
        for chunk in self.batch.chunks():
            yield (
                self.inference.distribution(chunk, self.possible).with_unseen_share(share).predict()
            )

    def likeliest_combinations(self) -> np.ndarray:
        """(rows, all factors): the given levels, and the likeliest ones of the other factors."""
        factor_count = len(self.inference.grid.levels)
        parts = [
            self.inference.distribution(chunk, self.possible).most_probable(factor_count)
            for chunk in self.batch.chunks()
        ]
        labels, known = np.concatenate(parts), self.batch.known
        return labels if known is None else np.where(known >= 0, known, labels)

    def columns(self, share: float, coverage: float | None) -> Iterator[dict[str, Any]]:
        bundle, grid, schema = self.bundle, self.inference.grid, self.bundle.schema.scored
        conformal = None if coverage is None else self._conformal(coverage)
        prior = self.inference.hole_prior
        target, is_cut = TARGETS[bundle.plan.model.target], False
        for chunk in self.batch.chunks():
            evidence = self.inference.evidence(chunk, self.possible)
            prediction = prior.apply(evidence, self.possible).with_unseen_share(share).predict()
            columns = target.columns(schema, prediction.levels, prediction.level_probabilities)
            columns["seen_combination"] = is_seen_combination(prediction.levels, grid, chunk.known)
            if bundle.calibration:
                columns["confidence"] = prediction.confidence
            if conformal and coverage:
                known = self.inference.known(chunk)
                sets = conformal.sets(
                    prior.apply(evidence), known, coverage, prediction.levels, self.possible
                )
                columns["prediction_set"] = [[tuple(schema.names_of(c)) for c in s] for s in sets]
                is_cut |= not grid.is_enumerated and max(map(len, sets)) >= MAX_SET_SIZE
            yield columns
        if is_cut:
            warn(
                f"Some prediction sets are cut to their {MAX_SET_SIZE:,} likeliest combinations, "
                "and so cover less than was asked for.",
                stacklevel=4,
            )

    def _conformal(self, coverage: float) -> Conformal:
        stored = self.bundle.parts.get(CONFORMAL_PART)
        if stored is None or not stored.arrays:
            raise RecomboError(
                f"This model has no prediction sets, because {why_not_validated(self.bundle)}."
            )
        conformal, grid = Conformal(stored.arrays), self.inference.grid
        thresholds = conformal.thresholds(coverage, grid, self.inference.known(self.batch))
        for kind, is_unbounded in zip(KINDS, np.isinf(thresholds).any(0), strict=True):
            if is_unbounded and (kind == "seen" or grid.scored.hole_count):
                warn(
                    f"Validation had too few rows of {kind} combinations for a coverage of "
                    f"{coverage:g}, so none of those is ruled out.",
                    stacklevel=5,
                )
        return conformal
