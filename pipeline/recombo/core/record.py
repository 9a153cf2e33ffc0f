"""Progress reporting, and the record of results that a stage returns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# A callback that takes the amount of work done and the total.
Progress = Callable[[float, float], None]

# Stack of messages that explain why progress has paused. The console shows the last one.
STATUS: list[str] = []


@contextmanager
def status(text: str) -> Iterator[None]:
    """Show `text` on the console for the duration of the block."""
    STATUS.append(text)
    try:
        yield
    finally:
        STATUS.remove(text)


def no_progress(done: float, total: float) -> None:
    """A progress callback that does nothing."""


def phase_progress(progress: Progress, number: int, phases: int) -> Progress:
    """Return a callback for phase `number` (from 0) of `phases` equal parts of `progress`."""
    return lambda done, total: progress(number + done / total, phases)


def span_progress(progress: Progress, start: float, end: float) -> Progress:
    """Return a callback for the part of `progress` between two fractions of the whole."""
    return lambda done, total: progress(start + (end - start) * done / total, 1)


@dataclass
class Record:
    """What a stage reports: a summary line and notes to print, and values to log to MLflow."""

    summary: str = ""
    notes: list[str] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    # Lists of points, each with a "step" and metric values. The key prefixes the metric names.
    curves: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    trials: dict[str, "Record"] = field(default_factory=dict)
    # Metrics of the whole study, logged to the parent MLflow run.
    study_metrics: dict[str, float] = field(default_factory=dict)
    artifacts: list[Path] = field(default_factory=list)
    models: dict[str, Path] = field(default_factory=dict)
