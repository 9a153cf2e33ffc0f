"""The nearest training slot to each slot in a search, by one matmul."""

import torch
from torch import Tensor
from torch.nn.functional import pad


class NearestMemory:
    def __init__(self, memory: Tensor, bf16: bool) -> None:
        self._dtype = torch.bfloat16 if bf16 else torch.float32
        count, slots, _ = memory.shape
        self._rows = memory.flatten(0, 1)
        self._slots, self._own_slot = slots, torch.arange(slots, device=memory.device)
        # Points far from the origin would lose their differences to rounding.
        self._centre = memory.sum(0) / max(count, 1)
        points = self._rounded(memory)
        half_norms = points.float().square().sum(2, keepdim=True) / 2
        # Two numbers in bf16 hold a norm that one cannot.
        coarse = half_norms.to(self._dtype)
        columns = [-points, torch.ones_like(coarse), coarse, (half_norms - coarse).to(self._dtype)]
        self._ranker = torch.cat(columns, 2).mT.contiguous()

    def _rounded(self, slots: Tensor) -> Tensor:
        return (slots - self._centre).to(self._dtype).transpose(0, 1)

    def __call__(self, slots: Tensor) -> Tensor:
        points = self._rounded(slots)
        extended = pad(points, (0, 3), value=1)
        # The product is ‖H − m‖²/2 and a little more, so rounding never makes it negative.
        extended[..., -3] = 0.51 * points.float().square().sum(2)
        distances = torch.bmm(extended, self._ranker)
        if distances.device.type == "cpu":
            # NumPy's argmin is vectorised, and PyTorch's is not. It knows no bf16, but positive
            # floats rank as their bits do.
            bits = distances.view(torch.int16 if self._dtype == torch.bfloat16 else torch.int32)
            nearest = torch.from_numpy(bits.numpy().argmin(2))
        else:
            nearest = distances.argmin(2)
        rows = (nearest.T * self._slots + self._own_slot).flatten()
        return self._rows.index_select(0, rows).view_as(slots)
