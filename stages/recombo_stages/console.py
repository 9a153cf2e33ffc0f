"""Terminal output: tables, progress bars, and redirection of other output to log files."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import (
    BarColumn,
    ProgressColumn,
    SpinnerColumn,
    Task,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.progress import Progress as ProgressBar
from rich.text import Text

from recombo.core.progress import STATUS, Progress

_SECONDS_BETWEEN_LINES = 20


def plain_console(file: IO[str] | None = None) -> Console:
    """Return a console that prints labels and paths literally, never as Rich markup."""
    return Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format a table without wrapping. The first column is left-aligned, the rest right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


@contextmanager
def preserve_terminal() -> Iterator[Console]:
    """Yield a console that `redirect_output` does not affect, and undo any redirection on exit."""
    with (
        os.fdopen(os.dup(1), "w") as stdout,
        os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace") as stderr,
    ):
        try:
            yield plain_console(file=stderr)
        finally:
            _replace_streams(stdout.fileno(), stderr.fileno())


def redirect_output(log: Path) -> None:
    """Send stdout and stderr to a file, for this process and any that it starts later."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as file:
        _replace_streams(file.fileno(), file.fileno())


def _replace_streams(stdout_fd: int, stderr_fd: int) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    os.dup2(stdout_fd, 1)
    os.dup2(stderr_fd, 2)


def _notes(task: Task) -> list[str]:
    """The time left, once there is progress to go by, and the latest status."""
    seconds = task.time_remaining
    if not seconds:
        return STATUS[-1:]
    left = f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"
    return [f"about {left} left", *STATUS[-1:]]


class _StatusColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(", ".join(_notes(task)))


@contextmanager
def show_progress(console: Console, name: str) -> Iterator[Progress]:
    """Yield a progress callback. It draws a bar on a terminal, and otherwise prints lines."""
    bar = ProgressBar(
        SpinnerColumn(),
        TextColumn(name),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        _StatusColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(name, total=None)
    finished = threading.Event()
    started = time.monotonic()

    def print_lines() -> None:
        while not console.is_terminal and not finished.wait(_SECONDS_BETWEEN_LINES):
            elapsed = time.monotonic() - started
            line = f"  {name}: {bar.tasks[0].percentage:.0f}% after {elapsed:.0f} s"
            console.print(", ".join([line, *_notes(bar.tasks[0])]))

    threading.Thread(target=print_lines, daemon=True).start()
    try:
        with bar:
            yield lambda done, total: bar.update(task, completed=done, total=total)
    finally:
        finished.set()
