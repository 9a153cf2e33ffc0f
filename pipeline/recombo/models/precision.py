"""Whether to compute in bf16, and fp32 that means it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def wants_bf16(precision: str, device: torch.device) -> bool:
    """`auto` takes bf16 only where it is native. Emulated, it is slower than fp32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, probe, bool)() for probe in probes)


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default a GPU rounds the fp32 inputs of convolutions and LSTMs to ten bits."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    try:
        switches: list[Any] = [
            (own, "allow_tf32", True, False) for own in (cudnn, matmul) if own.allow_tf32
        ]
    except RuntimeError:
        # The caller uses PyTorch's newer switches, and the two kinds must not be mixed.
        owners = (cudnn.conv, cudnn.rnn, matmul)
        switches = [(own, "fp32_precision", own.fp32_precision, "ieee") for own in owners]
    try:
        for owner, name, _, off in switches:
            setattr(owner, name, off)
        yield
    finally:
        for owner, name, before, _ in switches:
            setattr(owner, name, before)
