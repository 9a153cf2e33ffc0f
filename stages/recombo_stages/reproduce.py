"""`recombo run`: dvc repro, with a closing summary."""

import os
import sys
import sysconfig
from pathlib import Path

from rich.console import Console

from recombo.core.errors import RecomboError
from recombo.core.files import read_json
from recombo.core.params import save_settings
from recombo.experiment.own_methods import check_methods
from recombo.experiment.resources import Resources, cluster_address
from recombo.experiment.study import Study
from recombo.models.plugins import importable_from
from recombo.report.verdict import result_table, verdict
from recombo_stages.console import aligned
from recombo_stages.relay import serve
from recombo_stages.runner import stage_runner
from recombo_stages.scaffold import prepare_repository


def reproduce(study: Study, console: Console) -> int:
    for key, given in study.settings.data.files.items():
        if not (study.folder / Path(given).expanduser()).exists():
            raise RecomboError(f"params.yaml names {given} as data.{key}, which does not exist.")
    if not cluster_address(study.settings):
        Resources.detect().check(study.settings)
    with importable_from(study.plugin_folders):
        check_methods(study.settings)
    # The stages must find this installation, whether or not its environment is active.
    os.environ["PATH"] = os.pathsep.join(
        [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    )
    with study.locked():
        save_settings(study.folder / "params.yaml", study.settings)
        prepare_repository(study)
        (study.scratch / "logs").mkdir(exist_ok=True)
        with (
            (study.scratch / "logs/dvc.log").open("w") as log,
            stage_runner(study.folder) as runner,
        ):
            status = serve([sys.executable, "-m", "dvc", "repro"], study.folder, log, runner.run)
    if status == 0:
        summarise(study, console)
    return status


def summarise(study: Study, console: Console) -> None:
    metrics = read_json(study.outputs / "metrics.json")
    console.print("\n" + aligned(result_table(metrics)))
    is_remote = study.settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
    runs = (
        "on your tracking server"
        if is_remote
        else "mlflow ui --backend-store-uri sqlite:///mlflow.db"
    )
    model = "deploy" if (study.outputs / "deploy/model.json").exists() else "model"
    holes = study.outputs / "holes.csv"
    has_holes = holes.exists() and len(holes.read_bytes().splitlines()) > 1
    console.print(
        f"\n{verdict(metrics)}\n\nReport   outputs/report.html\n"
        + "Holes    outputs/holes.csv\n" * has_holes
        + f"Predict  recombo predict outputs/{model} INPUT -o predictions.csv\n"
        f"Runs     {runs}\n"
        "Logs     .recombo/logs"
    )
