"""Files that format version 1 wrote. Never regenerate them: every release must open them as is."""

from pathlib import Path

import pandas as pd
import pytest

import recombo
from recombo.config.params import load_settings
from recombo.data.parquet import read_samples

FIXTURES = Path(__file__).parent / "fixtures/format-1"


@pytest.mark.parametrize("kind", ["table", "image", "audio", "text"])
def test_a_stored_model_still_gives_its_answers(kind):
    folder = FIXTURES / kind
    (raw,) = folder.glob("input.*")
    found = recombo.load(folder / "model").predict(raw).drop(columns="id")
    labels = {name: str for name in found if name.endswith("_pred")}
    expected = pd.read_csv(folder / "expected.csv", dtype=labels)
    pd.testing.assert_frame_equal(found, expected, atol=2e-3, check_dtype=False)


def test_a_stored_split_opens_whole():
    samples = read_samples(FIXTURES / "table/test_unseen.parquet")
    raw = pd.read_csv(FIXTURES / "table/input.csv")
    assert samples.inputs == pytest.approx(raw.filter(like="x").to_numpy())
    assert (
        list(map(samples.schema.names_of, samples.labels))
        == raw[["shape", "color"]].values.tolist()
    )


def test_stored_settings_keep_their_values():
    settings = load_settings(FIXTURES / "table/params.yaml")
    assert (settings.data.factors, settings.search.steps) == (["shape", "color"], 2)
