"""An install from a git URL. The wheel's own run is the `finished` fixture."""

import pandas as pd
import pytest

from support import CHECKOUT, command, install, write_pairs


@pytest.mark.slow
def test_an_install_from_git_runs_a_study_of_sequences(tmp_path):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("needs a git checkout")
    scripts, _ = install(f"git+{CHECKOUT.as_uri()}", tmp_path / "environment")
    write_pairs(tmp_path)

    def recombo(line, folder):
        return command("recombo", *line.split(), cwd=folder, scripts=scripts)

    recombo("init study --train train.txt --test test.txt", tmp_path)
    short = "-S tune.trials=2 -S tune.steps=20 -S train.steps=300 -S train.batch_size=32"
    assert "outputs/report.html" in recombo(f"run {short} -S train.workers=2", tmp_path / "study")
    recombo("predict study/outputs/model train.txt -o found.csv", tmp_path)
    assert pd.read_csv(tmp_path / "found.csv").target_pred.iloc[-1] == "DAX"
