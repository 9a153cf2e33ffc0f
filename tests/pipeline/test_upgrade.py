"""A study of photos as the last release left it, but for its outputs and DVC's cache."""

import json
import shutil

import pytest
from ruamel.yaml import YAML

import recombo
from recombo.core.params import flatten_params, settings_from
from recombo.steps import STAGES
from recombo_stages.scaffold import prepare_repository
from support import CHECKOUT, command, study_in, write_images

STORED = CHECKOUT / "tests/fixtures/format-2/study"
USER_STAGE = {"cmd": "cp outputs/metrics.json kept.json", "deps": ["outputs/metrics.json"]}


def read(path):
    return YAML(typ="safe").load(path)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    write_images(tmp_path / "files")
    shutil.copy(STORED / "params.yaml", tmp_path)
    prepare_repository(study_in(tmp_path))
    shutil.copy(STORED / "pipeline.lock", tmp_path / "dvc.lock")
    shutil.copytree(STORED / "model", tmp_path / "outputs/model")
    pipeline = read(STORED / "pipeline.yaml")
    pipeline["stages"]["keep"] = USER_STAGE
    YAML().dump(pipeline, tmp_path / "dvc.yaml")
    (tmp_path / ".recombo").mkdir()
    (tmp_path / ".recombo/code").symlink_to("an/earlier/install")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_check_brings_it_up_to_date_with_the_defaults(folder, typed):
    settings = study_in(folder).settings
    printed = typed("check -S seed=7")
    assert "Brought params.yaml and dvc.yaml up to date" in printed
    assert study_in(folder).settings == settings
    params, stages = (
        flatten_params(read(folder / "params.yaml")),
        read(folder / "dvc.yaml")["stages"],
    )
    assert set(params) == set(flatten_params(settings_from({}).to_params()))
    assert (params["seed"], params["embed.model"]) == (0, "auto")
    assert params["serving.read_paths"] is False
    assert list(stages) == [*STAGES, "keep"] and stages["keep"] == USER_STAGE
    assert stages["evaluate"]["metrics"] == ["outputs/summary.json"]
    assert {"outputs/metrics.json": {"persist": True}} in stages["evaluate"]["outs"]
    assert [path.name for path in (folder / "outputs").iterdir()] == ["model"]
    assert "Brought" not in typed("check")
    assert set(json.loads(command("dvc", "status", "--json", cwd=folder))) == set(stages)


def test_check_leaves_the_files_of_a_running_study_alone(folder, typed):
    before = (folder / "dvc.yaml").read_text()
    with study_in(folder).locked():
        assert "Another run is in progress" in typed("check")
    assert (folder / "dvc.yaml").read_text() == before


@pytest.mark.slow
def test_plain_dvc_repro_works_after_one_check(folder, typed):
    with (folder / "params.yaml").open("a") as file:
        file.write("embed:\n  model: none\n")
    typed("check")
    printed = command("dvc", "repro", cwd=folder)
    assert "no pretrained encoder" in printed and "is not available" not in printed
    assert json.loads((folder / "kept.json").read_text())["linear"]["seen"] == 1
    assert len(recombo.load(folder / "outputs/model").predict(folder / "files")) == 72
