"""A stored model's probabilities, for rows as its networks read them."""

import numpy as np

from recombo.bundle import Bundle
from recombo.decision.known import NEW_LEVEL, NOT_GIVEN, condition
from recombo.decision.unseen_share import CALIBRATED_SHARE, predict_with_share
from recombo.methods.grid import Prediction
from recombo.monitoring.adaptation import Adaptation
from recombo.monitoring.drift import MIN_DRIFT_ROWS, DriftDetector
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
        parts = bundle.parts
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

    def unadapted_log_probabilities(self, batch: Batch) -> np.ndarray:
        scores = self.ensemble.scores(batch.inputs, batch.finetuned)
        log_probabilities = self._calibration.log_probabilities(scores, self.grid)
        return condition(log_probabilities, self.grid, batch.known)

    def log_probabilities(self, batch: Batch) -> np.ndarray:
        """(rows, columns of the grid), for rows of which half are of holes."""
        values = self.unadapted_log_probabilities(batch)
        model = self._adaptation
        if model and (model.is_active or self._new_levels or self._sessions):
            whitened, known = self.whiten(batch), self.known(batch)
            values = model.adapt_log_probabilities(values, whitened)
            if self._new_levels:
                values = self._new_levels.apply(values, whitened, known)
            if self._sessions:
                values, _ = self._sessions.apply(values, whitened, known)
        if batch.is_blank is not None:
            # A blank row is no evidence, so every combination gets the same probability for it.
            values[batch.is_blank] = self.grid.log_softmax(np.zeros((1, values.shape[1])))
        if self.grid.unordered:
            # Adaptation can give probability to unsorted pairs, so mask them again.
            values = self.grid.log_softmax(values)
        return condition(values, self.grid, batch.known)

    def predict(self, batch: Batch, unseen_share: float = CALIBRATED_SHARE) -> Prediction:
        return predict_with_share(self.log_probabilities(batch), self.grid, unseen_share)

    def has_drifted(self, batch: Batch) -> bool:
        """Whether most rows are unlike those of training, and unlike any adapted session."""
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
