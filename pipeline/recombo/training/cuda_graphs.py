"""Captures a step as a CUDA graph, which replaces hundreds of kernel launches with one."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

from recombo.core.plugins import is_plugin
from recombo.nn.compositions import PluggedIn
from recombo.nn.model import SlotHeads
from recombo.training.networks import SlotNetwork

T = TypeVar("T")
# The first call does any lazy initialisation. The second shows whether later calls synchronize.
WARM_UP_CALLS = 2
_log = logging.getLogger(__name__)


def may_capture(model: torch.nn.Module) -> bool:
    """Whether the model is safe to capture in a CUDA graph.

    A graph freezes Python's control flow, so each plug-in must declare `capturable = True`.
    """
    plugins = [part.network for part in model.modules() if isinstance(part, PluggedIn)]
    if isinstance(model, SlotNetwork) and is_plugin(model.spec.encoder):
        plugins += model.g
    if isinstance(model, SlotNetwork) and isinstance(model.f, SlotHeads) and model.spec.predictor:
        plugins += model.f
    return all(getattr(plugin, "capturable", False) for plugin in plugins)


class CudaGraphs:
    """Warms up and captures steps on one CUDA stream, for `GraphedStep`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device)
        # The default stream cannot be captured.
        if self._stream == torch.cuda.default_stream(device):
            self._stream = torch.cuda.Stream(device)

    @contextmanager
    def _use_stream(self) -> Iterator[None]:
        caller_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            caller_stream.wait_stream(self._stream)

    def warm_up(self, step: Callable[[], T]) -> tuple[T, bool]:
        """Runs the step. Returns its output, and whether it synchronized, which bars capture."""
        mode = torch.cuda.get_sync_debug_mode()
        with self._use_stream(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return output, any("called a synchronizing" in str(warning.message) for warning in caught)

    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        """Records the step's kernels without running them. Returns a function to replay them."""
        graph = torch.cuda.CUDAGraph()
        # Returns the memory pools of deleted graphs, which a capture cannot reclaim by itself.
        torch.cuda.empty_cache()
        with self._use_stream(), _gc_disabled(), _private_cublas_workspace():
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
def _private_cublas_workspace() -> Iterator[None]:
    """Makes a capture allocate its cuBLAS workspace in the graph's own memory pool.

    Otherwise the graph points at its stream's workspace, which PyTorch frees when any other graph
    of that stream is deleted (pytorch/pytorch#193402). `torch.compile` does the same.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pauses garbage collection: CUDA forbids freeing a graph while another is being captured."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def graphs_for(model: torch.nn.Module) -> CudaGraphs | None:
    """Graph capture for the model's device, or None if the model has to run eagerly."""
    device = next(model.parameters()).device
    return CudaGraphs(device) if device.type == "cuda" and may_capture(model) else None


class GraphedStep(Generic[T]):
    """Runs a step eagerly to warm up, and then as a CUDA graph if it can be captured.

    The step must keep all its state in tensors that it changes in place. The next call may
    overwrite the output.
    """

    def __init__(self, graphs: CudaGraphs | None) -> None:
        self._graphs = graphs
        self._calls = 0
        self._replay: Callable[[], T] | None = None

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def __call__(self, step: Callable[[], T]) -> T:
        self._calls += 1
        if self._graphs and self._calls <= WARM_UP_CALLS:
            output, synchronized = self._graphs.warm_up(step)
            if synchronized and self._calls == WARM_UP_CALLS:
                self._fall_back_to_eager("it reads a value from the device")
            return output
        if self._graphs and not self._replay:
            try:
                self._replay = self._graphs.capture(step)
            except RuntimeError as error:
                self._fall_back_to_eager(str(error))
        return (self._replay or step)()

    def _fall_back_to_eager(self, reason: str) -> None:
        _log.warning("A step runs without a CUDA graph, and so more slowly: %s", reason)
        self._graphs = None
