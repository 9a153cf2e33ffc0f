"""Installs outside the checkout, from a wheel and from a git URL."""

import pandas as pd
import pytest

from support import (
    QUICK,
    command,
    set_options,
    write_encoder,
    write_images,
    write_pairs,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_runs_a_study_of_photos(request, tmp_path, origin):
    scripts, _ = request.getfixturevalue(f"{origin}_environment")
    settings = (
        QUICK | write_images(tmp_path / "files") | write_encoder(tmp_path / "encoder", "image")
    )

    def recombo(*words, folder=tmp_path / "study"):
        return command("recombo", *words, cwd=folder, scripts=scripts)

    pattern = settings.pop("data.pattern")
    recombo(
        "init", "study", *set_options(settings), "-S", f"data.pattern='{pattern}'", folder=tmp_path
    )
    assert "72 rows through" in recombo("run", "-S", "tune.trials=0")
    recombo("predict", "outputs/model", "../files", "-o", "found.csv")
    found = pd.read_csv(tmp_path / "study/found.csv", dtype=str)
    assert (found.id.str[2] == found.color_pred).mean() > 0.7


def test_an_install_from_git_runs_a_study_of_sequences(git_environment, tmp_path):
    scripts, _ = git_environment
    write_pairs(tmp_path)

    def recombo(line, folder):
        return command("recombo", *line.split(), cwd=folder, scripts=scripts)

    recombo("init study --train train.txt --test test.txt", tmp_path)
    short = "-S tune.trials=2 -S tune.steps=20 -S train.steps=300 -S train.batch_size=32"
    assert "outputs/report.html" in recombo(f"run {short} -S train.workers=2", tmp_path / "study")
    recombo("predict study/outputs/model train.txt -o found.csv", tmp_path)
    assert pd.read_csv(tmp_path / "found.csv").target_pred.iloc[-1] == "DAX"
