"""`recombo run A B C`."""

import json
import shutil

import pytest

from support import CHECKOUT, QUICK, command, set_options, write_table


@pytest.mark.slow
def test_studies_share_one_ray_and_one_that_fails_stops_no_other(tmp_path):
    write_table(tmp_path / "rows.csv")
    changes = {
        "plain": {"train.workers": 2},
        "diverging": {"train.learning_rate": 1e6, "model.encoder": "mlp"},
        "with plug-in": {"model.encoder": "gain_decoder:LogEncoder"},
    }
    for name, settings in changes.items():
        data = ["--data", "rows.csv", "--factors", "shape,color"]
        command("recombo", "init", name, *data, *set_options(QUICK | settings), cwd=tmp_path)
    shutil.copytree(CHECKOUT / "examples", tmp_path / "with plug-in/plugins")
    printed = command("recombo", "run", *changes, "./plain", "-S", "seed=3", cwd=tmp_path, status=2)
    assert "diverging: Error in tune" in printed and "Did not finish: diverging." in printed
    assert printed.count("plain: evaluate (") == 1
    for name in ("plain", "with plug-in"):
        metrics = json.loads((tmp_path / name / "outputs/metrics.json").read_text())
        assert metrics["model"]["seen"] > 0.9
        assert "seed: 3" in (tmp_path / name / "params.yaml").read_text()
    logs = "".join(path.read_text() for path in tmp_path.glob("*/.recombo/logs/*.log"))
    assert logs.count("Connected to Ray cluster") == 3 and "Started a local Ray" not in logs


def test_a_folder_without_a_study_is_named_before_any_starts(table_study, tmp_path, typed):
    assert f"{tmp_path}/params.yaml is missing" in typed(f"run {table_study} {tmp_path}", status=2)
