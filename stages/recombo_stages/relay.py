"""Lets DVC's `recombo stage NAME` hand its work to the `recombo run` that started DVC.

That process has PyTorch and MLflow imported and Ray running, which would cost each stage seconds.
"""

import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO

_SOCKET, _FOLDER = "RECOMBO_RELAY", "RECOMBO_RELAY_STUDY"
_LONGEST_TEMP_FOLDER = 60


def relayed(stage: str) -> int | None:
    """The stage's exit status, or None if no `recombo run` of this folder is there to ask."""
    if os.environ.get(_FOLDER) != str(Path.cwd()):
        return None
    with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
        connection.connect(os.environ[_SOCKET])
        connection.sendall(stage.encode())
        if answer := connection.recv(1):
            return answer[0]
    # It was killed, and the work must not go on without it.
    return 1


def serve(command: list[str], folder: Path, log: IO[str], run: Callable[[str], int]) -> int:
    """Runs DVC's command, and each stage that it asks for. Returns the first bad exit status."""
    _drop_stale_lock(folder / ".dvc/tmp/rwlock")
    is_short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    with (
        tempfile.TemporaryDirectory(dir=None if is_short else "/tmp") as private,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(address := f"{private}/relay")
        listener.listen()
        listener.settimeout(0.05)
        environment = {**os.environ, _SOCKET: address, _FOLDER: str(folder.resolve())}
        dvc = subprocess.Popen(command, cwd=folder, env=environment, stdout=log)
        try:
            status = 0
            while dvc.poll() is None:
                with suppress(TimeoutError):
                    status = _answer(listener.accept()[0], run) or status
            return status or min(abs(dvc.returncode), 1)
        finally:
            # With no one left to ask, DVC fails its next stage and ends.
            listener.close()
            dvc.wait()


def _drop_stale_lock(path: Path) -> None:
    """DVC trusts a lock while any process has its id. On another node, that is a stranger."""
    import psutil

    with suppress(FileNotFoundError, ValueError):
        lock = json.loads(path.read_bytes())
        for holder in chain(lock.get("write", {}).values(), *lock.get("read", {}).values()):
            with suppress(psutil.Error):
                if any("dvc" in word for word in psutil.Process(holder["pid"]).cmdline()):
                    return
    path.unlink(missing_ok=True)


def _answer(connection: socket.socket, run: Callable[[str], int]) -> int:
    with connection:
        stage = connection.recv(64).decode()
        status = run(stage) if stage else 1
        # Ctrl-C reaches the asking process too.
        with suppress(OSError):
            connection.sendall(bytes([status]))
    return status
