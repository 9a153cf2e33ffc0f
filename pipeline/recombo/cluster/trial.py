"""What a Tune actor runs. It is apart from the searcher, so that actors never import Optuna."""

import tempfile
from pathlib import Path
from typing import Any

import ray
import safetensors.numpy
from ray import tune

from recombo.jobs import TRIAL_STAGES, prepare_process, trial_stages
from recombo.training.loop import DivergedError
from recombo.training.plan import FitPlan

POINT = "point/"
WEIGHTS_FILE = "weights.safetensors"


def run_trial(config: dict[str, Any], data: list[Any]) -> None:
    plan = FitPlan.from_json(config["plan"])
    try:
        for point, model in trial_stages(plan, ray.get(data[config["repeat"]]), prepare_process()):
            with tempfile.TemporaryDirectory() as folder:
                named = {POINT + name: value for name, value in point.items()}
                checkpoint = None
                if point["stage"] == TRIAL_STAGES:
                    safetensors.numpy.save_file(model.weights(), Path(folder) / WEIGHTS_FILE)
                    checkpoint = tune.Checkpoint.from_directory(folder)
                tune.report({"val_unseen": point["val_unseen"], **named}, checkpoint=checkpoint)
    except DivergedError as error:
        tune.report({"val_unseen": 0.0, "failure": str(error)})
