"""Opens a stored model of either kind."""

from pathlib import Path

from recombo.outcomes.bundle import holds_outcomes, load_outcome_bundle
from recombo.serving.outcome_predictor import OutcomePredictor
from recombo.serving.predictor import Predictor


def load_model(folder: Path, reads_paths: bool = True) -> Predictor | OutcomePredictor:
    """Loads a model of any kind. With `reads_paths=False`, it opens no file that inputs name."""
    if holds_outcomes(folder):
        return OutcomePredictor(load_outcome_bundle(folder), reads_paths)
    return Predictor(folder, reads_paths)
