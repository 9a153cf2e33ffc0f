"""Logs a study to MLflow as one parent run, with a child run for each stage and each trial."""

import json
import os
import shutil
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

import mlflow
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor

from recombo import __version__
from recombo.backends.tracking.logged_model import pyfunc_arguments
from recombo.backends.tracking.store import TRACKING_ERRORS, Store
from recombo.core.errors import RecomboError, without_passwords
from recombo.core.files import content_hash, read_json, write_json
from recombo.core.params import flatten_params
from recombo.core.progress import Record, status
from recombo.data.study import Study

# How long a stage waits, at its start and its end, for a server that has answered before.
_PATIENCE_SECONDS = 300
_SECONDS_BETWEEN_LOAD_POINTS = 5
_MAX_PARAM_LENGTH = 6000
_STUDY_TAG = "recombo.study"


def _milliseconds() -> int:
    return int(1000 * time.time())


class _Run:
    """An MLflow run that knows what it holds already, so that nothing is sent to it twice."""

    def __init__(self, client: Any, run: Any) -> None:
        self._client = client
        self._id = run.info.run_id
        self._status = run.info.status
        self._params = set(run.data.params)
        self._earlier_metrics = list(run.data.metrics)

    @cached_property
    def _points(self) -> set[tuple[str, int]]:
        """The name and step of every point. A resumed run reads them from the server."""
        histories = (self._client.get_metric_history(self._id, n) for n in self._earlier_metrics)
        return {(metric.key, metric.step) for history in histories for metric in history}

    def send(self, record: Record, timestamp: int) -> None:
        curves = [*record.curves.items(), ("", [{"step": 0, **record.metrics}])]
        metrics = [
            Metric(prefix + name, value, timestamp, int(point["step"]))
            for prefix, curve in curves
            for point in curve
            for name, value in point.items()
            if name != "step" and (prefix + name, point["step"]) not in self._points
        ]
        params = [
            Param(name, str(value)[:_MAX_PARAM_LENGTH])
            for name, value in record.params.items()
            if name not in self._params
        ]
        if metrics or params:
            self._client.log_batch(self._id, metrics, params)
            self._params.update(record.params)
            self._points.update((metric.key, metric.step) for metric in metrics)

    def set_open(self, is_open: bool, timestamp: int) -> None:
        if (status := "RUNNING" if is_open else "FINISHED") != self._status:
            self._client.set_terminated(self._id, status, timestamp)
            self._status = status


class StageRun:
    """The MLflow run of one stage, nested under the study's current parent run.

    A new parent is created if the settings or code have changed, or if the stage has already
    finished under the current one, since MLflow params cannot change. Otherwise a stage that was
    stopped goes on in its own run, and in those of its trials.

    Records are queued and sent from a thread, so that no server can hold up training.
    """

    def __init__(self, study: Study, stage: str) -> None:
        self._study = study
        self._stage = stage
        self._state_path = study.scratch / "mlflow.json"
        self._state: dict[str, Any] = {}
        with suppress(RecomboError):
            self._state = read_json(self._state_path)
        self._tags = {"recombo.version": __version__, _STUDY_TAG: study.id, **_source_tags(study)}
        # Until the store is resolved, this only names it in error messages.
        self._uri = study.settings.tracking.uri or "MLFLOW_TRACKING_URI"
        self._queue: deque[tuple[Record, int]] = deque()
        self._patiently(self._open)
        self._is_stopped = threading.Event()
        self._sender = threading.Thread(target=self._send_until_stopped, daemon=True)
        self._sender.start()

    def _open(self) -> None:
        store = Store.of(self._study)
        self._uri = store.uri
        self._client, self._experiment = store.open(self._study.settings.tracking.experiment)
        # A killed process leaves its runs open.
        self._end_open_runs("KILLED")
        self._find_or_create_parent()
        self._client.update_run(self.parent, "RUNNING")
        self._children: dict[str, _Run] | None = None
        self._child(self._stage, _milliseconds()).set_open(True, _milliseconds())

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

    def _end_open_runs(self, status: str) -> None:
        for run in self._search_runs("attributes.status = 'RUNNING'"):
            self._client.set_terminated(run.info.run_id, status)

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
        _Run(self._client, run).send(Record(params=flatten_params(params)), _milliseconds())
        store = content_hash(self._uri)
        self._state = {"key": key, "store": store, "parent": self.parent, "finished": []}
        write_json(self._state_path, self._state)

    def _child(self, name: str, timestamp: int) -> _Run:
        """Find or create the run of this stage, or of one of its trials."""
        tags = {"mlflow.parentRunId": self.parent, "stage": self._stage}
        if self._children is None:
            found = self._search_runs(" and ".join(f"tags.`{k}` = '{v}'" for k, v in tags.items()))
            self._children = {run.info.run_name: _Run(self._client, run) for run in found}
        if name not in self._children:
            run = self._client.create_run(self._experiment, timestamp, self._tags | tags, name)
            self._children[name] = _Run(self._client, run)
        return self._children[name]

    def log(self, record: Record) -> None:
        self._queue.append((record, _milliseconds()))

    def _send_until_stopped(self) -> None:
        """Send the queue once a second, and now and then add this node's load to it."""
        monitors, last_measured = [CPUMonitor()], time.time()
        with suppress(ImportError, RuntimeError):
            monitors.append(GPUMonitor())
        while not self._is_stopped.wait(1):
            if time.time() - last_measured >= _SECONDS_BETWEEN_LOAD_POINTS:
                # The step is the Unix time, so that it keeps rising when a stage resumes.
                point = {"step": (last_measured := time.time()) // 1}
                for monitor in monitors:
                    monitor.collect_metrics()
                    point |= monitor.aggregate_metrics()
                    monitor.clear_metrics()
                self.log(Record(curves={"system/": [point]}))
            with suppress(*TRACKING_ERRORS):
                self._flush()

    def _stop_sender(self) -> None:
        self._is_stopped.set()
        self._sender.join()

    def _flush(self) -> None:
        """Send all that is queued. After an error, a further call goes on from there."""
        try:
            while self._queue:
                record, timestamp = self._queue[0]
                self._child(self._stage, timestamp).send(record, timestamp)
                for name, trial in record.trials.items():
                    self._child(name, timestamp).send(trial, timestamp)
                    self._child(name, timestamp).set_open(trial.is_running, timestamp)
                self._queue.popleft()
        except BaseException:
            # The failed request may have arrived all the same, so the server must be asked again.
            self._children = None
            raise

    def finish(self, record: Record) -> None:
        """Log the rest of the stage's record, with its artifacts and models, and end its run."""
        self._stop_sender()
        self.log(record)
        self._patiently(self._flush)
        self._patiently(lambda: self._log_to_parent(record))
        self._state["finished"].append(self._stage)
        write_json(self._state_path, self._state)
        # The parent ends with each stage, because DVC may have no further stage to run.
        self._patiently(lambda: self._end_open_runs("FINISHED"))

    def fail(self, status: str) -> None:
        """End the run with `status`. Tracking errors are ignored, so as not to hide the stage's."""
        self._stop_sender()
        with suppress(*TRACKING_ERRORS, OSError):
            self._flush()
            self._end_open_runs(status)
            # Logging a model marks the parent run as FINISHED, so set its status explicitly.
            self._client.set_terminated(self.parent, status)

    def _log_to_parent(self, record: Record) -> None:
        parent = self._client.get_run(self.parent)
        of_study = Record(params=record.study_params, metrics=record.study_metrics)
        _Run(self._client, parent).send(of_study, _milliseconds())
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

    def _log_model(self, name: str, folder: Path) -> None:
        arguments = pyfunc_arguments(folder, self._study.settings.serving)
        # MLflow links a model to the metrics at its step. Step 0's test scores are `model`'s.
        step = 0 if name == "model" else 1
        users_uri = os.environ.get("MLFLOW_TRACKING_URI")
        mlflow.set_tracking_uri(self._uri)
        try:
            with mlflow.start_run(self.parent):
                logged = mlflow.pyfunc.log_model(name=name, step=step, **arguments)
        finally:
            # MLflow exports the URI to the environment, where it would be taken for the user's.
            mlflow.set_tracking_uri(users_uri)
        self._client.set_tag(self.parent, f"recombo.{name}_uri", logged.model_uri)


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
