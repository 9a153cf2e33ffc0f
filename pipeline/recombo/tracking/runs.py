"""One parent run for a study, a child for each stage and for each trial."""

import os
import shutil
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from recombo import __version__
from recombo.core.errors import RecomboError
from recombo.core.files import PACKAGE, content_hash, read_json, write_json
from recombo.core.params import flattened
from recombo.core.record import Record
from recombo.core.storage import without_password
from recombo.experiment.study import Study
from recombo.tracking.store import Store

# What a stored model imports. recombo itself travels with the model as code.
MODEL_NEEDS = (
    *("torch", "numpy", "scipy", "pandas", "pyarrow", "safetensors", "scikit-learn", "skops"),
    *("transformers", "huggingface-hub", "pillow", "soundfile", "h5py", "anndata", "openpyxl"),
    *(
        "charset-normalizer",
        "pydantic",
        "ruamel.yaml",
        "filelock",
        "joblib",
        "cloudpickle",
        "mlflow",
    ),
)
_STATE, _STUDY_TAG = "mlflow.json", "recombo.study"
_EXPORTED = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID")


def parent_run(study: Study) -> str:
    return str(read_json(study.scratch / _STATE)["parent"])


class StageRun:
    """A stage joins the study's current parent run, unless settings or code have changed since,
    or the stage has already finished under it. MLflow's params cannot change, and its metrics
    would be doubled.
    """

    def __init__(self, study: Study, stage: str) -> None:
        self._study, self._stage = study, stage
        self._state_path = study.scratch / _STATE
        self._uri = study.settings.tracking.uri or "MLFLOW_TRACKING_URI"
        with self._explained():
            store = Store.of(study)
            self._uri = store.uri
            self._client, self._experiment = store.open(study.settings.tracking.experiment)
            # A process that was killed could not end its runs.
            for run in self._find("attributes.status = 'RUNNING'"):
                self._client.set_terminated(run.info.run_id, "KILLED")
            self._state = self._join_parent()
            write_json(self._state_path, self._state)
            self._parent = self._state["parent"]
            self._client.update_run(self._parent, "RUNNING")
            self._run = self._start(stage, self._parent)

    def _find(self, condition: str) -> list[Any]:
        ours = f"tags.`{_STUDY_TAG}` = '{self._study.id}' and {condition}"
        return list(self._client.search_runs([self._experiment], ours, max_results=50_000))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (MlflowException, SQLAlchemyError, sqlite3.Error, ImportError) as error:
            cause = f"{self._uri}: {str(error).strip().splitlines()[0][:300]}"
            raise RecomboError(
                f"Cannot track to {without_password(cause)}. Check tracking.uri and its server, "
                "then run again: finished work is kept."
            ) from None

    def _join_parent(self) -> dict[str, Any]:
        params = self._study.shown_params()
        key = content_hash(self._uri, params, self._study.code_hash(), _dvc_experiment())
        with suppress(RecomboError, MlflowException):
            state: dict[str, Any] = read_json(self._state_path)
            is_live = self._client.get_run(state["parent"]).info.lifecycle_stage == "active"
            if is_live and state["key"] == key and self._stage not in state["finished"]:
                return state
        parent = self._start(self._study.folder.name, None)
        self._log(parent, Record(params=flattened(params)))
        return {"key": key, "parent": parent, "finished": []}

    def _start(self, name: str, parent: str | None, **tags: str) -> str:
        tags |= {"recombo.version": __version__, _STUDY_TAG: self._study.id}
        if parent:
            tags["mlflow.parentRunId"] = parent
        if experiment := _dvc_experiment():
            tags["dvc.experiment"] = experiment
        if commit := _git_commit(self._study.folder):
            tags["mlflow.source.git.commit"] = commit
        return str(self._client.create_run(self._experiment, tags=tags, run_name=name).info.run_id)

    def _log(self, run: str, record: Record) -> None:
        now = int(1000 * time.time())
        metrics = [Metric(name, value, now, 0) for name, value in record.metrics.items()]
        metrics += [
            Metric(prefix + name, value, now, int(point["step"]))
            for prefix, curve in record.curves.items()
            for point in curve
            for name, value in point.items()
            if name not in ("step", "stage")
        ]
        params = [Param(name, str(value)[:6000]) for name, value in record.params.items()]
        self._client.log_batch(run, metrics, params)

    def finish(self, record: Record) -> None:
        with self._explained():
            # An earlier try that was cut short here has left a part of the same points.
            for run in self._find(f"tags.`mlflow.parentRunId` = '{self._parent}'"):
                if run.data.tags.get("stage") == self._stage:
                    self._client.delete_run(run.info.run_id)
            self._client.set_tag(self._run, "stage", self._stage)
            self._log(self._run, record)
            for name, trial in record.trials.items():
                run = self._start(name, self._parent, stage=self._stage)
                self._log(run, trial)
                self._client.set_terminated(run)
            logged = self._client.get_run(self._parent).data.metrics
            fresh = {name: v for name, v in record.study_metrics.items() if name not in logged}
            self._log(self._parent, Record(metrics=fresh))
            for repeat, facts in enumerate(self._study.splits.facts()):
                for split, digest in facts["hashes"].items():
                    self._client.set_tag(self._parent, f"split_hash.{repeat}.{split}", digest)
            for path in record.artifacts:
                self._client.log_artifact(self._parent, str(path))
            for name, folder in record.models.items():
                self._log_model(name, folder)
            self._state["finished"].append(self._stage)
            write_json(self._state_path, self._state)
            self._end("FINISHED")

    def fail(self, status: str) -> None:
        """The stage's own error matters more than a failure to record it."""
        with suppress(MlflowException, SQLAlchemyError, OSError):
            self._end(status)

    def _end(self, status: str) -> None:
        # The parent ends with each stage, since DVC may have no further one to run.
        self._client.set_terminated(self._run, status)
        self._client.set_terminated(self._parent, status)

    def _log_model(self, name: str, folder: Path) -> None:
        with _aimed_at(self._uri, self._experiment), mlflow.start_run(self._parent):
            logged = mlflow.pyfunc.log_model(
                name=name,
                python_model=str(Path(__file__).with_name("served_model.py")),
                artifacts={"bundle": str(folder)},
                model_config={"read_paths": self._study.settings.serving.read_paths},
                code_paths=[str(PACKAGE)],
                pip_requirements=[f"{n}=={version(n).partition('+')[0]}" for n in MODEL_NEEDS],
            )
        self._client.set_tag(self._parent, f"recombo.{name}_uri", logged.model_uri)


@contextmanager
def _aimed_at(uri: str, experiment: str) -> Iterator[None]:
    """MLflow exports both choices, which a later stage would mistake for the user's own."""
    before = {name: os.environ.get(name) for name in _EXPORTED}
    try:
        mlflow.set_tracking_uri(uri)
        mlflow.set_experiment(experiment_id=experiment)
        yield
    finally:
        mlflow.set_tracking_uri(None)
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _dvc_experiment() -> str | None:
    return os.environ.get("DVC_EXP_NAME")


def _git_commit(folder: Path) -> str:
    if not shutil.which("git"):
        return ""
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.strip()
