"""Floating point precision: when and where to use bf16, and how to turn TF32 off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


def wants_bf16(precision: str, device: torch.device) -> bool:
    """Whether to compute in bf16. `auto` needs native support: emulation is slower than fp32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # These functions are private, so a release of PyTorch may lack them.
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, check, lambda: False)() for check in checks)


class Fp32Attention(TorchFunctionMode):
    """A context that keeps attention in fp32 under autocast on a CPU.

    There, attention's backward pass over short rows is about ten times as slow in bf16.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is not scaled_dot_product_attention:
            return func(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            return func(*map(_to_fp32, args), **{k: _to_fp32(v) for k, v in kwargs.items()})


def _to_fp32(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turns off TF32, the GPU default that rounds convolution and LSTM inputs to ten bits."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    # Each is (backend, attribute, current value, value that turns TF32 off).
    flags: list[tuple[Any, str, Any, Any]]
    try:
        backends = [backend for backend in (cudnn, matmul) if backend.allow_tf32]
        flags = [(backend, "allow_tf32", True, False) for backend in backends]
    except RuntimeError:
        # The caller uses PyTorch's newer flags, and the two kinds must not be mixed.
        backends = [cudnn.conv, cudnn.rnn, matmul]
        flags = [
            (backend, "fp32_precision", backend.fp32_precision, "ieee") for backend in backends
        ]
    try:
        for backend, name, _, disabled in flags:
            setattr(backend, name, disabled)
        yield
    finally:
        for backend, name, original, _ in flags:
            setattr(backend, name, original)
