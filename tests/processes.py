"""Starts servers and runs for a test, and ends them again by their ids."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from uuid import uuid4

import psutil

from support import environment

_MARK = "RECOMBO_TEST_MARK"


def wait_for(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while (asked := time.monotonic()) < deadline:
        if found := condition():
            return found
        # A costly question is asked less often, to leave the cores to the work.
        time.sleep(min(1, max(0.05, 10 * (time.monotonic() - asked))))
    raise TimeoutError("gave up waiting")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Started:
    """A command and all that it starts, which inherit a mark in their environment."""

    def __init__(self, arguments, log, cwd=None, variables=()):
        self.log, self._mark, self._known = log, uuid4().hex, set()
        with log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, arguments)),
                cwd=cwd,
                env={**environment(), **dict(variables), _MARK: self._mark},
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until(self, condition):
        def is_met():
            assert self.process.poll() is None, self.log.read_text()
            return condition()

        return wait_for(is_met)

    def family(self):
        """Those that are alive. Ray's workers overwrite their environment, but keep the session."""
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_marked = process.environ().get(_MARK) == self._mark
                if is_marked or os.getsid(process.pid) == self.process.pid:
                    self._known |= {process, *process.children(recursive=True)}
        alive = []
        for process in self._known:
            with suppress(psutil.Error):
                alive += [process] * (process.is_running() and process.status() != "zombie")
        return alive

    def kill(self):
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


@contextmanager
def running(arguments, log, port=None, **options):
    started = Started(arguments, log, **options)
    try:
        if port:
            started.wait_until(lambda: is_listening(port))
        yield started
    finally:
        started.kill()
