"""Progress bars for work that runs in the caller's process."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from recombo.core.arguments import ArgumentError
from recombo.core.record import Progress, no_progress

_LAYOUT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


@dataclass(frozen=True)
class ProgressBars:
    """Says which steps of a fit get a bar on stderr. By default none does."""

    shows_short_steps: bool = False
    shows_long_steps: bool = False

    @classmethod
    def for_verbose(cls, verbose: Any) -> "ProgressBars":
        """ "auto" shows all bars in a terminal or a notebook, and elsewhere only the long ones."""
        if isinstance(verbose, Integral):
            return cls(bool(verbose), bool(verbose))
        if verbose != "auto":
            raise ArgumentError(f'verbose should be "auto", True or False, not {verbose!r:.60}.')
        return cls(sys.stderr.isatty() or in_notebook(), True)

    @contextmanager
    def step(self, title: str, is_long: bool = False) -> Iterator[Progress]:
        """Yields the callback of one step. Its bar is erased when the step ends."""
        if not (self.shows_long_steps if is_long else self.shows_short_steps):
            yield no_progress
            return
        from tqdm import tqdm

        with tqdm(desc=title, total=100, bar_format=_LAYOUT, leave=False) as bar:
            yield lambda done, total: bar.update(round(100 * done / total) - bar.n)
            bar.n = bar.total
            bar.refresh()


NO_BARS = ProgressBars()
