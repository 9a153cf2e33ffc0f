"""A stored model's chances for rows as its networks read them."""

import numpy as np

from recombo.methods.adaptation import Adaptation
from recombo.methods.grid import Answer
from recombo.serving.bundle import Bundle


class Answerer:
    def __init__(self, bundle: Bundle, device: str = "cpu", precision: str = "fp32") -> None:
        self.committee, self._calibration = bundle.committee(device, precision), bundle.answering
        stored = bundle.parts.get("adaptation")
        self._adaptation = Adaptation.from_stored(stored) if stored else None

    def unadapted(self, rows: np.ndarray) -> np.ndarray:
        """The log chance of each combination."""
        return self._calibration.log_chances(self.committee.scores(rows), self.committee.grid)

    def __call__(self, rows: np.ndarray) -> Answer:
        found = self.unadapted(rows)
        if self._adaptation and self._adaptation.is_active:
            whitened = self.committee.features(rows) @ self._adaptation.basis
            found = self._adaptation.applied(found, whitened)
        return self.committee.grid.answer(found)
