"""Terminal output: tables, progress bars, and redirection of other output to log files."""

import io
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rich.console import Console
from tqdm import tqdm

from recombo.core.progress import BAR_LAYOUT, STATUS, Progress

_SECONDS_BETWEEN_LINES = 20
_LINE_LAYOUT = "  {desc}: {percentage:.0f}% after {elapsed}, {remaining} left{postfix}"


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


@contextmanager
def show_progress(console: Console, name: str) -> Iterator[Progress]:
    """Yield a progress callback. It draws a bar on a terminal, and otherwise prints lines."""
    is_bar, finished = console.is_terminal, threading.Event()
    file, layout = (console.file, BAR_LAYOUT) if is_bar else (io.StringIO(), _LINE_LAYOUT)
    bar = tqdm(
        desc=name, total=100, file=file, bar_format=layout, leave=False, dynamic_ncols=is_bar
    )

    def redraw() -> None:
        while not finished.wait(0.5 if is_bar else _SECONDS_BETWEEN_LINES):
            bar.set_postfix_str("".join(STATUS[-1:]))
            if not is_bar:
                console.print(str(bar))

    threading.Thread(target=redraw, daemon=True).start()
    try:
        yield lambda done, total: bar.update(round(100 * done / total) - bar.n)
    finally:
        finished.set()
        bar.close()
