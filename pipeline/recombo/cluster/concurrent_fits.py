"""Runs several fits side by side, each from a thread of the driver."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait


def run_concurrently(
    works: Sequence[Callable[[], None]], at_once: int, poll: Callable[[], None]
) -> None:
    futures: list[Future[None]] = [Future() for _ in works]
    waiting = queue.SimpleQueue[tuple[Callable[[], None], Future[None]]]()
    for entry in zip(works, futures, strict=True):
        waiting.put(entry)

    def work_through() -> None:
        while True:
            try:
                work, future = waiting.get_nowait()
            except queue.Empty:
                return
            try:
                future.set_result(work())
            except BaseException as error:
                return future.set_exception(error)

    # Daemons, unlike an executor's threads, let a failure or Ctrl-C end the stage at once.
    for _ in range(min(len(works), at_once)):
        threading.Thread(target=work_through, daemon=True).start()
    while True:
        done, pending = wait(futures, timeout=1, return_when=FIRST_EXCEPTION)
        for future in done:
            future.result()
        if not pending:
            return
        poll()
