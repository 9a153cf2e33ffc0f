"""Logs a study to MLflow as one parent run, with a child run for each stage and each trial."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from uuid import uuid4

import mlflow
from mlflow.entities import Dataset, DatasetInput, InputTag
from mlflow.exceptions import MlflowException

from recombo import __version__
from recombo.backends.tracking.sender import KnownRun, Sender, milliseconds
from recombo.backends.tracking.signature import model_signature
from recombo.backends.tracking.store import TRACKING_ERRORS, Store
from recombo.core.errors import RecomboError, without_passwords
from recombo.core.files import PACKAGE, content_hash, read_json, write_json
from recombo.core.params import flatten_params
from recombo.core.progress import Record, status
from recombo.core.sections import Serving
from recombo.data.study import Study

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
# How long a stage waits, at its start and its end, for a server that has answered before.
_PATIENCE_SECONDS = 300
_STATE_FILE = "mlflow.json"
_STUDY_TAG = "recombo.study"
_MLFLOW_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID")


class StageRun:
    """The MLflow run of one stage, nested under the study's current parent run.

    A new parent is created if the settings or code have changed, or if the stage has already
    finished under the current one, since MLflow params cannot change. Otherwise a stage that was
    stopped goes on in its own run, and in those of its trials.
    """

    def __init__(self, study: Study, stage: str) -> None:
        self._study = study
        self._stage = stage
        self._state_path = study.scratch / _STATE_FILE
        self._state: dict[str, Any] = {}
        with suppress(RecomboError):
            self._state = read_json(self._state_path)
        self._tags = {"recombo.version": __version__, _STUDY_TAG: study.id, **_source_tags(study)}
        # Until the store is resolved, this only names it in error messages.
        self._uri = study.settings.tracking.uri or "MLFLOW_TRACKING_URI"
        self._patiently(self._open)
        self._sender = Sender(stage, self._stage_runs, self._create_child)
        self.log = self._sender.log

    def _open(self) -> None:
        store = Store.of(self._study)
        self._uri = store.uri
        self._client, self._experiment = store.open(self._study.settings.tracking.experiment)
        # End the runs that a killed process left open.
        for run in self._search_runs("attributes.status = 'RUNNING'"):
            self._client.set_terminated(run.info.run_id, "KILLED")
        self._find_or_create_parent()
        self._client.update_run(self.parent, "RUNNING")
        run = self._stage_runs().get(self._stage) or self._create_child(self._stage, milliseconds())
        run.set_open(True, milliseconds())
        self._run = run.id

    def _patiently(self, action: Callable[[], None]) -> None:
        """Repeats the action while a server that has answered before is down."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return action()
            except (*TRACKING_ERRORS, ImportError) as error:
                is_refusal = (
                    isinstance(error, MlflowException) and error.get_http_status_code() < 500
                )
                has_answered = self._state.get("store") == content_hash(self._uri)
                may_return = self._uri.startswith("http") and has_answered and not is_refusal
                if not may_return or time.monotonic() > deadline:
                    # A database's address in MLFLOW_TRACKING_URI may hold its password.
                    cause = without_passwords(f"{self._uri}: {str(error).strip().splitlines()[0]}")
                    raise RecomboError(
                        f"Cannot track to {cause[:400]}. Check tracking.uri and its server, "
                        "then run again: finished work is kept."
                    ) from None
            with status("waiting for the tracking server"):
                time.sleep(2)

    def _search_runs(self, condition: str) -> list[Any]:
        """Return this study's runs that match an MLflow filter."""
        query = f"tags.`{_STUDY_TAG}` = '{self._study.id}' and {condition}"
        return list(self._client.search_runs([self._experiment], query, max_results=50_000))

    def _stage_runs(self) -> dict[str, KnownRun]:
        """The runs of this stage and of its trials, by name."""
        condition = f"tags.`mlflow.parentRunId` = '{self.parent}' and tags.stage = '{self._stage}'"
        return {r.info.run_name: KnownRun.of(self._client, r) for r in self._search_runs(condition)}

    def _find_or_create_parent(self) -> None:
        params, experiment = self._study.settings.to_params(), self._tags.get("dvc.experiment")
        key = content_hash(self._uri, params, self._study.code_hash(), experiment)
        can_go_on = self._state.get("key") == key and self._stage not in self._state["finished"]
        if can_go_on and self._search_runs(f"attributes.run_id = '{self._state['parent']}'"):
            self.parent = self._state["parent"]
            return
        name = f"{self._study.name} {experiment or uuid4().hex[:6]}"
        run = self._client.create_run(self._experiment, tags=self._tags, run_name=name)
        self.parent = run.info.run_id
        KnownRun.of(self._client, run).send(Record(params=flatten_params(params)), milliseconds())
        store = content_hash(self._uri)
        self._state = {"key": key, "store": store, "parent": self.parent, "finished": []}
        write_json(self._state_path, self._state)

    def _create_child(self, name: str, timestamp: int) -> KnownRun:
        tags = self._tags | {"mlflow.parentRunId": self.parent, "stage": self._stage}
        run = self._client.create_run(self._experiment, timestamp, tags, name)
        return KnownRun.of(self._client, run)

    def finish(self, record: Record) -> None:
        """Log the rest of the stage's record, with its artifacts and models, and end its run."""
        self._sender.stop()
        self.log(record)
        self._patiently(self._sender.flush)
        self._patiently(lambda: self._log_to_parent(record))
        self._state["finished"].append(self._stage)
        write_json(self._state_path, self._state)
        self._patiently(lambda: self._end("FINISHED"))

    def _log_to_parent(self, record: Record) -> None:
        parent = self._client.get_run(self.parent)
        of_study = Record(params=record.study_params, metrics=record.study_metrics)
        KnownRun.of(self._client, parent).send(of_study, milliseconds())
        if not parent.inputs.dataset_inputs:
            self._log_splits()
        for path in record.artifacts:
            self._client.log_artifact(self.parent, str(path))
        for name, folder in record.models.items():
            if f"recombo.{name}_uri" not in parent.data.tags:
                self._log_model(name, folder)

    def _log_splits(self) -> None:
        inputs, splits = [], self._study.splits
        for repeat, facts in enumerate(splits.facts()):
            for split, digest in facts["hashes"].items():
                self._client.set_tag(self.parent, f"split_hash.{repeat}.{split}", digest)
                path = splits.path(repeat, split).relative_to(self._study.folder)
                source = json.dumps({"uri": str(path)})
                dataset = Dataset(f"{split}.{repeat}", digest[:32], "local", source)
                inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", split)]))
        self._client.log_inputs(self.parent, inputs)

    def fail(self, status: str) -> None:
        """End the run with `status`. Tracking errors are ignored, so as not to hide the stage's."""
        self._sender.stop()
        with suppress(*TRACKING_ERRORS, OSError):
            self._sender.flush()
            for run in self._stage_runs().values():
                if run.status == "RUNNING":
                    self._client.set_terminated(run.id, status)
            self._end(status)

    def _end(self, status: str) -> None:
        # The parent ends with each stage, because DVC may have no further stage to run.
        self._client.set_terminated(self._run, status)
        self._client.set_terminated(self.parent, status)

    def _log_model(self, name: str, folder: Path) -> None:
        arguments = pyfunc_arguments(folder, self._study.settings.serving)
        # MLflow links a model to the metrics at its step. Step 0's test scores are `model`'s.
        step = 0 if name == "model" else 1
        with _active_experiment(self._uri, self._experiment), mlflow.start_run(self.parent):
            logged = mlflow.pyfunc.log_model(name=name, step=step, **arguments)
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


def _source_tags(study: Study) -> dict[str, str]:
    """The DVC experiment, the commit, and whether the study's files differ from that commit."""

    def git(*arguments: str) -> str:
        done = subprocess.run(["git", *arguments], cwd=study.folder, capture_output=True)
        return done.stdout.decode(errors="replace").strip()

    tags = {"dvc.experiment": name} if (name := os.environ.get("DVC_EXP_NAME")) else {}
    if shutil.which("git") and (commit := git("rev-parse", "--verify", "--quiet", "HEAD")):
        # A run itself rewrites the lock file.
        is_dirty = bool(git("status", "--porcelain", "--", ".", ":!dvc.lock"))
        tags |= {
            "mlflow.source.git.commit": commit,
            "mlflow.source.git.dirty": str(is_dirty).lower(),
        }
    return tags
