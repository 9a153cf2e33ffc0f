"""No password is stored, no input is overwritten, and a saved model stays usable."""

import pickle
import shutil
import sys

import numpy as np
import pytest

import recombo
from recombo.core.params import load_settings, settings_from
from support import SCRIPTS, additive_samples, command, refused, write_encoder, write_table

ADDRESSES = [
    ("tracking.uri", "https://me:hunter2@host:5000"),
    ("tracking.uri", "postgresql://me:hunter2/@x@host/runs"),
    ("tracking.uri", "mysql://host/runs?user=me&password=hunter2"),
    ("cluster.storage", "s3://key:hunter2@bucket/runs"),
    ("cluster.address", "me:hunter2@head:6379"),
    ("data.path", "https://:hunter2@host/rows.csv"),
]


@pytest.mark.parametrize(("key", "address"), ADDRESSES)
def test_an_address_with_a_password_is_refused_and_not_repeated(tmp_path, typed, key, address):
    printed = typed(f"init {tmp_path}/study -S {key}={address}", status=2)
    assert "MLFLOW_TRACKING_PASSWORD" in printed and "hunter2" not in printed
    (tmp_path / "params.yaml").write_text("{}:\n  {}: {}\n".format(*key.split("."), address))
    for settings in ({}, {key: address}):
        with pytest.raises(recombo.RecomboError, match="AWS_SECRET_ACCESS_KEY") as caught:
            recombo.run(tmp_path / "study" if settings else tmp_path, settings)
        assert "hunter2" not in str(caught.value)
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    "address", ["postgresql://me@host:5432/runs", "http://host:5000/a@b", "sqlite:///a.db?design=1"]
)
def test_other_addresses_are_accepted(address):
    assert settings_from({"tracking.uri": address}).tracking.uri == address


def test_a_missing_key_takes_its_default(tmp_path):
    (tmp_path / "params.yaml").write_text("seed: 0\nserving:\n")
    assert load_settings(tmp_path / "params.yaml") == settings_from({})


def test_predict_overwrites_no_file_of_an_input_folder(table_study, tmp_path, typed):
    (tmp_path / "rows").mkdir()
    write_table(tmp_path / "linked.csv").to_parquet(tmp_path / "rows/part.parquet")
    (tmp_path / "rows/metadata.csv").symlink_to(tmp_path / "linked.csv")
    for name in ("rows/part.parquet", "rows/metadata.csv", "linked.csv"):
        line = f"predict {table_study}/outputs/model {tmp_path}/rows -o {tmp_path}/{name}"
        assert "would be lost" in typed(line, status=2)


def test_a_repeated_option_adds_names_or_is_refused(tmp_path, typed):
    write_table(tmp_path / "rows.csv")
    line = f"init {tmp_path}/study --data {tmp_path}/rows.csv --factors shape --factors color"
    assert "--group takes one value" in typed(f"{line} --group a --group b", status=2)
    assert "--maximize takes one" in typed("suggest model --maximize a --maximize b", status=2)
    typed(f"{line} --outcome x0 --outcome x1,x2 --bounds x0=-9,inf --bounds x1=-9,9")
    data = load_settings(tmp_path / "study/params.yaml").data
    assert (data.factors, data.outcome) == (["shape", "color"], ["x0", "x1", "x2"])
    assert data.bounds == {"x0": [-9, None], "x1": [-9, 9]}


def fitted_with(encoder):
    samples, settings = additive_samples(), {"model.encoder": encoder, "train.steps": 5}
    return recombo.Classifier("slots", folds=2, settings=settings).fit(
        samples.inputs, samples.labels
    )


def test_a_saved_model_holds_its_plug_in_and_that_modules_helpers(tmp_path, monkeypatch):
    code = tmp_path / "code"
    code.mkdir()
    (code / "own_helper.py").write_text("from torch.nn import Linear")
    (code / "private.py").touch()
    (code / "own_network.py").write_text(
        "from own_helper import Linear\ndef g(shape, slot_size): return Linear(*shape, slot_size)"
    )
    monkeypatch.syspath_prepend(code)
    fitted_with("own_network:g").save(tmp_path / "model")
    shutil.rmtree(code)
    copied = {path.name for path in (tmp_path / "model/plugins").iterdir()}
    assert copied == {"own_helper.py", "own_network.py"}
    script = "import recombo; recombo.load('model').save('copy'); print(recombo.load('copy'))"
    assert "slots" in command(SCRIPTS / "python", "-c", script, cwd=tmp_path)


def test_a_class_of_the_running_script_is_not_saved(tmp_path, monkeypatch):
    from torch.nn import Linear

    monkeypatch.setattr(
        sys.modules["__main__"], "g", lambda shape, slot_size: Linear(*shape, slot_size), False
    )
    with refused("Move it to a module"):
        fitted_with("__main__:g").save(tmp_path / "model")
    with refused("Move it to a module"):
        recombo.run(tmp_path / "study", {"model.encoder": "__main__:g"})
    assert not list(tmp_path.iterdir())


def test_a_model_finds_its_own_encoder_after_a_move_and_no_other(tmp_path, monkeypatch):
    write_encoder(tmp_path / "project/encoders/text", "document")
    y = np.array([(a, b) for a in "abc" for b in "xyz" for _ in range(6)])
    texts = [f"{a} {b} {number}" for number, (a, b) in enumerate(y)]
    monkeypatch.chdir(tmp_path / "project")
    settings = {"train.steps": 5, "finetune.epochs": 1}
    fitted = recombo.Classifier("finetuned", encoder="encoders/text", finetune=1, settings=settings)
    fitted.fit(texts, y).save("models/first")
    expected, pickled = fitted.model_.predict(texts), pickle.dumps(fitted)
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))
    assert pickle.loads(pickled).model_.predict(texts).equals(expected)
    monkeypatch.chdir("/")
    assert recombo.load(tmp_path / "moved/models/first").predict(texts).equals(expected)
    write_encoder(tmp_path / "moved/encoders/text", "document", seed=1)
    with refused("does not exist", "beside the model's folder"):
        recombo.load(tmp_path / "moved/models/first").predict(texts)
