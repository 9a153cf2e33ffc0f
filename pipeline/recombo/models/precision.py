"""Whether to compute in bf16."""

import torch


def wants_bf16(precision: str, device: torch.device) -> bool:
    """`auto` takes bf16 only where it is native. Emulated, it is slower than fp32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, probe, bool)() for probe in probes)
