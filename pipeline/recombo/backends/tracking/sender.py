"""Sends a stage's metrics to MLflow from a thread, so that no server can hold up training."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mlflow.entities import Metric, Param
from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor

from recombo.backends.tracking.store import TRACKING_ERRORS
from recombo.core.progress import Record

_MAX_PARAM_LENGTH = 6000
_SECONDS_BETWEEN_SENDS = 1
_SECONDS_BETWEEN_SYSTEM_METRICS = 5


def milliseconds() -> int:
    return int(1000 * time.time())


@dataclass
class KnownRun:
    """What an MLflow run holds already. Nothing is sent to it twice."""

    client: Any
    id: str
    status: str
    params: set[str]
    # The steps of each metric. None until they have been read from the server.
    steps: dict[str, set[int] | None] = field(default_factory=dict)

    @classmethod
    def of(cls, client: Any, run: Any) -> "KnownRun":
        params, steps = set(run.data.params), dict.fromkeys(run.data.metrics)
        return cls(client, run.info.run_id, run.info.status, params, steps)

    def _steps_of(self, name: str) -> set[int]:
        if (steps := self.steps.setdefault(name, set())) is None:
            history = self.client.get_metric_history(self.id, name)
            steps = self.steps[name] = {metric.step for metric in history}
        return steps

    def send(self, record: Record, timestamp: int) -> None:
        curves = [*record.curves.items(), ("", [{"step": 0, **record.metrics}])]
        metrics = [
            Metric(prefix + name, value, timestamp, int(point["step"]))
            for prefix, curve in curves
            for point in curve
            for name, value in point.items()
            if name != "step" and point["step"] not in self._steps_of(prefix + name)
        ]
        params = [
            Param(name, str(value)[:_MAX_PARAM_LENGTH])
            for name, value in record.params.items()
            if name not in self.params
        ]
        if metrics or params:
            self.client.log_batch(self.id, metrics, params)
        self.params.update(record.params)
        for metric in metrics:
            self._steps_of(metric.key).add(metric.step)

    def set_open(self, is_open: bool, timestamp: int) -> None:
        if (status := "RUNNING" if is_open else "FINISHED") != self.status:
            self.client.set_terminated(self.id, status, timestamp)
            self.status = status


class Sender:
    """Queues records for the runs of a stage and its trials, and adds this node's load."""

    def __init__(
        self,
        stage: str,
        find_runs: Callable[[], dict[str, KnownRun]],
        create_run: Callable[[str, int], KnownRun],
    ) -> None:
        self._stage = stage
        self._find_runs = find_runs
        self._create_run = create_run
        self._runs: dict[str, KnownRun] | None = None
        self._queue: deque[tuple[Record, int]] = deque()
        self._is_stopped = threading.Event()
        self._threads = [
            threading.Thread(target=target, daemon=True) for target in (self._send, self._measure)
        ]
        for thread in self._threads:
            thread.start()

    def log(self, record: Record) -> None:
        self._queue.append((record, milliseconds()))

    def _send(self) -> None:
        while not self._is_stopped.wait(_SECONDS_BETWEEN_SENDS):
            with suppress(*TRACKING_ERRORS):
                self.flush()

    def _measure(self) -> None:
        monitors = [CPUMonitor()]
        with suppress(ImportError, RuntimeError):
            monitors.append(GPUMonitor())
        while not self._is_stopped.wait(_SECONDS_BETWEEN_SYSTEM_METRICS):
            # The clock numbers the points, so that those of a resumed stage come later.
            point = {"step": time.time() // 1}
            for monitor in monitors:
                monitor.collect_metrics()
                point |= monitor.aggregate_metrics()
                monitor.clear_metrics()
            self.log(Record(curves={"system/": [point]}))

    def stop(self) -> None:
        """Ends the threads. Whatever is still queued waits for `flush`."""
        self._is_stopped.set()
        for thread in self._threads:
            thread.join()

    def flush(self) -> None:
        """Sends all that is queued. After an error, a further call goes on from there."""
        # A request that failed may have arrived all the same, so the server is then asked again.
        runs, self._runs = self._runs or self._find_runs(), None
        while self._queue:
            record, timestamp = self._queue[0]
            runs[self._stage].send(record, timestamp)
            for name, trial in record.trials.items():
                if name not in runs:
                    runs[name] = self._create_run(name, timestamp)
                runs[name].send(trial, timestamp)
                runs[name].set_open(trial.is_running, timestamp)
            self._queue.popleft()
        self._runs = runs
