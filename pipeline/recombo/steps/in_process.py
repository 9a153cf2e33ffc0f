"""Every stage in one process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from warnings import warn

import torch

from recombo.core.files import read_json, remove
from recombo.core.params import load_settings, save_settings, settings_from
from recombo.core.record import quietly
from recombo.experiment.in_process import InProcessBackend
from recombo.experiment.study import Study
from recombo.models.plugins import importable_from
from recombo.steps.baselines import baselines
from recombo.steps.embed import embed
from recombo.steps.evaluate import evaluate
from recombo.steps.generate import generate
from recombo.steps.infer import infer
from recombo.steps.project import project
from recombo.steps.train import train
from recombo.steps.tune import tune

_RESULTS = (
    "metrics.json",
    "summary.json",
    "report.html",
    "model",
    "deploy",
    "holes.csv",
    "plots",
    "predictions.parquet",
    "method_predictions.parquet",
)


def run_in_process(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    params = folder / "params.yaml"
    plain = {
        key: str(value) if isinstance(value, Path) else value for key, value in overrides.items()
    }
    settings = load_settings(params, plain) if params.exists() else settings_from(plain)
    study, backend = Study(folder, settings), InProcessBackend(settings)
    threads = torch.get_num_threads()
    torch.set_num_threads(settings.train.threads)
    try:
        with study.locked(), importable_from(study.plugin_folders), torch.random.fork_rng([]):
            save_settings(params, settings)
            # Or they would pass for this run's, should it fail.
            for name in _RESULTS:
                remove(study.outputs / name)
            notes = generate(study, quietly).notes
            for step in (embed, project, tune, train, baselines, infer):
                notes += step(study, backend, quietly).notes
                while notes:
                    warn(notes.pop(0), stacklevel=3)
            evaluate(study, None)
    finally:
        torch.set_num_threads(threads)
    return dict(read_json(study.outputs / "metrics.json"))
