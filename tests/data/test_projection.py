"""The features that all methods share."""

from dataclasses import replace

import numpy as np
import pytest

from recombo.backends.local import InProcessBackend
from recombo.core.files import write_json
from recombo.core.params import settings_from
from recombo.core.serialization import from_bytes, to_bytes
from recombo.data.pretrained.store import DESCRIPTION_FILE, FeatureStore, write_features
from recombo.data.projection import Projection, View, candidate_views
from recombo.data.schema import InputSpec
from recombo.data.study import Study
from recombo.steps.project import choose_features
from support import additive_samples

ROWS = np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32)


@pytest.mark.parametrize("view", [View(), View(is_squashed=True)], ids=str)
def test_a_columns_unit_changes_nothing(view):
    in_grams = ROWS * np.float32([1000, 1, 1e-6])
    features = Projection.fit(view, ROWS, True)(ROWS)
    np.testing.assert_allclose(Projection.fit(view, in_grams, True)(in_grams), features, atol=1e-4)
    np.testing.assert_allclose([features.mean(0), features.std(0)], [[0] * 3, [1] * 3], atol=1e-4)


def test_pixels_keep_their_relative_sizes():
    pixels = ROWS / ROWS.std(0) * np.float32([100, 10, 1])
    sizes = Projection.fit(View(), pixels, False)(pixels).std(0)
    assert sizes / sizes[2] == pytest.approx([100, 10, 1], rel=1e-3)


def test_gaps_constants_and_wild_values_stay_tame():
    rows = np.hstack([ROWS[:, :1], np.full((600, 1), 7), np.full((600, 1), np.nan)])
    projection = Projection.fit(View(), rows, True)
    gap, wild, wilder = projection(np.float32([[np.nan, 7, np.nan], [1e6, 7, 0], [1e30, 7, 0]]))
    assert gap.tolist() == [0, 0, 0]
    # Clipped at 10 deviations, and scaled so that the three columns have a mean variance of 1.
    assert wild.tolist() == wilder.tolist() == pytest.approx([10 * 3**0.5, 0, 0], rel=1e-4)


def test_wide_rows_keep_their_principal_components():
    random = np.random.default_rng(1)
    wide = ROWS @ random.normal(size=(3, 700)) + 0.1 * random.normal(size=(600, 700))
    features = Projection.fit(View(), wide, True)(wide)
    assert features.shape == (600, 256)
    explained = features[:, :3] @ np.linalg.lstsq(features[:, :3], ROWS - ROWS.mean(0))[0]
    np.testing.assert_allclose(explained, ROWS - ROWS.mean(0), atol=0.1)


def test_a_stored_projection_gives_each_row_the_same_features_in_any_batch():
    projection = Projection.fit(View(("2", "4"), True), ROWS, False)
    loaded = from_bytes(to_bytes(projection))
    assert repr(loaded) == repr(projection) != repr(Projection.fit(loaded.view, ROWS[1:], False))
    np.testing.assert_allclose(loaded(ROWS[5:6]), projection(ROWS)[5:6], atol=1e-6)
    assert loaded(ROWS[:0]).shape == (0, 3)


def test_the_raw_input_is_always_among_the_views():
    views = candidate_views(InputSpec("image", (3, 8, 8)), ["1", "2", "3"])
    assert [view.layers for view in views] == [("1", "2", "3"), ("1", "2"), ("2", "3"), ()]


@pytest.mark.parametrize("informative", [("2", "3"), ()], ids=["two layers", "the raw input"])
def test_validation_chooses_the_view_that_predicts_the_factors(tmp_path, informative):
    samples, random = additive_samples(), np.random.default_rng(0)
    # Layer 1 is many columns of noise, which harm every view that includes them.
    widths = {"1": 200, "2": 4, "3": 4}
    layers = {name: random.normal(size=(len(samples), width)) for name, width in widths.items()}
    for factor, name in enumerate(informative):
        layers[name] += 4 * np.eye(4)[samples.labels[:, factor]]
    if informative:
        samples = replace(samples, inputs=random.random(samples.inputs.shape, np.float32))
    names = write_features(tmp_path, samples.ids, [layers])
    write_json(tmp_path / DESCRIPTION_FILE, {"encoder": None, "layers": names})

    settings = settings_from({"data.path": "rows.csv", "data.factors": "a,b", "methods.folds": 3})
    backend = InProcessBackend(Study(tmp_path / "study", settings))
    features, tried = choose_features(settings, samples, FeatureStore(tmp_path), 0, backend)
    assert features.projection.view == View(informative)
    scores = {entry["view"]: (entry["seen"] + entry["unseen"]) / 2 for entry in tried}
    assert len(scores) == 5 and scores[str(View(informative))] > 0.9
    assert scores[str(View(("1", "2")))] < 0.5
