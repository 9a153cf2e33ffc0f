"""Logs a study to MLflow as one parent run, with a child run for each stage and each trial."""

import os
import shutil
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.entities import Metric, Param, ViewType
from mlflow.exceptions import MlflowException
from sqlalchemy.engine import make_url
from sqlalchemy.exc import SQLAlchemyError

from recombo import __version__
from recombo.backends.tracking.signature import model_signature
from recombo.core.errors import RecomboError, refuse_password, without_passwords
from recombo.core.files import PACKAGE, content_hash, read_json, write_json
from recombo.core.params import flatten_params
from recombo.core.progress import Record
from recombo.core.sections import Serving
from recombo.data.study import Study

# The columns in which MLflow stores the absolute locations of artifacts.
_ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)
# The packages that a logged model imports. recombo itself is stored with the model, as code.
MODEL_REQUIREMENTS = (
    "torch",
    "numpy",
    "scipy",
    "pandas",
    "pyarrow",
    "safetensors",
    "scikit-learn",
    "skops",
    "transformers",
    "huggingface-hub",
    "pillow",
    "soundfile",
    "h5py",
    "anndata",
    "zarr",
    "python-calamine",
    "charset-normalizer",
    "pydantic",
    "ruamel.yaml",
    "filelock",
    "joblib",
    "cloudpickle",
    "tqdm",
    "mlflow",
)
# A timm encoder needs these too. They are listed wherever they are installed.
_OPTIONAL_REQUIREMENTS = ("timm", "torchvision")
_MAX_PARAM_LENGTH = 6000
_STATE_FILE = "mlflow.json"
_STUDY_TAG = "recombo.study"
_MLFLOW_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID")


@dataclass(frozen=True)
class Store:
    """An MLflow tracking store: a SQLite file, or any other URI that MLflow accepts."""

    uri: str
    # The SQLite file, if the store is one.
    database: Path | None = None
    # Whether that file is in the study's folder, and so moves with it.
    is_in_study: bool = False

    @classmethod
    def of(cls, study: Study) -> "Store":
        """Resolve the study's tracking URI. A relative SQLite path starts at the study's folder."""
        uri = (
            study.settings.tracking.uri or os.getenv("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
        )
        if uri.lower().startswith("http"):
            # MLflow copies a server's address into its messages and into artifact locations.
            refuse_password(uri, "MLFLOW_TRACKING_URI")
        if not uri.startswith("sqlite:"):
            return cls(uri)
        url = make_url(uri)
        if url.database in (None, "", ":memory:") or "uri" in url.query:
            return cls(uri)
        folder = _permanent_folder(study.folder)
        database = folder / url.database
        absolute_uri = url.set(database=str(database)).render_as_string()
        return cls(absolute_uri, database, is_in_study=database.parent == folder)

    def open(self, name: str) -> tuple[Any, str]:
        """Return a client and the id of the named experiment, creating or restoring it first."""
        with self._lock():
            client = mlflow.MlflowClient(self.uri)
            artifact_uri = self.database.with_name("mlruns").as_uri() if self.database else None
            experiment = client.get_experiment_by_name(name)
            if not experiment:
                try:
                    return client, str(client.create_experiment(name, artifact_uri))
                except MlflowException:
                    # On a server, another study may have just created it.
                    experiment = client.get_experiment_by_name(name)
                    if not experiment:
                        raise
            if experiment.lifecycle_stage == "deleted":
                _restore_experiment(client, experiment.experiment_id)
            stored_uri = experiment.artifact_location
            if (
                self.is_in_study
                and stored_uri != artifact_uri
                and stored_uri.startswith("file:")
                and stored_uri.endswith("/mlruns")
            ):
                self._update_artifact_locations(stored_uri, str(artifact_uri))
            return client, str(experiment.experiment_id)

    def _lock(self) -> AbstractContextManager[Any]:
        """Lock the SQLite file. MLflow crashes if two processes create its tables at once."""
        if self.database is None:
            return nullcontext()
        folder = self.database.parent / ".recombo" if self.is_in_study else self.database.parent
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / f".{self.database.name}.lock")

    def _update_artifact_locations(self, old_uri: str, new_uri: str) -> None:
        """Rewrite the artifact locations after the study has moved. MLflow has no API for this."""
        with closing(sqlite3.connect(str(self.database))) as connection, connection:
            for table, column in _ARTIFACT_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"new": new_uri, "old": old_uri},
                )


def _permanent_folder(folder: Path) -> Path:
    """Return `folder`, or the DVC root if `folder` is a temporary copy made by `dvc exp run`."""
    root = Path(os.environ.get("DVC_ROOT", folder)).resolve()
    return root if folder.resolve().is_relative_to(root / ".dvc/tmp") else folder


def _restore_experiment(client: Any, experiment: str) -> None:
    """Restore a deleted experiment, whose name cannot be reused. Its runs stay deleted."""
    runs = client.search_runs([experiment], run_view_type=ViewType.ALL, max_results=50_000)
    client.restore_experiment(experiment)
    for run in runs:
        client.delete_run(run.info.run_id)


class StageRun:
    """The MLflow run of one stage, nested under the study's current parent run.

    A new parent is created if the settings or code have changed, or if the stage has already
    finished under the current one: MLflow params cannot change, and metrics would be duplicated.
    """

    def __init__(self, study: Study, stage: str) -> None:
        self._study = study
        self._stage = stage
        self._state_path = study.scratch / _STATE_FILE
        # Until the store is resolved, this only names it in error messages.
        self._uri = study.settings.tracking.uri or "MLFLOW_TRACKING_URI"
        with self._explain_errors():
            store = Store.of(study)
            self._uri = store.uri
            self._client, self._experiment = store.open(study.settings.tracking.experiment)
            # End the runs that a killed process left open.
            for run in self._search_runs("attributes.status = 'RUNNING'"):
                self._client.set_terminated(run.info.run_id, "KILLED")
            self._state = self._find_or_create_parent()
            write_json(self._state_path, self._state)
            self.parent = self._state["parent"]
            self._client.update_run(self.parent, "RUNNING")
            self._run = self._create_run(stage, self.parent)

    def _search_runs(self, condition: str) -> list[Any]:
        """Return this study's runs that match an MLflow filter."""
        query = f"tags.`{_STUDY_TAG}` = '{self._study.id}' and {condition}"
        return list(self._client.search_runs([self._experiment], query, max_results=50_000))

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except (MlflowException, SQLAlchemyError, sqlite3.Error, ImportError) as error:
            # A database's address in MLFLOW_TRACKING_URI may hold its password.
            cause = without_passwords(f"{self._uri}: {str(error).strip().splitlines()[0]}")
            raise RecomboError(
                f"Cannot track to {cause[:400]}. Check tracking.uri and its server, "
                "then run again: finished work is kept."
            ) from None

    def _find_or_create_parent(self) -> dict[str, Any]:
        """Return the state to save: the parent's id, a hash of its inputs, its finished stages."""
        params = self._study.settings.to_params()
        key = content_hash(self._uri, params, self._study.code_hash(), _dvc_experiment_name())
        with suppress(RecomboError, MlflowException):
            state: dict[str, Any] = read_json(self._state_path)
            is_active = self._client.get_run(state["parent"]).info.lifecycle_stage == "active"
            if is_active and state["key"] == key and self._stage not in state["finished"]:
                return state
        parent = self._create_run(self._study.folder.name, parent=None)
        self._log(parent, Record(params=flatten_params(params)))
        return {"key": key, "parent": parent, "finished": []}

    def _create_run(self, name: str, parent: str | None, **tags: str) -> str:
        tags |= {"recombo.version": __version__, _STUDY_TAG: self._study.id}
        if parent:
            tags["mlflow.parentRunId"] = parent
        if experiment := _dvc_experiment_name():
            tags["dvc.experiment"] = experiment
        if commit := _git_commit(self._study.folder):
            tags["mlflow.source.git.commit"] = commit
        return str(self._client.create_run(self._experiment, tags=tags, run_name=name).info.run_id)

    def _log(self, run: str, record: Record) -> None:
        timestamp = int(1000 * time.time())
        metrics = [Metric(name, value, timestamp, step=0) for name, value in record.metrics.items()]
        metrics += [
            Metric(prefix + name, value, timestamp, step=int(point["step"]))
            for prefix, curve in record.curves.items()
            for point in curve
            for name, value in point.items()
            if name not in ("step", "stage")
        ]
        params = [
            Param(name, str(value)[:_MAX_PARAM_LENGTH]) for name, value in record.params.items()
        ]
        self._client.log_batch(run, metrics, params)

    def finish(self, record: Record) -> None:
        """Log the stage's metrics, trials, artifacts and models, and end its run."""
        with self._explain_errors():
            # An earlier attempt that was interrupted here has logged some of the same points.
            for run in self._search_runs(f"tags.`mlflow.parentRunId` = '{self.parent}'"):
                if run.data.tags.get("stage") == self._stage:
                    self._client.delete_run(run.info.run_id)
            self._client.set_tag(self._run, "stage", self._stage)
            self._log(self._run, record)
            for name, trial in record.trials.items():
                run = self._create_run(name, self.parent, stage=self._stage)
                self._log(run, trial)
                self._client.set_terminated(run)
            logged = self._client.get_run(self.parent).data.metrics
            new_metrics = {
                name: value for name, value in record.study_metrics.items() if name not in logged
            }
            self._log(self.parent, Record(metrics=new_metrics))
            for repeat, facts in enumerate(self._study.splits.facts()):
                for split, digest in facts["hashes"].items():
                    self._client.set_tag(self.parent, f"split_hash.{repeat}.{split}", digest)
            for path in record.artifacts:
                self._client.log_artifact(self.parent, str(path))
            for name, folder in record.models.items():
                self._log_model(name, folder)
            self._state["finished"].append(self._stage)
            write_json(self._state_path, self._state)
            self._end("FINISHED")

    def fail(self, status: str) -> None:
        """End the run with `status`. Tracking errors are ignored, so as not to hide the stage's."""
        with suppress(MlflowException, SQLAlchemyError, OSError):
            self._end(status)

    def _end(self, status: str) -> None:
        # The parent ends with each stage, because DVC may have no further stage to run.
        self._client.set_terminated(self._run, status)
        self._client.set_terminated(self.parent, status)

    def _log_model(self, name: str, folder: Path) -> None:
        arguments = pyfunc_arguments(folder, self._study.settings.serving)
        with _active_experiment(self._uri, self._experiment), mlflow.start_run(self.parent):
            logged = mlflow.pyfunc.log_model(name=name, **arguments)
        self._client.set_tag(self.parent, f"recombo.{name}_uri", logged.model_uri)


def pyfunc_arguments(folder: Path, serving: Serving) -> dict[str, Any]:
    """The arguments of MLflow's `log_model` for the model that is stored in `folder`."""
    return {
        "python_model": str(Path(__file__).with_name("served_model.py")),
        "artifacts": {"bundle": str(folder)},
        "model_config": {"read_paths": serving.read_paths},
        "signature": model_signature(folder, serving.input_schema),
        "code_paths": [str(PACKAGE)],
        # Drop local version suffixes such as "+cpu".
        "pip_requirements": [
            f"{package}=={version(package).partition('+')[0]}"
            for package in (*MODEL_REQUIREMENTS, *filter(find_spec, _OPTIONAL_REQUIREMENTS))
        ],
    }


@contextmanager
def _active_experiment(uri: str, experiment: str) -> Iterator[None]:
    """Set MLflow's global tracking URI and experiment for the duration of the block.

    MLflow exports both to the environment, where a later stage would take them for the user's.
    """
    previous = {name: os.environ.get(name) for name in _MLFLOW_VARIABLES}
    try:
        mlflow.set_tracking_uri(uri)
        mlflow.set_experiment(experiment_id=experiment)
        yield
    finally:
        mlflow.set_tracking_uri(None)
        for name, value in previous.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _dvc_experiment_name() -> str | None:
    return os.environ.get("DVC_EXP_NAME")


def _git_commit(folder: Path) -> str:
    """Return the hash of HEAD, or an empty string if there is none."""
    if not shutil.which("git"):
        return ""
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.strip()
