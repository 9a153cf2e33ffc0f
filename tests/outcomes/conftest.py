import pytest

import recombo
from reactions import FACTORS, reactions
from recombo.methods.outcomes import gaussian_process, network


@pytest.fixture(scope="session")
def regressor():
    """Fitted on the first 70 of the 120 reactions."""
    rows = reactions()[:70]
    return recombo.Regressor(bounds={"yield": [0, 100]}, folds=3).fit(rows[FACTORS], rows["yield"])


@pytest.fixture
def few_steps(monkeypatch):
    """For the tests that do not look at accuracy."""
    monkeypatch.setattr(gaussian_process, "_STEPS", 3)
    monkeypatch.setattr(network, "_MIN_STEPS", 3)
