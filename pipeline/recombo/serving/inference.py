"""A stored model's probabilities, for rows as its networks read them."""

import numpy as np

from recombo.bundle import Bundle
from recombo.methods.grid import Prediction
from recombo.monitoring.adaptation import Adaptation


class Inference:
    """The ensemble, then its calibration, and then any adaptation.

    If the model has a fine-tuned encoder, `finetuned` must hold its features of the same rows.
    """

    def __init__(self, bundle: Bundle, device: str = "cpu", precision: str = "fp32") -> None:
        self.ensemble = bundle.ensemble(device, precision)
        self._calibration = bundle.calibration_or_identity
        stored = bundle.parts.get("adaptation")
        self._adaptation = Adaptation.from_stored(stored) if stored else None

    def unadapted_log_probabilities(
        self, rows: np.ndarray, finetuned: np.ndarray | None = None
    ) -> np.ndarray:
        scores = self.ensemble.scores(rows, finetuned)
        return self._calibration.log_probabilities(scores, self.ensemble.grid)

    def log_probabilities(
        self, rows: np.ndarray, finetuned: np.ndarray | None = None
    ) -> np.ndarray:
        """(rows, columns of the grid)."""
        unadapted = self.unadapted_log_probabilities(rows, finetuned)
        if self._adaptation is None or not self._adaptation.is_active:
            return unadapted
        whitened = self.ensemble.features(rows) @ self._adaptation.basis
        return self._adaptation.adapt_log_probabilities(unadapted, whitened)

    def predict(
        self,
        rows: np.ndarray,
        is_blank: np.ndarray | None = None,
        finetuned: np.ndarray | None = None,
    ) -> Prediction:
        """A blank row is no evidence, so every combination gets the same probability for it."""
        log_probabilities = self.log_probabilities(rows, finetuned)
        grid = self.ensemble.grid
        if is_blank is not None:
            log_probabilities[is_blank] = grid.log_softmax(
                np.zeros((1, log_probabilities.shape[1]))
            )
        return grid.predict(log_probabilities)
