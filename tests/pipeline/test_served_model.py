"""The MLflow model's signature, and what a client of its server is told."""

import base64
import json
import re
import shutil

import mlflow
import pandas as pd
import pytest
from mlflow.models import infer_signature

import recombo
from recombo.backends.tracking.runs import pyfunc_arguments
from recombo.core.params import load_settings
from recombo.core.sections import Serving
from support import CHECKOUT


def saved(folder, path, serving=None):
    mlflow.pyfunc.save_model(path, **pyfunc_arguments(folder, serving or Serving()))
    return mlflow.pyfunc.load_model(path)


def post(model, payload):
    from mlflow.pyfunc.scoring_server import invocations

    schema = model.metadata.get_input_schema()
    response = invocations(json.dumps(payload), "application/json", model, schema)
    return pd.DataFrame(json.loads(response.response)["predictions"])


def test_a_table_model_declares_its_columns_and_names_a_bad_one(table_study, tmp_path):
    model = saved(table_study / "outputs/model", tmp_path / "pyfunc")
    signature = model.metadata.signature
    assert signature.inputs.required_input_names() == [f"x{n}" for n in range(12)]
    rows = pd.read_csv(table_study / "rows.csv")[:3].assign(id=list("abc"), x0=[1, 2, 3])
    expected = recombo.load(table_study / "outputs/model").predict(rows)
    assert signature.outputs.input_names() == [*expected, "prediction_set"]
    pd.testing.assert_frame_equal(model.predict(rows), expected)
    records = rows.to_dict("records")
    found = post(model, {"dataframe_records": [{**records[0], "x1": None}, *records[1:]]})
    pd.testing.assert_frame_equal(found[1:], expected[1:], atol=1e-5)
    for frame, words in (
        (rows.drop(columns="x7"), r"missing inputs \['x7'\]"),
        (rows.assign(x3=[1, "tall", 2]), "row 2: x3 is 'tall'"),
    ):
        with pytest.raises(mlflow.MlflowException) as caught:
            post(model, {"dataframe_records": frame.to_dict("records")})
        assert re.search(words, caught.value.message)
        assert caught.value.get_http_status_code() == 400
    with pytest.raises(recombo.RecomboError):
        model.predict(rows.assign(x3="tall"))


def test_a_csv_request_gets_the_predictions_of_its_rows(table_study, tmp_path):
    from mlflow.pyfunc.scoring_server import invocations

    model = saved(table_study / "outputs/model", tmp_path / "pyfunc")
    rows = pd.read_csv(table_study / "rows.csv")[:3].assign(id=["007", "None", "7"])
    rows.loc[1, "x2"] = None
    schema = model.metadata.get_input_schema()
    response = invocations(rows.to_csv(index=False), "text/csv", model, schema)
    found = pd.DataFrame(json.loads(response.response)["predictions"])
    pd.testing.assert_frame_equal(found, model.predict(rows), atol=1e-5)


def test_a_model_without_an_input_schema_serves_arrays_and_any_case(table_study, tmp_path):
    (tmp_path / "params.yaml").write_text("serving:\n  input_schema: false\n")
    serving = load_settings(tmp_path / "params.yaml").serving
    model = saved(table_study / "outputs/model", tmp_path / "pyfunc", serving)
    rows = pd.read_csv(table_study / "rows.csv")[:3].filter(like="x")
    expected = recombo.load(table_study / "outputs/model").predict(rows)
    assert model.metadata.signature.outputs.input_names()[:-1] == list(expected)
    pd.testing.assert_frame_equal(model.predict(rows.to_numpy()), expected)
    for payload in (
        {"inputs": rows.to_numpy().tolist()},
        {"dataframe_records": rows.rename(columns=str.upper).to_dict("records")},
    ):
        pd.testing.assert_frame_equal(post(model, payload), expected, atol=1e-5)
    with pytest.raises(mlflow.MlflowException, match=r"has no column.*x7"):
        post(model, {"dataframe_records": rows.drop(columns="x7").to_dict("records")})


def test_a_picture_model_takes_records_or_a_list(tmp_path):
    folder = CHECKOUT / "tests/fixtures/format-1/image"
    model, content = (
        saved(folder / "model", tmp_path / "pyfunc"),
        (folder / "input.png").read_bytes(),
    )
    expected = recombo.load(folder / "model").predict([content])
    record = {"base64": base64.b64encode(content).decode()}
    pd.testing.assert_frame_equal(post(model, {"dataframe_records": [record]}), expected, atol=1e-5)
    pd.testing.assert_frame_equal(model.predict([content]), expected)
    with pytest.raises(recombo.RecomboError, match="such as base64"):
        model.predict(pd.DataFrame({"photo": [content]}))


def test_a_model_of_words_takes_records_or_a_list(tmp_path):
    folder = CHECKOUT / "tests/fixtures/format-1/text"
    model, words = (
        saved(folder / "model", tmp_path / "pyfunc"),
        (folder / "input.txt").read_text().split(),
    )
    expected = recombo.load(folder / "model").predict(words)
    for payload in ({"inputs": words}, {"dataframe_records": [{"text": word} for word in words]}):
        pd.testing.assert_frame_equal(post(model, payload), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        (
            "table",
            {"known": [], "unseen_share": 0.5, "estimate_unseen_share": False, "coverage": 0.0},
        ),
        ("outcome", {"coverage": 0.9}),
    ],
)
def test_a_model_that_the_last_release_logged_still_serves(tmp_path, name, params):
    """MLflow keeps that release's served_model.py, which imports modules that are gone."""
    release = CHECKOUT / "tests/fixtures/format-4"
    mlflow.pyfunc.save_model(
        tmp_path / "pyfunc",
        python_model=str(shutil.copy(release / "served_model.txt", tmp_path / "served_model.py")),
        artifacts={"bundle": str(release / name / "model")},
        model_config={"read_paths": False},
        signature=infer_signature(params=params),
        pip_requirements=[],
    )
    model = mlflow.pyfunc.load_model(tmp_path / "pyfunc")
    found = model.predict(pd.read_csv(release / name / "input.csv"))
    expected = pd.read_csv(release / name / "expected.csv", dtype=found.dtypes.to_dict())
    pd.testing.assert_frame_equal(found[list(expected)], expected, atol=1e-4)
