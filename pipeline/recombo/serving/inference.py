"""A stored model's probabilities, for rows as its networks read them."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from recombo.bundle import EMPTY_CELLS_PART, Bundle
from recombo.data.possible import Possible
from recombo.decision.distribution import Distribution
from recombo.decision.known import NEW_LEVEL, NOT_GIVEN
from recombo.monitoring.adaptation import Adaptation
from recombo.monitoring.drift import MIN_DRIFT_ROWS, DriftDetector
from recombo.monitoring.empty_cells import EmptyCells
from recombo.monitoring.new_levels import NewLevelConfig, NewLevels
from recombo.monitoring.sessions import SessionMixture, load_sessions
from recombo.serving.batch import Batch

_MAX_DRIFT_ROWS = 2000


class Inference:
    """The ensemble and its calibration, then any adaptation, and then the given levels.

    Its methods take a `Batch` that is in memory. If the model has a fine-tuned encoder, the batch
    must hold its features.
    """

    def __init__(self, bundle: Bundle, device: str = "cpu", precision: str = "fp32") -> None:
        self.ensemble = bundle.ensemble(device, precision)
        self.grid = grid = self.ensemble.grid
        self._calibration = bundle.calibration_or_identity
        self.hole_prior = bundle.hole_prior()
        parts, self._bundle = bundle.parts, bundle
        self._adaptation = self._new_levels = self._sessions = self.drift = None
        if "adaptation" not in parts:
            return
        self._adaptation = model = Adaptation.from_stored(parts["adaptation"])
        if grid.nuisance:
            config = parts["new_levels"].notes if "new_levels" in parts else {}
            self._new_levels = NewLevels(model, grid, NewLevelConfig(**config))
        if sessions := load_sessions(parts.get("sessions")):
            self._sessions = SessionMixture(model, grid, sessions)
        if "drift" in parts:
            self.drift = DriftDetector(model, grid, parts["drift"])

    @cached_property
    def empty_cells(self) -> EmptyCells | None:
        bundle = self._bundle
        if EMPTY_CELLS_PART not in bundle.parts or bundle.projection is None:
            return None
        fit = bundle.fits["mixed_effects"].result
        return EmptyCells(bundle.parts[EMPTY_CELLS_PART], fit, bundle.projection, self.grid)

    def unadapted(self, batch: Batch, possible: Possible | None = None) -> Distribution:
        scores = self.ensemble.scores(batch.inputs, batch.finetuned)
        return self._calibration.distribution(scores, self.grid, batch.known, possible)

    def evidence(self, batch: Batch, possible: Possible | None = None) -> Distribution:
        """The probabilities if half of the rows are of holes, and all holes are equally likely.

        `possible` only extends the shortlist of a large grid.
        """
        if not (self.empty_cells and batch.is_incomplete is not None and batch.is_incomplete.any()):
            return self._evidence_of_whole_rows(batch, possible)

        def of_imputed(rows: np.ndarray) -> Distribution:
            projection = self._bundle.projection if self._bundle.reads_features else None
            imputed = replace(batch, rows=projection(rows) if projection else rows)
            return self._evidence_of_whole_rows(imputed, possible)

        return self.empty_cells.distribution(np.asarray(batch.unprojected), of_imputed)

    def _evidence_of_whole_rows(self, batch: Batch, possible: Possible | None) -> Distribution:
        distribution = self.unadapted(batch, possible)
        model = self._adaptation
        if model and (model.is_active or self._new_levels or self._sessions):
            whitened, known = self.whiten(batch), self.known(batch)
            values = model.adapt_log_probabilities(distribution.log_probabilities, whitened)
            if self._new_levels:
                values = self._new_levels.apply(values, whitened, known)
            if self._sessions:
                values, _ = self._sessions.apply(values, whitened, known)
            distribution = Distribution.enumerated(self.grid, values)
        if batch.is_blank is not None and batch.is_blank.any():
            distribution = distribution.without_evidence(batch.is_blank)
        return distribution.given(batch.known)

    def distribution(self, batch: Batch, possible: Possible | None = None) -> Distribution:
        """`evidence`, with the holes weighted by `possible` or by their plausibility."""
        return self.hole_prior.apply(self.evidence(batch, possible), possible)

    def has_drifted(self, batch: Batch) -> bool:
        """Whether most rows are unlike those of training, and unlike any adapted session."""
        batch = batch.whole_rows()
        if self.drift is None or len(batch.inputs) < MIN_DRIFT_ROWS:
            return False
        batch = batch.sample(_MAX_DRIFT_ROWS)
        whitened, known = self.whiten(batch), self.known(batch)
        is_tested = (known != NEW_LEVEL).all(1)
        if self._sessions:
            placeholder = np.zeros((len(known), len(self.grid.combinations)))
            is_tested &= self._sessions.apply(placeholder, whitened, known)[1] < 0.5
        is_majority = 2 * is_tested.sum() > len(known)
        return is_majority and self.drift.has_drifted(whitened[is_tested], known[is_tested])

    def whiten(self, batch: Batch) -> np.ndarray:
        """The rows in the basis of the model's `Adaptation`."""
        assert self._adaptation is not None
        return np.asarray(self.ensemble.features(np.asarray(batch.inputs)) @ self._adaptation.basis)

    def known(self, batch: Batch) -> np.ndarray:
        if batch.known is not None:
            return batch.known
        return np.full((len(batch.inputs), len(self.grid.levels)), NOT_GIVEN)
