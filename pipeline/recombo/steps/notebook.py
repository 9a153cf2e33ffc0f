"""The stages' progress in a notebook's cell. Anywhere else it shows nothing."""

import sys
import time
from collections.abc import Callable
from typing import Any

from recombo.core.record import Progress, Record


class CellProgress:
    def __init__(self, stages: int) -> None:
        ipython = sys.modules.get("IPython")
        is_notebook = ipython and hasattr(ipython.get_ipython(), "kernel")
        self._cell: Any = ipython.display.DisplayHandle() if ipython and is_notebook else None
        self._stages, self._done, self._shown = stages, list[str](), ""

    def run(self, name: str, stage: Callable[[Progress], Record]) -> Record:
        title, started = f"{len(self._done) + 1}/{self._stages} {name}", time.monotonic()
        self._show(f"{title} …")
        outcome = "did not finish"
        try:
            record = stage(lambda done, total: self._show(f"{title} … {done / total:.0%}"))
            outcome = record.summary
            return record
        finally:
            self._done.append(f"{title} ({time.monotonic() - started:.0f} s): {outcome}")
            self._show()

    def _show(self, *latest: str) -> None:
        text = "\n".join([*self._done, *latest])
        if self._cell and text != self._shown:
            show = self._cell.update if self._shown else self._cell.display
            show({"text/plain": text}, raw=True)
            self._shown = text
