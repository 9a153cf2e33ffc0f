"""Rows that are not data are flagged, and values of any magnitude give the same answers."""

import numpy as np
import pandas as pd
import pytest
import soundfile

import recombo
from recombo.data.loading.files import convert_inputs
from recombo.data.loading.in_memory import dataset_from_memory
from support import additive_samples, chord, loaded, refused, write_recordings

ROWS = additive_samples((4, 4), features=5)
IS_TRAINED = ROWS.labels[:, 0] != ROWS.labels[:, 1]
X, Y = pd.DataFrame(ROWS.inputs).add_prefix("x")[IS_TRAINED], ROWS.labels[IS_TRAINED]


def fit(inputs):
    return recombo.Classifier("mixed_effects", folds=2, settings={"train.steps": 2}).fit(inputs, Y)


@pytest.fixture(scope="module")
def model():
    return fit(X).model_


def test_a_blank_row_gets_a_warning_and_no_confidence(model):
    rows = X[:3].copy()
    rows.iloc[1] = np.nan
    with pytest.warns(UserWarning, match=r"1 row\(s\) are blank, such as The table, row 2"):
        predictions, probabilities = model.predict(rows), model.predict_proba(rows)
    assert (
        predictions.confidence.iloc[1] == pytest.approx(1 / 16) and predictions.novelty.iloc[1] == 1
    )
    np.testing.assert_allclose(probabilities.iloc[1], 1 / 4, 1e-5)
    np.testing.assert_allclose(
        predictions.confidence[::2], model.predict(X[:3]).confidence[::2], 1e-5
    )


@pytest.mark.filterwarnings("ignore:.*are blank")
def test_blank_rows_teach_nothing(model):
    blank, holes = np.full((100, 5), np.nan), ROWS.inputs[~IS_TRAINED]
    record = model.adapt(blank).adaptations[-1]
    assert (record["foreign_rows"], record["holes"], record["is_changed"]) == (100, [], False)
    assert record["outcome"] == "All the rows are blank. The model stays as it was."
    alone, mixed = (model.adapt(r).adaptations[-1] for r in (holes, np.vstack([blank, holes])))
    assert len(alone["holes"]) == 4 and mixed["holes"] == alone["holes"]
    assert mixed["foreign_rows"] == 100 + alone["foreign_rows"]


@pytest.mark.filterwarnings("ignore:These rows have drifted")
def test_rows_just_below_the_novelty_threshold_teach_nothing(model):
    holes = np.tile(ROWS.inputs[~IS_TRAINED], (10, 1))
    noisy = holes + np.random.default_rng(0).normal(0, 0.5, holes.shape)
    # Too few for the drift test, which would send them to be adapted as a session.
    unusual = noisy[model.predict(noisy).novelty.between(0.25, 0.5)][:29]
    record = model.adapt(unusual).adaptations[-1]
    assert (record["rows"], record["foreign_rows"], record["is_changed"]) == (29, 0, False)
    assert "more novel" in record["outcome"]


def test_totals_and_units_get_no_prediction_and_are_named(model, tmp_path, typed, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = X[::9].astype(float)
    units = pd.DataFrame([["mg", "-", "%", "cm", ""]], [""], X.columns)
    pd.concat([units, rows, rows.agg(["sum"]).round(4)]).to_csv("new.csv")
    model.save("model")
    printed = " ".join(typed("predict model new.csv -o out.csv").split())
    assert "line 2, which is a second header" in printed
    assert f"line {len(rows) + 3}, which is a total" in printed
    assert len(pd.read_csv("out.csv")) == len(rows)
    with refused("looks like the total"):
        dataset_from_memory(pd.concat([X, X.agg(["sum"])]), np.vstack([Y, [9, 9]]))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("gain", [1e25, 1e37, 1e-25])
def test_the_magnitude_of_a_table_changes_no_prediction(model, gain):
    scaled = fit(gain * X.astype(float)).model_
    found, expected = scaled.predict(gain * X.astype(float)), model.predict(X)
    assert found.y0_pred.equals(expected.y0_pred)
    np.testing.assert_allclose(found.confidence, expected.confidence, atol=0.01)
    imagined = [m.imagine({"y0": 0, "y1": 0}, 200).mean() for m in (scaled, model)]
    np.testing.assert_allclose(imagined[0] / gain, imagined[1], atol=0.1)
    assert scaled.predict(np.full((1, 5), 1e38 if gain < 1 else -3e38)).novelty[0] > 0.5


def test_opposite_channels_are_refused_and_silence_is_blank(tmp_path):
    pattern = write_recordings(tmp_path / "sounds", takes=1)["data.pattern"]
    spec = loaded(tmp_path / "sounds", "low,high", pattern=pattern).samples.schema.input
    wave = chord([400, 2200])
    forms = {"mono": wave, "opposite": np.c_[-0.9 * wave, wave], "silent": 0 * wave}
    for name, samples in forms.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 8000, "FLOAT")
    with refused("opposite.wav", "cancel"):
        convert_inputs([tmp_path / "opposite.wav"], spec)
    new = convert_inputs([tmp_path / "mono.wav", tmp_path / "silent.wav"], spec)
    assert list(new.is_blank) == [False, True]
    assert "1 row(s) are silent, such as " in new.notes[0] and "silent.wav" in new.notes[0]


def test_an_empty_text_is_blank():
    spec = dataset_from_memory(["good", "bad"], [0, 1]).samples.schema.input
    assert list(convert_inputs(["fine", " ", None], spec).is_blank) == [False, True, True]
