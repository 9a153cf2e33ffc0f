"""The features that all methods share."""

import numpy as np
import pytest

from recombo.core.params import settings_from
from recombo.core.results import read_result, write_result
from recombo.data.projection import COMPONENTS, Projection, View, views_of
from recombo.data.schema import InputSpec
from recombo.experiment.view_choice import choose_view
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
    assert wild.tolist() == wilder.tolist() and 5 < wild[0] < 20


def test_wide_rows_keep_their_principal_components():
    random = np.random.default_rng(1)
    wide = ROWS @ random.normal(size=(3, 700)) + 0.1 * random.normal(size=(600, 700))
    features = Projection.fit(View(), wide, True)(wide)
    assert features.shape == (600, COMPONENTS)
    explained = features[:, :3] @ np.linalg.lstsq(features[:, :3], ROWS - ROWS.mean(0))[0]
    np.testing.assert_allclose(explained, ROWS - ROWS.mean(0), atol=0.1)


def test_a_stored_projection_gives_each_row_the_same_features_in_any_batch(tmp_path):
    projection = Projection.fit(View(("2", "4"), True), ROWS, False)
    write_result(tmp_path / "projection", projection.stored())
    loaded = Projection.from_stored(read_result(tmp_path / "projection"))
    assert repr(loaded) == repr(projection) != repr(Projection.fit(loaded.view, ROWS[1:], False))
    np.testing.assert_allclose(loaded(ROWS[5:6]), projection(ROWS)[5:6], atol=1e-6)
    assert loaded(ROWS[:0]).shape == (0, 3)


def test_the_raw_input_is_always_among_the_views():
    views = views_of(InputSpec("image", (3, 8, 8)), ["1", "2", "3"])
    assert [view.layers for view in views] == [("1", "2", "3"), ("1", "2"), ("2", "3"), ()]


@pytest.mark.parametrize("telling", [("2", "3"), ()], ids=["two layers", "the raw input"])
def test_validation_chooses_the_view_that_tells_the_factors(telling):
    def source(rows, view):
        noise = np.random.default_rng(0).normal(size=rows.inputs.shape)
        return rows.inputs if view == View(telling) else noise

    settings = settings_from({"data.path": "rows.csv", "data.factors": "a,b", "methods.folds": 3})
    projection, tried = choose_view(settings, additive_samples(), ["1", "2", "3"], source, 0)
    assert projection.view == View(telling) and len(tried) == 5
