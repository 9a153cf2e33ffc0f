"""Runs one stage as DVC calls it: with progress, a log file, tracking and a clear failure."""

import importlib
import signal
import sys
import time
import traceback
from pathlib import Path

from recombo.config.params import load_settings
from recombo.errors import RecomboError
from recombo.files import write_text
from recombo.record import Progress, Record
from recombo.study import Study
from recombo_stages.console import divert_output, showing_progress

# DVC exits with 255 whatever a stage did, so the stage leaves its own status here.
STATUS_FILE = ".recombo/status"


def run_stage(name: str, folder: Path) -> int:
    log = Path(".recombo/logs", f"{name}.log")
    console, started = divert_output(folder / log), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with showing_progress(console, name) as progress:
            record = _tracked(name, Study(folder, load_settings(folder / "params.yaml")), progress)
    except (RecomboError, OSError) as error:
        traceback.print_exc()
        status, message = 2, f"Error in {name}: {error}"
    except KeyboardInterrupt:
        status, message = 130, f"Stopped in {name}. Run again to go on from there."
    except Exception as error:
        traceback.print_exc()
        cause = (str(error).strip().splitlines() or [""])[-1]
        status, message = 1, f"{name} failed: {type(error).__name__}: {cause}\nSee {log}."
    else:
        console.print(f"{name} ({time.monotonic() - started:.0f} s): {record.summary}")
        for note in record.notes:
            console.print(f"  Note: {note}")
        return 0
    console.print(message)
    write_text(folder / STATUS_FILE, str(status))
    return status


def _tracked(name: str, study: Study, progress: Progress) -> Record:
    from recombo.tracking.runs import StageRun

    sys.path[:0] = map(str, study.plugin_folders)
    run = StageRun(study, name)
    try:
        record: Record = importlib.import_module(f"recombo_stages.{name}").run(study, progress)
        run.finish(record)
    except BaseException as error:
        run.fail("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    return record
