"""From a batch of rows to a stored model's probabilities and predictions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast
from warnings import warn

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.holes import Possible
from recombo.data.lazy import AnyRows, blocks
from recombo.data.schema import evenly_spaced
from recombo.data.shards import InputShard
from recombo.methods.base import Ensemble, with_all_variants
from recombo.methods.mixed_effects import MixedEffects
from recombo.model.calibration import MAX_SET_SIZE, ROW_KINDS, Conformal
from recombo.model.distribution import (
    AUTO,
    CALIBRATED_SHARE,
    NEW_LEVEL,
    NOT_GIVEN,
    Distribution,
    Prediction,
    cautious_share,
    estimate_share,
    is_seen_combination,
)
from recombo.model.hole_prior import HolePrior
from recombo.model.model import Model
from recombo.model.shifts.drift import MIN_DRIFT_ROWS, DriftDetector
from recombo.model.shifts.empty_cells import EmptyCells
from recombo.model.shifts.new_levels import allow_for_new_levels
from recombo.model.shifts.sessions import SessionMixture
from recombo.training.targets import TARGETS

_CHUNK_ROWS = 1000
_MAX_DRIFT_ROWS = 2000
# The share of unseen rows is estimated from this many rows at most.
_SHARE_ROWS = 5000


@dataclass(frozen=True)
class Batch:
    """Parallel arrays, of which all but `rows` are optional."""

    # An array, lazy rows, or a shard that the worker reads.
    rows: AnyRows | InputShard
    # The fine-tuned encoder's features.
    finetuned: AnyRows | None = None
    # (rows, factors): the given levels. See `model.distribution`.
    known: np.ndarray | None = None
    # (rows,): whether a row holds nothing to predict from.
    is_blank: np.ndarray | None = None
    # (rows,): whether a row of a table has unusual empty cells.
    is_incomplete: np.ndarray | None = None
    # What the projection reads, for those rows, for prompts and for the novelty.
    unprojected: AnyRows | None = None

    @property
    def inputs(self) -> AnyRows:
        return self.rows.read() if isinstance(self.rows, InputShard) else self.rows

    def take(self, indices: np.ndarray | slice) -> "Batch":
        columns = vars(replace(self, rows=self.inputs)).values()
        return Batch(*(None if column is None else column[indices] for column in columns))

    def sample(self, count: int) -> "Batch":
        """Up to this many evenly spaced rows."""
        return self.take(evenly_spaced(len(self.inputs), count))

    def whole_rows(self) -> "Batch":
        """The rows that are neither blank nor incomplete."""
        masks = [mask for mask in (self.is_blank, self.is_incomplete) if mask is not None]
        return self.take(np.flatnonzero(~np.any(masks, 0))) if np.any(masks) else self

    def chunks(self) -> Iterator["Batch"]:
        """Yields the batch in memory, a chunk of rows at a time."""
        columns = vars(replace(self, rows=self.inputs))
        present = {name: column for name, column in columns.items() if column is not None}
        for parts in zip(*map(chunks_of, present.values()), strict=True):
            yield Batch(**dict(zip(present, parts, strict=True)))


def chunks_of(rows: AnyRows) -> Iterator[np.ndarray]:
    return blocks(rows, _CHUNK_ROWS)


class Inference:
    """The ensemble and its calibration, then any adaptation, and then the given levels.

    The methods that give a `Distribution` take a `Batch` that is in memory. If the model has a
    fine-tuned encoder, the batch must hold its features.
    """

    def __init__(self, model: Model, device: str = "cpu", precision: str = "fp32") -> None:
        self.model = model
        self.grid = grid = model.grid
        self._calibration = model.calibration_or_identity
        members = with_all_variants(model.fits, self._calibration.members)
        projection = None if model.is_projected else model.projection
        self.ensemble = Ensemble(members, grid, projection, device, precision)
        self.hole_prior = HolePrior(grid, model.plausibility, self._calibration.gate is not None)
        self._sessions = self.drift = None
        if model.adaptation and model.sessions:
            self._sessions = SessionMixture(model.adaptation, grid, model.sessions)
        if model.adaptation and model.drift is not None:
            self.drift = DriftDetector(model.adaptation, grid, model.drift)

    @cached_property
    def empty_cells(self) -> EmptyCells | None:
        model = self.model
        if model.empty_cells is None or model.projection is None:
            return None
        fit = cast(MixedEffects, model.fits["mixed_effects"])
        return EmptyCells(model.empty_cells, fit, model.projection, self.grid)

    def unadapted(self, batch: Batch, possible: Possible | None = None) -> Distribution:
        scores = self.ensemble.scores(batch.inputs, batch.finetuned, batch.unprojected)
        return self._calibration.distribution(scores, self.grid, batch.known, possible)

    def evidence(self, batch: Batch, possible: Possible | None = None) -> Distribution:
        """The probabilities if half of the rows are of holes, and all holes are equally likely.

        `possible` only extends the shortlist of a large grid.
        """
        if not (self.empty_cells and batch.is_incomplete is not None and batch.is_incomplete.any()):
            return self._evidence_of_whole_rows(batch, possible)

        def of_imputed(rows: np.ndarray) -> Distribution:
            imputed = replace(batch, rows=np.asarray(self.model.network_rows(rows)))
            return self._evidence_of_whole_rows(imputed, possible)

        return self.empty_cells.distribution(np.asarray(batch.unprojected), of_imputed)

    def _evidence_of_whole_rows(self, batch: Batch, possible: Possible | None) -> Distribution:
        distribution = self.unadapted(batch, possible)
        model, grid, config = self.model.adaptation, self.grid, self.model.new_levels
        if model and (model.is_active or grid.nuisance or self._sessions):
            whitened, known = self.whiten(batch), self.known(batch)
            values = model.adapt_log_probabilities(distribution.log_probabilities, whitened)
            values = allow_for_new_levels(model, grid, config, values, whitened, known)
            if self._sessions:
                values, _ = self._sessions.apply(values, whitened, known)
            distribution = Distribution.enumerated(grid, values)
        if batch.is_blank is not None and batch.is_blank.any():
            distribution = distribution.without_evidence(batch.is_blank)
        return distribution.given(batch.known)

    def distribution(self, batch: Batch, possible: Possible | None = None) -> Distribution:
        """`evidence`, with the holes weighted by `possible` or by their plausibility."""
        return self.hole_prior.apply(self.evidence(batch, possible), possible)

    def likeliest_combinations(self, batch: Batch) -> np.ndarray:
        """(rows, all factors): the given levels, and the likeliest ones of the other factors."""
        parts = (self.distribution(chunk, self.model.possible) for chunk in batch.chunks())
        labels = np.concatenate([part.most_probable(len(self.grid.levels)) for part in parts])
        return np.where(self.known(batch) >= 0, self.known(batch), labels)

    def has_drifted(self, batch: Batch) -> bool:
        """Whether most rows are unlike those of training, and unlike any adapted session."""
        batch = batch.whole_rows().sample(_MAX_DRIFT_ROWS)
        if self.drift is None or len(batch.inputs) < MIN_DRIFT_ROWS:
            return False
        whitened, known = self.whiten(batch), self.known(batch)
        is_tested = (known != NEW_LEVEL).all(1)
        if self._sessions:
            placeholder = np.zeros((len(known), len(self.grid.combinations)))
            is_tested &= self._sessions.apply(placeholder, whitened, known)[1] < 0.5
        is_majority = 2 * is_tested.sum() > len(known)
        return is_majority and self.drift.has_drifted(whitened[is_tested], known[is_tested])

    def novelty(self, batch: Batch) -> np.ndarray:
        """(rows,): 1 for a blank row. A model without a detector gives 0 to all the others."""
        detector, projection, rows = self.model.novelty, self.model.projection, batch.unprojected
        values = detector(projection, self.grid, rows) if detector and projection else 0.0
        assert batch.is_blank is not None
        return np.where(batch.is_blank, 1.0, values)

    def whiten(self, batch: Batch) -> np.ndarray:
        """The rows in the basis of the model's `Adaptation`."""
        assert self.model.adaptation is not None
        return self.ensemble.features(np.asarray(batch.inputs)) @ self.model.adaptation.basis

    def known(self, batch: Batch) -> np.ndarray:
        if batch.known is not None:
            return batch.known
        return np.full((len(batch.inputs), len(self.grid.levels)), NOT_GIVEN)


@dataclass(frozen=True)
class BatchPredictor:
    """Predicts one batch, a chunk at a time, under what the user says about it."""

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
        if self.has_drifted or self.inference.model.calibration_or_identity.gate is None:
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

    def outputs(self) -> Iterator[dict[str, Any]]:
        """Yields each chunk's columns, for a model whose output is an image or a sequence."""
        model = self.inference.model
        for chunk in self.batch.chunks():
            (scores,) = self.inference.ensemble.scores(chunk.inputs).values()
            assert scores.confidence is not None
            yield TARGETS[model.target].columns(model.schema, scores.values, scores.confidence)

    def columns(self, coverage: float | None) -> Iterator[dict[str, Any]]:
        """Each chunk's columns of `Predictor.predict`."""
        model, grid = self.inference.model, self.inference.grid
        schema = model.schema.scored
        conformal = None if coverage is None else self._conformal(coverage)
        prior = self.inference.hole_prior
        target, is_cut = TARGETS[model.target], False
        for chunk, evidence in self._evidence():
            prediction = self._decide(evidence)
            columns = target.columns(schema, prediction.levels, prediction.level_probabilities)
            columns["seen_combination"] = is_seen_combination(prediction.levels, grid, chunk.known)
            if model.calibration:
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
            if model.novelty:
                columns["novelty"] = self.inference.novelty(chunk)
            if self.unseen_share == AUTO:
                columns["unseen_share"] = self.estimated_share
            yield columns
        if is_cut:
            warn(
                f"Some prediction sets are cut to their {MAX_SET_SIZE:,} likeliest combinations, "
                "and so cover less than was asked for.",
                stacklevel=4,
            )

    def _conformal(self, coverage: float) -> Conformal:
        model, grid = self.inference.model, self.inference.grid
        if (conformal := model.conformal) is None or not conformal.scores:
            raise RecomboError(
                f"This model has no prediction sets, because {model.why_not_validated}."
            )
        thresholds = conformal.thresholds(coverage, grid, self.inference.known(self.batch))
        for kind, is_unbounded in zip(ROW_KINDS, np.isinf(thresholds).any(0), strict=True):
            if is_unbounded and (kind == "seen" or grid.scored.hole_count):
                warn(
                    f"Validation had too few rows of {kind} combinations for a coverage of "
                    f"{coverage:g}, so none of those is ruled out.",
                    stacklevel=5,
                )
        return conformal
