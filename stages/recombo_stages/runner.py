"""Runs stages in this process, each with a progress bar, a log file and an MLflow run."""

import signal
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from recombo.backends.resources import Resources, cluster_address
from recombo.core.errors import RecomboError, error_message
from recombo.core.params import load_settings
from recombo.core.progress import Progress, Record
from recombo.data.study import Study
from recombo.steps import LACKED_GPU, load_step
from recombo_stages.console import preserve_terminal, redirect_output, show_progress

if TYPE_CHECKING:
    from recombo.backends.cluster.runtime import Cluster

_EXIT_USER_ERROR = 2
_EXIT_INTERRUPTED = 130


class Runner(ExitStack):
    """Runs stages one after another. They share one Ray connection and the imported libraries.

    Until it is closed, SIGTERM interrupts the work as Ctrl-C does.
    """

    def __init__(self, folder: Path, starts_early: bool = False) -> None:
        """With `starts_early`, Ray starts with the first stage, since later ones will need it."""
        super().__init__()
        self._starts_early = starts_early
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        self.callback(signal.signal, signal.SIGTERM, previous_handler)
        self._folder = folder
        self._console = self.enter_context(preserve_terminal())
        self._cluster: Cluster | None = None
        self._shown_notes: list[str] = []

    def has_gained_gpu(self, study: Study) -> bool:
        """Whether the encoder stayed frozen for lack of a GPU, and the study would now get one."""
        if not study.has(LACKED_GPU) or study.settings.model.finetune != "auto":
            return False
        if not cluster_address(study.settings):
            return Resources.detect().trains_on_gpus(study.settings)
        redirect_output(self._folder / ".recombo/logs/check.log")
        return self._cluster_of(study).start().trains_on_gpus(study.settings)

    def _cluster_of(self, study: Study) -> "Cluster":
        from recombo.backends.cluster.runtime import Cluster

        if self._cluster is None:
            sys.path[:0] = map(str, study.plugin_folders)
            self._cluster = self.enter_context(Cluster(study))
        return self._cluster

    def run(self, name: str) -> int:
        """Run a stage, print its summary or its error, and return its exit status."""
        log = Path(".recombo/logs", f"{name}.log")
        started = time.monotonic()
        try:
            redirect_output(self._folder / log)
            with show_progress(self._console, name) as progress:
                record = self._run_with_tracking(name, progress)
        except KeyboardInterrupt:
            self._console.print(f"Stopped in {name}. Run again to resume.")
            return _EXIT_INTERRUPTED
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
                if self._cluster:
                    # Passing the error to the cluster's context manager makes it save Ray's logs.
                    self._cluster.__exit__(type(error), error, None)
            if isinstance(error, RecomboError | OSError):
                self._console.print(f"Error in {name}: {error_message(error)}")
                return _EXIT_USER_ERROR
            lines = str(error).strip().splitlines()
            cause = lines[-1] if lines else ""
            self._console.print(f"{name} failed: {type(error).__name__}: {cause}\nSee {log}.")
            return 1
        self._console.print(f"{name} ({time.monotonic() - started:.0f} s): {record.summary}")
        hardware_notes = self._cluster.resources.notes if self._cluster else []
        for note in (*record.notes, *(n for n in hardware_notes if n not in self._shown_notes)):
            self._console.print(f"  Note: {note}")
        self._shown_notes = hardware_notes
        return 0

    def _run_with_tracking(self, name: str, progress: Progress) -> Record:
        from recombo.backends.cluster.backend import RayBackend
        from recombo.backends.local import isolated_torch_state

        study = Study(self._folder, load_settings(self._folder / "params.yaml"))
        cluster = self._cluster_of(study)
        if self._starts_early and name != "evaluate":
            cluster.start_workers("recombo.steps.infer")
        # MLflow takes seconds to import, during which the workers start.
        from recombo.backends.tracking.runs import StageRun

        run = StageRun(study, name)
        try:
            step, study = load_step(name, study.settings), replace(study, tracked_run=run.parent)
            with (
                isolated_torch_state(threads=1),
                RayBackend(study, cluster, name, run.log) as backend,
            ):
                record = step(study, backend, progress)
            run.finish(record)
        except BaseException as error:
            run.fail("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        return record
