"""Predicts the levels of a user's batch, with the notes that concern the batch as a whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from warnings import warn

import numpy as np

from recombo.bundle import CONFORMAL_PART, Bundle
from recombo.core.errors import RecomboError
from recombo.data.possible import Possible
from recombo.decision.distribution import Distribution, Prediction
from recombo.decision.known import is_seen_combination
from recombo.decision.prediction_sets import KINDS, MAX_SET_SIZE, Conformal
from recombo.decision.unseen_share import CALIBRATED_SHARE, cautious_share, estimate_share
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
    # A number, or AUTO to estimate it from the batch.
    unseen_share: float | str = CALIBRATED_SHARE

    @cached_property
    def has_drifted(self) -> bool:
        return self.inference.has_drifted(self.batch)

    @cached_property
    def _sample_evidence(self) -> list[tuple[Batch, Distribution]]:
        chunks = self.batch.sample(_SHARE_ROWS).chunks()
        return [(chunk, self.inference.evidence(chunk, self.possible)) for chunk in chunks]

    def _evidence(self) -> Iterable[tuple[Batch, Distribution]]:
        """Each chunk with its evidence. A small batch is scored once, for the share too."""
        if len(self.batch.inputs) <= _SHARE_ROWS:
            return self._sample_evidence
        return ((c, self.inference.evidence(c, self.possible)) for c in self.batch.chunks())

    @cached_property
    def estimated_share(self) -> float:
        """It stays at one half after drift, and without a gate, since either would mislead it."""
        if self.has_drifted or self.bundle.calibration_or_identity.gate is None:
            return CALIBRATED_SHARE
        parts = []
        for chunk, evidence in self._sample_evidence:
            holes = self.inference.hole_prior.apply(evidence, self.possible).hole_probabilities()
            parts.append(holes if chunk.is_blank is None else holes[~chunk.is_blank])
        share = estimate_share(np.concatenate(parts))
        # Without a test for drift, rows that are far from every seen combination may have drifted.
        return share if self.inference.drift else min(share, CALIBRATED_SHARE)

    def _decide(self, evidence: Distribution) -> Prediction:
        share = self.unseen_share
        share = cautious_share(self.estimated_share) if isinstance(share, str) else share
        distribution = self.inference.hole_prior.apply(evidence, self.possible)
        return distribution.with_unseen_share(share).predict()

    def predictions(self) -> Iterator[Prediction]:
        return (self._decide(evidence) for _, evidence in self._evidence())

    def likeliest_combinations(self) -> np.ndarray:
        """(rows, all factors): the given levels, and the likeliest ones of the other factors."""
        factor_count = len(self.inference.grid.levels)
        parts = [
            self.inference.distribution(chunk, self.possible).most_probable(factor_count)
            for chunk in self.batch.chunks()
        ]
        labels, known = np.concatenate(parts), self.batch.known
        return labels if known is None else np.where(known >= 0, known, labels)

    def columns(self, coverage: float | None) -> Iterator[dict[str, Any]]:
        bundle, grid, schema = self.bundle, self.inference.grid, self.bundle.schema.scored
        conformal = None if coverage is None else self._conformal(coverage)
        prior = self.inference.hole_prior
        target, is_cut = TARGETS[bundle.plan.model.target], False
        for chunk, evidence in self._evidence():
            prediction = self._decide(evidence)
            columns = target.columns(schema, prediction.levels, prediction.level_probabilities)
            columns["seen_combination"] = is_seen_combination(prediction.levels, grid, chunk.known)
            if bundle.calibration:
                columns["confidence"] = prediction.confidence
            if conformal and coverage:
                known = self.inference.known(chunk)
                sets = conformal.sets(
                    prior.apply(evidence),
                    known,
                    coverage,
                    prediction.levels,
                    self.possible,
                    chunk.is_incomplete,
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
