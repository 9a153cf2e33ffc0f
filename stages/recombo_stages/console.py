"""What a stage shows on the terminal, while everything else goes to its log."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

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

from recombo.core.record import STATUS, Progress

_SECONDS_BETWEEN_LINES = 20


def plain_console(**options: object) -> Console:
    """Labels and paths are text, never markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, **options)  # type: ignore[arg-type]


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A plain table that is never wrapped: the first column to the left, the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


@contextmanager
def diverted_output() -> Iterator[Console]:
    """Yields the real terminal, and gives it back afterwards, wherever output was sent since."""
    with (
        os.fdopen(os.dup(1), "w") as output,
        os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace") as terminal,
    ):
        try:
            yield plain_console(file=terminal)
        finally:
            _point_output_at(output.fileno(), terminal.fileno())


def send_output_to(log: Path) -> None:
    """That of this process, and of those that it starts from now on."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as file:
        _point_output_at(file.fileno(), file.fileno())


def _point_output_at(output: int, errors: int) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    os.dup2(output, 1)
    os.dup2(errors, 2)


class _StatusColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text("".join(STATUS[-1:]))


@contextmanager
def showing_progress(console: Console, name: str) -> Iterator[Progress]:
    """A bar on a terminal; elsewhere, a line now and then."""
    columns = (
        SpinnerColumn(),
        TextColumn(name),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        _StatusColumn(),
    )
    bar = ProgressBar(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    task, finished, started = bar.add_task(name, total=None), threading.Event(), time.monotonic()

    def print_lines() -> None:
        while not console.is_terminal and not finished.wait(_SECONDS_BETWEEN_LINES):
            elapsed = time.monotonic() - started
            line = f"  {name}: {bar.tasks[0].percentage:.0f}% after {elapsed:.0f} s"
            console.print(", ".join([line, *STATUS[-1:]]))

    threading.Thread(target=print_lines, daemon=True).start()
    try:
        with bar:
            yield lambda done, total: bar.update(task, completed=done, total=total)
    finally:
        finished.set()
