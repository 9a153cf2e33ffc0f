"""Files that earlier releases wrote. Never regenerate them: every release must open them as is."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
from ruamel.yaml import YAML

import recombo
from recombo.core.params import flatten_params, load_settings
from recombo.data.kinds.text import decode
from recombo.data.parquet import read_samples
from recombo.data.readers.media import read_pairs

FIXTURES = Path(__file__).parent / "fixtures/format-1"


@pytest.mark.parametrize(
    "name",
    [
        *(f"format-1/{kind}" for kind in ("table", "image", "audio", "text")),
        *(f"format-2/{kind}" for kind in ("sequence", "unlabelled", "study")),
        *(f"format-3/{kind}" for kind in ("table", "wide", "large")),
        *(f"format-4/{kind}" for kind in ("table", "large", "image", "finetuned", "outcome")),
    ],
)
def test_a_stored_model_still_gives_its_answers(name):
    folder = FIXTURES.parent / name
    (raw,) = folder.glob("input.*")
    found = recombo.load(folder / "model").predict(raw).drop(columns="id")
    labels = dict.fromkeys(found.select_dtypes(exclude=["number", "bool"]), str)
    expected = pd.read_csv(folder / "expected.csv", dtype=labels)
    pd.testing.assert_frame_equal(found, expected, atol=2e-3, check_dtype=False)


@pytest.mark.parametrize(("name", "shape"), [("table", (5, 6)), ("image", (5, 6, 6, 3))])
def test_a_stored_model_still_imagines(name, shape):
    model = recombo.load(FIXTURES.parent / "format-4" / name / "model")
    levels = {factor: names[1] for factor, names in model.factors.items()}
    rows = model.imagine(levels, 5)
    found = model.predict(rows)[[f"{factor}_pred" for factor in levels]]
    assert rows.shape == shape and list(found.mode().iloc[0]) == list(levels.values())


def test_a_pickled_regressor_still_gives_its_answers():
    folder = FIXTURES.parent / "format-4/outcome"
    regressor = pickle.loads((folder / "regressor.pickle").read_bytes())
    expected, rows = pd.read_csv(folder / "expected.csv"), pd.read_csv(folder / "input.csv")
    assert regressor.predict(rows) == pytest.approx(expected["yield_pred"], abs=2e-3)
    limits = expected[["yield_low", "yield_high"]].to_numpy()
    assert regressor.predict_interval(rows) == pytest.approx(limits, abs=2e-3)
    assert len(regressor.suggest(10).merge(rows)) == len(rows)
    assert repr(regressor).startswith("Regressor(folds=3, method='joined')")


@pytest.mark.parametrize("version", [3, 4])
def test_a_pickled_classifier_still_gives_its_answers(version):
    folder = FIXTURES.parent / f"format-{version}/table"
    classifier = pickle.loads((folder / "classifier.pickle").read_bytes())
    expected = pd.read_csv(folder / "expected.csv")
    rows = pd.read_csv(folder / "input.csv")
    assert (classifier.predict(rows) == expected[["shape_pred", "color_pred"]].to_numpy()).all()
    confidence = classifier.model_.predict(rows)["confidence"]
    assert confidence.to_numpy() == pytest.approx(expected["confidence"], abs=2e-3)


def test_a_stored_split_opens_whole():
    samples = read_samples(FIXTURES / "table/test_unseen.parquet")
    raw = pd.read_csv(FIXTURES / "table/input.csv")
    assert samples.inputs == pytest.approx(raw.filter(like="x").to_numpy())
    assert (
        list(map(samples.schema.names_of, samples.labels))
        == raw[["shape", "color"]].values.tolist()
    )


def test_a_stored_split_of_sequences_opens_whole():
    samples = read_samples(FIXTURES.parent / "format-2/sequence/test_unseen.parquet")
    pairs = read_pairs(FIXTURES.parent / "format-2/sequence/input.txt")
    assert decode(samples.inputs, samples.schema.input) == [pair.text for pair in pairs]
    assert list(samples.targets) == [pair.target for pair in pairs]


def test_a_stored_pipeline_still_finds_its_settings():
    params = load_settings(FIXTURES / "table/params.yaml").to_params()
    for stage in YAML(typ="safe").load(FIXTURES / "pipeline.yaml")["stages"].values():
        assert set(stage["params"]) <= {*params, *flatten_params(params)}


def test_stored_settings_keep_their_values():
    settings = load_settings(FIXTURES / "table/params.yaml")
    assert (settings.data.factors, settings.search.steps) == (["shape", "color"], 2)
