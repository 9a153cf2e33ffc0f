"""Starts servers and runs for a test, and ends them again: only its own descendants, each by id."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache

import psutil

from support import environment

# The user `nobody`, who can signal no one else's process, and may still use the test's files.
_AS_NOBODY = (
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--securebits=+no_setuid_fixup", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
)
_GIVEN_PORTS = set()


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while (asked := time.monotonic()) < deadline:
        if found := condition():
            return found
        # A costly question is asked less often, to leave the cores to the work.
        time.sleep(min(1, max(0.05, 10 * (time.monotonic() - asked))))
    raise TimeoutError("gave up waiting")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if port in _GIVEN_PORTS:
        return free_port()
    _GIVEN_PORTS.add(port)
    return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@cache
def unprivileged():
    """A prefix for a command. It is empty where the tests are not root's to begin with."""
    can = shutil.which("setpriv") and not subprocess.run([*_AS_NOBODY, "true"]).returncode
    return _AS_NOBODY if can else ()


class Started:
    """A command and its descendants. `inside` is a prefix that runs with the test's privileges.

    A psutil.Process is an id and a start time, so it never signals a later owner of the id.
    """

    def __init__(self, arguments, log, cwd=None, variables=(), inside=()):
        self.log = log
        with log.open("w") as file:
            self.process = psutil.Popen(
                list(map(str, [*inside, *unprivileged(), *arguments])),
                cwd=cwd,
                env={**environment(), **dict(variables)},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._known = {self.process}

    def wait_until(self, condition):
        def is_met():
            assert self.process.poll() is None, self.log.read_text()
            self.family()
            return condition()

        return wait_for(is_met)

    def printed(self, words):
        return self.wait_until(lambda: words in self.log.read_text())

    def status(self):
        """Waits for its end."""
        wait_for(lambda: (self.family(), self.process.poll() is not None)[1], 600)
        return self.process.returncode

    def family(self):
        """Those that are alive. One that has been seen stays known after its parent's end."""
        alive = set()
        for process in self._known:
            with suppress(psutil.Error):
                if process not in alive and process.is_running():
                    alive |= {process, *process.children(recursive=True)}
        self._known = set()
        for process in alive:
            with suppress(psutil.Error):
                self._known |= {process} if process.status() != psutil.STATUS_ZOMBIE else set()
        return self._known

    def kill(self):
        # They are stopped first, so that none starts another unseen.
        stopped = set()
        while fresh := self.family() - stopped:
            for process in fresh:
                with suppress(psutil.Error):
                    process.suspend()
            stopped |= fresh
        for process in stopped:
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
