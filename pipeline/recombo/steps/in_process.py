"""Every stage in one process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from warnings import warn

import torch

from recombo.core.files import read_json
from recombo.core.params import load_settings, save_settings, settings_from
from recombo.core.record import quietly
from recombo.experiment.in_process import InProcessBackend
from recombo.experiment.study import Study
from recombo.models.plugins import importable_from
from recombo.steps.baselines import baselines
from recombo.steps.evaluate import evaluate
from recombo.steps.generate import generate
from recombo.steps.infer import infer
from recombo.steps.train import train
from recombo.steps.tune import tune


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
            for note in generate(study, quietly).notes:
                warn(note, stacklevel=3)
            for step in (tune, train, infer, baselines):
                step(study, backend, quietly)
            evaluate(study, None)
    finally:
        torch.set_num_threads(threads)
    return dict(read_json(study.outputs / "metrics.json"))
