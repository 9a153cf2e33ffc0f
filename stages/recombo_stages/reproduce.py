"""`recombo run` and `recombo tune`: run `dvc repro`, then print a summary."""

import os
import shlex
import signal
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.console import Console

from recombo.backends.resources import Resources, cluster_address
from recombo.core.errors import RecomboError
from recombo.core.files import read_json
from recombo.core.params import load_settings, parse_assignments, save_settings
from recombo.core.plugins import importable_from
from recombo.data.study import Study
from recombo.methods import check_methods
from recombo.report.verdict import result_table, trial_table, tuning_verdict, verdict
from recombo_stages.console import format_table
from recombo_stages.relay import serve
from recombo_stages.runner import Runner
from recombo_stages.scaffold import prepare_repository

_SHOWN_TRIALS = 8


def reproduce(study: Study, console: Console, only_tuning: bool = False) -> int:
    """Check the settings, run the stages that are out of date, and return the exit status."""
    if only_tuning and study.settings.data.outcome:
        raise RecomboError("A study of an outcome has no networks to tune. Use `recombo run`.")
    for key, path in study.settings.files.items():
        if not (study.folder / Path(path).expanduser()).exists():
            raise RecomboError(f"params.yaml names {path} as {key}, which does not exist.")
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
            Runner(study.folder, starts_early=True) as runner,
        ):
            targets, status = [["tune"] * only_tuning], 0
            if runner.has_gained_gpu(study):
                console.print("There is now a GPU, so the frozen encoder will be fine-tuned.")
                # DVC sees no change of hardware, so the stage that decides is forced to run.
                targets[:0] = [["project"], ["--force", "--single-item", "tune"]]
            for arguments in targets:
                command = [sys.executable, "-m", "dvc", "repro", *arguments]
                status = status or serve(command, study.folder, log, runner.run)
    if status == 0:
        (summarise_tuning if only_tuning else summarise)(study, console)
    return status


def reproduce_all(folders: list[Path], assignments: list[str], console: Console) -> int:
    """Run each study in a process of its own, on one Ray, and return the worst exit status."""
    from recombo.backends.cluster.runtime import SHARED_RAY, local_ray

    folders = list({path.resolve(): path for path in folders}.values())
    overrides, resources = parse_assignments(assignments), Resources.detect()
    addresses = [cluster_address(load_settings(f / "params.yaml", overrides)) for f in folders]
    command = [f"{sysconfig.get_path('scripts')}/recombo", "run", *(f"-S{a}" for a in assignments)]
    children: list[subprocess.Popen[str]] = []

    def run(folder: Path) -> int:
        options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        children.append(child := subprocess.Popen(command, cwd=folder, errors="replace", **options))
        for line in child.stdout or ():
            console.print(f"{folder}: {line.rstrip()}")
        return child.wait()

    with ExitStack() as stack:
        if not all(addresses):
            logs = folders[0] / ".recombo/logs/ray"
            os.environ[SHARED_RAY] = stack.enter_context(local_ray(resources, [], logs))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # Each driver takes up to a core, and about a gigabyte.
        threads = stack.enter_context(ThreadPoolExecutor(max(2, resources.cpus)))
        try:
            statuses = list(threads.map(run, folders))
        except KeyboardInterrupt:
            threads.shutdown(wait=False, cancel_futures=True)
            for child in children:
                child.terminate()
            raise
    if failed := [str(folder) for folder, code in zip(folders, statuses, strict=True) if code]:
        console.print(f"Did not finish: {', '.join(failed)}.")
    return max(map(abs, statuses))


def summarise_tuning(study: Study, console: Console) -> None:
    """Print the first repeat's best trials, and where to find the rest."""
    for search in study.load("tune/choices.json"):
        if search["repeat"] == 0:
            console.print(f"\n{format_table(trial_table(search, _SHOWN_TRIALS))}")
            console.print(f"\n{tuning_verdict(search)}")
    console.print("\nTrials   outputs/tune/trials.csv\nBest     outputs/tune/best.yaml")
    console.print("Next     recombo run")


def summarise(study: Study, console: Console) -> None:
    """Print the result table, the verdict, and where to find the outputs."""
    metrics = read_json(study.outputs / "metrics.json")
    paragraphs = [format_table(result_table(metrics)), *verdict(metrics)]
    console.print("", *(f"{text}\n" for text in paragraphs), sep="\n")
    console.print("Report   outputs/report.html")
    holes = study.outputs / "holes.csv"
    if holes.exists() and len(holes.read_bytes().splitlines()) > 1:
        console.print("Holes    outputs/holes.csv")
    model = "deploy" if (study.outputs / "deploy/model.json").exists() else "model"
    console.print(f"Predict  recombo predict outputs/{model} INPUT -o predictions.csv")
    if outcomes := study.settings.data.outcome:
        objective = f"--maximize {shlex.quote(outcomes[0])}"
        console.print(f"Suggest  recombo suggest outputs/{model} -n 10 {objective}")
    if study.settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI"):
        console.print("Runs     on your tracking server")
    else:
        console.print("Runs     mlflow ui --backend-store-uri sqlite:///mlflow.db")
    console.print("Logs     .recombo/logs")
