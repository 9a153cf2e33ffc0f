"""Progress reports and bars, and the record of results that a stage returns."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from recombo.core.errors import ArgumentError

# A callback that takes the amount of work done and the total.
Progress = Callable[[float, float], None]

# Stack of messages that explain why progress has paused. The console shows the last one.
STATUS: list[str] = []
BAR_LAYOUT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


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
    # For a trial: whether its run stays open.
    is_running: bool = False
    # Parameters of the whole study, logged to the parent MLflow run.
    study_params: dict[str, Any] = field(default_factory=dict)
    study_metrics: dict[str, float] = field(default_factory=dict)
    artifacts: list[Path] = field(default_factory=list)
    models: dict[str, Path] = field(default_factory=dict)


# A callback for live metrics while a stage runs. It may get the same point more than once.
Log = Callable[[Record], None]


def no_log(record: Record) -> None:
    """The default logging callback, which discards the record."""


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


def shows_bar(verbose: Any, is_long: bool) -> bool:
    """ "auto" shows all bars in a terminal or a notebook, and elsewhere only the long ones."""
    if isinstance(verbose, Integral):
        return bool(verbose)
    if verbose != "auto":
        raise ArgumentError(f'verbose should be "auto", True or False, not {verbose!r:.60}.')
    return is_long or sys.stderr.isatty() or in_notebook()


@contextmanager
def progress_bar(title: str, is_shown: bool) -> Iterator[Progress]:
    """Yields the callback of one step. Its bar appears at the first call, and is erased."""
    from tqdm import tqdm

    bars: list[Any] = []

    def update(done: float, total: float) -> None:
        if not bars:
            bars.append(tqdm(desc=title, total=100, bar_format=BAR_LAYOUT, leave=False))
        bars[0].set_postfix_str("".join(STATUS[-1:]), refresh=False)
        bars[0].update(round(100 * done / total) - bars[0].n)

    try:
        yield update if is_shown else no_progress
        for bar in bars:
            bar.n = bar.total
            bar.refresh()
    finally:
        for bar in bars:
            bar.close()
