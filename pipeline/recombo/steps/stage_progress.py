"""The progress of `recombo.run`, in a notebook or a terminal. Anywhere else it shows nothing."""

import sys
import time
from collections.abc import Callable
from typing import Any

from recombo.core.progress_bars import ProgressBars, in_notebook
from recombo.core.record import Progress, Record


class StageProgress:
    """Shows a status line per stage in a notebook, or a progress bar in a terminal."""

    def __init__(self, stage_count: int) -> None:
        self._cell: Any = sys.modules["IPython"].display.DisplayHandle() if in_notebook() else None
        self._bars = ProgressBars(shows_short_steps=not self._cell and sys.stderr.isatty())
        self._stage_count = stage_count
        self._finished: list[str] = []
        self._text = ""

    def run(self, name: str, stage: Callable[[Progress], Record]) -> Record:
        title = f"{len(self._finished) + 1}/{self._stage_count} {name}"
        started = time.monotonic()
        self._show(f"{title} …")
        outcome = "did not finish"
        try:
            with self._bars.step(title) as bar:

                def report(done: float, total: float) -> None:
                    bar(done, total)
                    self._show(f"{title} … {done / total:.0%}")

                record = stage(report)
            outcome = record.summary
            return record
        finally:
            self._finished.append(f"{title} ({time.monotonic() - started:.0f} s): {outcome}")
            self._show()

    def _show(self, *current: str) -> None:
        text = "\n".join([*self._finished, *current])
        if self._cell and text != self._text:
            show = self._cell.update if self._text else self._cell.display
            show({"text/plain": text}, raw=True)
            self._text = text
