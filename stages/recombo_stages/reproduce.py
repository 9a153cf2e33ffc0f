"""`recombo run`: dvc repro, with a closing summary."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock, Timeout
from rich.console import Console

from recombo.config.params import save_settings
from recombo.errors import RecomboError
from recombo.files import read_json, remove
from recombo.report.verdict import result_table, verdict
from recombo.resources import Resources, asks_for_more_than_a_core
from recombo.study import Study
from recombo_stages.console import aligned
from recombo_stages.runner import STATUS_FILE
from recombo_stages.scaffold import prepare_repository


def reproduce(study: Study, console: Console) -> int:
    if asks_for_more_than_a_core(study.settings):
        Resources.detect().check(study.settings)
    data = study.settings.data
    for given in (data.path, data.labels, None if data.source == "mnist" else data.source):
        if given and not (study.folder / Path(given).expanduser()).exists():
            raise RecomboError(f"params.yaml names {given} under data, which does not exist.")
    (study.scratch / "logs").mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(study.scratch / "run.lock", timeout=0):
            save_settings(study.folder / "params.yaml", study.settings)
            prepare_repository(study)
            status = _dvc_repro(study)
    except Timeout:
        raise RecomboError(
            f"Another `recombo run` is at work in {study.folder}. Let it end."
        ) from None
    if status == 0:
        _summarise(study, console)
    return status


def _dvc_repro(study: Study) -> int:
    status_file = study.folder / STATUS_FILE
    remove(status_file)
    # The stages must find this installation, whether or not its environment is active.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    with (study.scratch / "logs/dvc.log").open("w") as log:
        command = [sys.executable, "-m", "dvc", "repro"]
        process = subprocess.Popen(
            command, cwd=study.folder, env={**os.environ, "PATH": path}, stdout=log
        )
    try:
        process.wait()
    except KeyboardInterrupt:
        # The stage got the same Ctrl-C, and needs a moment to stop Ray.
        process.wait()
        return 130
    if process.returncode == 0:
        return 0
    return int(status_file.read_text()) if status_file.exists() else 1


def _summarise(study: Study, console: Console) -> None:
    metrics = read_json(study.outputs / "metrics.json")
    console.print("\n" + aligned(result_table(metrics)))
    is_remote = study.settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
    runs = (
        "on your tracking server"
        if is_remote
        else "mlflow ui --backend-store-uri sqlite:///mlflow.db"
    )
    console.print(
        f"\n{verdict(metrics)}\n\n"
        "Report   outputs/report.html\n"
        "Predict  recombo predict outputs/model INPUT -o predictions.csv\n"
        f"Runs     {runs}\n"
        "Logs     .recombo/logs"
    )
