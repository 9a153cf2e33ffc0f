import pytest

import recombo
from gestures import FACTORS, features, gesture_rows, training_rows


def _fitted(**parameters):
    rows = training_rows()
    settings = {"train.steps": 60, "model.hidden": 32}
    classifier = recombo.Classifier("mixed_effects", settings=settings, **parameters)
    return classifier.fit(features(rows), rows[FACTORS])


@pytest.fixture(scope="session")
def both_scored():
    return _fitted()


@pytest.fixture(scope="session")
def subject_known():
    return _fitted(known="subject")


@pytest.fixture(scope="session")
def subject_nuisance():
    return _fitted(nuisance=["subject"])


@pytest.fixture(scope="session")
def same_day():
    return gesture_rows(day=0, rows_each=20, seed=1)


@pytest.fixture(scope="session")
def next_day():
    return gesture_rows(day=1, rows_each=20, seed=2)
