"""What a stage has to tell: its progress, its result in a line, and what to track."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Called with the amount of work done, and the total.
Progress = Callable[[float, float], None]


# What the stage does while its progress stands still. The console shows the latest.
STATUS: list[str] = []


@contextmanager
def status(text: str) -> Iterator[None]:
    STATUS.append(text)
    try:
        yield
    finally:
        STATUS.remove(text)


def quietly(done: float, total: float) -> None:
    pass


def phase_of(progress: Progress, number: int, phases: int) -> Progress:
    """Reports one of several equal phases as a part of the whole."""
    return lambda done, total: progress(number + done / total, phases)


@dataclass
class Record:
    summary: str = ""
    notes: list[str] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    # Each point has a "step". The key is a prefix for the names of its other values.
    curves: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    trials: dict[str, "Record"] = field(default_factory=dict)
    # These describe the whole study, and go to its parent run.
    study_metrics: dict[str, float] = field(default_factory=dict)
    artifacts: list[Path] = field(default_factory=list)
    models: dict[str, Path] = field(default_factory=dict)
