"""Replays a step as a CUDA graph: one launch, in place of the hundreds of its operators."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

from recombo.models.compositions import PluggedIn
from recombo.models.plugins import is_plugin
from recombo.models.slot_model import SlotModel

T = TypeVar("T")
# The first call makes what is made once. The second shows whether a later one waits for the host.
WARM_UP_CALLS = 2
_log = logging.getLogger(__name__)


def may_capture(model: torch.nn.Module) -> bool:
    """A graph freezes all that Python decides, so a plug-in must say `capturable = True`."""
    plugins = [part.network for part in model.modules() if isinstance(part, PluggedIn)]
    if isinstance(model, SlotModel) and is_plugin(model.spec.encoder):
        plugins += model.encoders
    return all(getattr(plugin, "capturable", False) for plugin in plugins)


class CudaGraphs:
    """What `Replayed` asks of a device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.current_stream(device)
        # The default stream cannot be captured.
        if self._stream == torch.cuda.default_stream(device):
            self._stream = torch.cuda.Stream(device)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        outer = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)

    def warm_up(self, step: Callable[[], T]) -> tuple[T, bool]:
        """Runs the step. Also says whether it made the host wait, which a graph cannot."""
        mode = torch.cuda.get_sync_debug_mode()
        with self._on_own_stream(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return output, any("called a synchronizing" in str(own.message) for own in caught)

    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        """Records the step's kernels, and runs none."""
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which stalls every other fit and empties the allocator's cache.
        with self._on_own_stream(), _without_collection():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()

        def replay() -> T:
            graph.replay()
            return output

        return replay


@contextmanager
def _without_collection() -> Iterator[None]:
    """CUDA forbids freeing one graph while another is being captured."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def graphs_for(model: torch.nn.Module) -> CudaGraphs | None:
    device = next(model.parameters()).device
    return CudaGraphs(device) if device.type == "cuda" and may_capture(model) else None


class Replayed(Generic[T]):
    """Calls a step, or its graph. The next call may overwrite the output.

    The step must keep all its state in tensors that it changes in place.
    """

    def __init__(self, graphs: CudaGraphs | None) -> None:
        self._graphs, self._calls = graphs, 0
        self._replay: Callable[[], T] | None = None

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def __call__(self, step: Callable[[], T]) -> T:
        self._calls += 1
        if self._graphs and self._calls <= WARM_UP_CALLS:
            output, has_waited = self._graphs.warm_up(step)
            if has_waited and self._calls == WARM_UP_CALLS:
                self._give_up("it reads a value from the device")
            return output
        if self._graphs and not self._replay:
            try:
                self._replay = self._graphs.capture(step)
            except RuntimeError as error:
                self._give_up(str(error))
        return (self._replay or step)()

    def _give_up(self, reason: str) -> None:
        _log.warning("A step runs without a CUDA graph, and so more slowly: %s", reason)
        self._graphs = None
