"""What recombo writes, it reads back, with the same values and levels."""

from itertools import product

import anndata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import recombo
from recombo.core.params import settings_from
from recombo.core.text import escape_formula, unescape_formula
from recombo.data.kinds import KINDS
from recombo.data.loading.files import build_dataset, convert_inputs
from recombo.data.loading.in_memory import dataset_from_memory, parse_arguments
from recombo.data.writers import write_imagined, write_predictions
from recombo.report.evaluate import _hole_table
from support import label_names, loaded, write_recordings

Y = pd.DataFrame({"shape": list("aabb"), "color": list("xyxy")})
VALUES = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
FRAME = pd.DataFrame(
    {
        "time": 1.7e9 + np.arange(4),
        "-log10p": VALUES[:, 0],
        "=tiny": 1e-14 * VALUES[:, 1],
        "'@huge": 1e25 * VALUES[:, 2],
        "coat": ["+wax", "matt", "matt", "+wax"],
        "vector": list(np.tile(VALUES, 400)),
    }
)
LEVELS = {"shape": "+drug", "color": "-2"}
TABLE_SUFFIXES = [".csv", ".tsv", ".jsonl", ".parquet"]


def write_and_read(samples, levels, path):
    spec = samples.schema.input
    labels = pd.DataFrame(levels, range(len(samples)))
    write_imagined(KINDS[spec.kind].to_user_format(samples.inputs, spec), labels, path, spec)
    np.testing.assert_allclose(convert_inputs(path, spec).stored, samples.inputs, 1e-6)


@pytest.mark.parametrize("suffix", [*TABLE_SUFFIXES, ".h5ad", ".npz", ".npy"])
def test_a_table_is_read_back_in_every_format(tmp_path, suffix):
    samples = dataset_from_memory(FRAME, Y).samples
    assert samples.inputs.shape == (4, 1206)
    write_and_read(samples, LEVELS, path := tmp_path / f"rows{suffix}")
    if suffix != ".npy":
        assert set(label_names(dataset_from_memory(path, list(Y)).samples)) == {("+drug", "-2")}


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_a_factor_may_have_the_name_of_a_feature(tmp_path, suffix):
    samples = dataset_from_memory(pd.DataFrame(VALUES).add_prefix("y"), Y.to_numpy()).samples
    write_and_read(samples, {"y0": "a", "y1": "x"}, path := tmp_path / f"rows{suffix}")
    assert label_names(dataset_from_memory(path, ["y0_level", "y1_level"]).samples)[0] == ("a", "x")


@pytest.mark.parametrize("matrix", ["X", "layers/counts", "obsm/X_pca", "raw/X"])
def test_an_h5ad_has_the_matrix_that_the_model_reads(tmp_path, matrix):
    data = anndata.AnnData(VALUES, layers={"counts": 2 * VALUES}, obsm={"X_pca": VALUES[:, :2]})
    data.raw = anndata.AnnData(3 * VALUES)
    options = settings_from({"data.features": matrix}).data
    samples = build_dataset(*parse_arguments(data, Y, None, options)).samples
    write_and_read(samples, LEVELS, tmp_path / "rows.h5ad")
    written = anndata.read_h5ad(tmp_path / "rows.h5ad")
    np.testing.assert_equal(written.X, samples.inputs)
    assert list(written.obs["shape"]) == ["+drug"] * 4


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_pictures_and_spectrograms_are_read_back(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    write_and_read(dataset_from_memory(pixels, Y).samples, LEVELS, tmp_path / f"p{suffix}")
    pattern = write_recordings(tmp_path / "sounds", takes=1)["data.pattern"]
    sounds = loaded(tmp_path / "sounds", "low,high", pattern=pattern).samples
    write_and_read(sounds, LEVELS, tmp_path / f"s{suffix}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".csv", ".h5ad", ".npy"])
def test_the_hashed_counts_of_a_text_model_are_read_back(tmp_path, suffix):
    y = pd.DataFrame(list(product(["cat", "dog", "owl"], ["runs", "sleeps", "eats"])) * 4)
    texts = [f"the {animal} {verb} {row}" for row, (animal, verb) in enumerate(y.to_numpy())]
    classifier = recombo.Classifier(
        "additive", encoder="none", folds=2, settings={"train.steps": 2}
    )
    model = classifier.fit(texts, y.add_prefix("y")).model_
    levels = {"y0": "owl", "y1": "eats"}
    write_imagined(
        model.imagine(levels, 3),
        pd.DataFrame(levels, range(3)),
        path := tmp_path / f"rows{suffix}",
        model.stored.schema.input,
    )
    assert model.predict(path)[["y0_pred", "y1_pred"]].to_numpy().tolist() == [["owl", "eats"]] * 3


def test_the_columns_of_holes_csv_have_different_names(tmp_path):
    estimates = {"expected": 0.5, "low": 0.25, "high": 0.75, "collect_rank": 1, "reachable": True}
    holes = {"holes": [{"names": ["200", "yes", "p1"], **estimates}]}
    write_predictions(_hole_table(["low", "low_level", "who"], holes), tmp_path / "holes.csv")
    (row,) = pd.read_csv(tmp_path / "holes.csv").to_dict("records")
    assert row == {"low_level_level": 200, "low_level": "yes", "who": "p1", **estimates}


@given(st.text("'=@+-.1a\t", max_size=5))
def test_an_escaped_cell_is_no_formula_and_is_restored(text):
    escaped = escape_formula(text)
    assert unescape_formula(escaped) == text and not escaped.startswith(
        ("=", "@", "\t", "+a", "-a")
    )
