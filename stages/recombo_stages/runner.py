"""Runs stages in this process: with progress, a log file each, tracking and a clear failure."""

import importlib
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from recombo.core.errors import RecomboError, explained
from recombo.core.params import load_settings
from recombo.core.record import Progress, Record
from recombo.experiment.study import Study
from recombo_stages.console import diverted_output, send_output_to, showing_progress

if TYPE_CHECKING:
    from recombo.cluster.runtime import Cluster

MISTAKE, STOPPED = 2, 130


class Runner:
    """Its stages share one Ray, and one import of PyTorch and MLflow."""

    def __init__(self, folder: Path, console: Console, stack: ExitStack, alone: bool) -> None:
        self._folder, self._console, self._stack = folder, console, stack
        self._cluster: Cluster | None = None
        self._has_later_stages = not alone

    def run(self, name: str) -> int:
        """The exit status."""
        log, started = Path(".recombo/logs", f"{name}.log"), time.monotonic()
        try:
            send_output_to(self._folder / log)
            with showing_progress(self._console, name) as progress:
                record = self._tracked(name, progress)
        except KeyboardInterrupt:
            self._console.print(f"Stopped in {name}. Run again to go on from there.")
            return STOPPED
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
                # Ray keeps its logs when it hears of the error.
                self._stack.__exit__(type(error), error, None)
            if isinstance(error, RecomboError | OSError):
                self._console.print(f"Error in {name}: {explained(error)}")
                return MISTAKE
            cause = (str(error).strip().splitlines() or [""])[-1]
            self._console.print(f"{name} failed: {type(error).__name__}: {cause}\nSee {log}.")
            return 1
        self._console.print(f"{name} ({time.monotonic() - started:.0f} s): {record.summary}")
        of_machines = self._cluster.notes if self._cluster else []
        for note in (*record.notes, *of_machines):
            self._console.print(f"  Note: {note}")
        of_machines.clear()
        return 0

    def _tracked(self, name: str, progress: Progress) -> Record:
        from recombo.cluster.runtime import Cluster
        from recombo.tracking.runs import StageRun
        from recombo_stages.ahead import work_ahead

        study = Study(self._folder, load_settings(self._folder / "params.yaml"))
        if self._cluster is None:
            sys.path[:0] = map(str, study.plugin_folders)
            self._cluster = self._stack.enter_context(Cluster(study))
        if self._has_later_stages:
            work_ahead(name, study, self._cluster)
        run = StageRun(study, name)
        try:
            stage = importlib.import_module(f"recombo_stages.{name}")
            record: Record = stage.run(study, self._cluster, progress)
            run.finish(record)
        except BaseException as error:
            run.fail("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        return record


@contextmanager
def stage_runner(folder: Path, alone: bool = False) -> Iterator[Runner]:
    """While it lasts, SIGTERM stops the work as Ctrl-C does. `alone` is for a single stage."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with diverted_output() as console, ExitStack() as stack:
            yield Runner(folder, console, stack, alone)
    finally:
        signal.signal(signal.SIGTERM, before)
