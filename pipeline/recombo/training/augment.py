"""Augmentation of log-mel frames: the same sound, a little differently timed and recorded."""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

# Knots and size of each smooth random curve. Warps are in half-widths, the rest in deviations.
_TIME_WARP, _BAND_WARP, _EQUALISER = (4, 0.15), (2, 0.04), (5, 0.25)
_NOISE = 0.2
_KNOTS = [knots for knots, _ in (_TIME_WARP, _BAND_WARP, _EQUALISER)]


def jitter_size(shape: tuple[int, ...]) -> int:
    return sum(_KNOTS) + math.prod(shape)


def augment_frames(frames: Tensor, jitter: Tensor) -> Tensor:
    _, bands, length = frames.shape
    time, band, equaliser, noise = jitter.split([*_KNOTS, bands * length], 1)

    def curve(knots: Tensor, points: int) -> Tensor:
        return interpolate(knots[:, None], points, mode="linear", align_corners=True)

    def even(points: int) -> Tensor:
        return torch.linspace(-1, 1, points, device=frames.device)

    across = even(length) + _TIME_WARP[1] * curve(time, length)
    up = even(bands) + _BAND_WARP[1] * curve(band, bands)
    grid = torch.stack(torch.broadcast_tensors(across, up.mT), -1)
    warped = grid_sample(frames[:, None], grid, padding_mode="border", align_corners=True)[:, 0]
    return warped + _EQUALISER[1] * curve(equaliser, bands).mT + _NOISE * noise.view_as(frames)
