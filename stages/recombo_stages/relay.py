"""Lets DVC's `recombo stage NAME` hand its work to the `recombo run` that started DVC.

That process has PyTorch and MLflow imported and Ray running, which would cost each stage seconds.
"""

import os
import socket
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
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
    is_short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    with (
        tempfile.TemporaryDirectory(dir=None if is_short else "/tmp") as private,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(address := f"{private}/relay")
        listener.listen()
        listener.settimeout(0.1)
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


def _answer(connection: socket.socket, run: Callable[[str], int]) -> int:
    with connection:
        stage = connection.recv(64).decode()
        status = run(stage) if stage else 1
        # Ctrl-C reaches the asking process too.
        with suppress(OSError):
            connection.sendall(bytes([status]))
    return status
