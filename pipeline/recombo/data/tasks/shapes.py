"""Colored shapes: X has one at any place and size, and Y has it centred, in the same colour."""

from itertools import product

import numpy as np
from PIL import Image, ImageDraw

from recombo.data.duplicates import first_occurrence
from recombo.data.lazy import LazyRows, collect
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.data.splitting.validation_combinations import (
    combinations_by_split,
    validation_combinations,
)

SIDE = 24
_RADII = (6.0, 10.0)
# Shapes are drawn this much larger, then shrunk, which smooths their edges.
_FINENESS = 8
_TEST_ROWS, _BLOCK = 1500, 4096
COLORS = {
    "red": (1, 0, 0),
    "yellow": (1, 1, 0),
    "green": (0, 1, 0),
    "cyan": (0, 1, 1),
    "blue": (0, 0, 1),
    "magenta": (1, 0, 1),
}


def _outlines() -> dict[str, np.ndarray]:
    """Corners (x, y) within the square from −1 to 1."""
    turn = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    ring = np.stack([np.sin(turn), -np.cos(turn)], 1)
    dip = 13 * np.cos(turn) - 5 * np.cos(2 * turn) - 2 * np.cos(3 * turn) - np.cos(4 * turn)
    half = ring[:21]
    return {
        "heart": np.stack([np.sin(turn) ** 3, -(dip + 2.5) / 15], 1),
        "moon": np.concatenate([half * (-1.1, 1), half[::-1] * (-0.4, 1)]) + np.array([0.4, 0]),
        "star": ring[::4] * np.tile([1, 0.45], 5)[:, None],
        "circle": 0.9 * ring,
        "square": 0.8 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]),
        "triangle": np.array([[0, -0.9], [1, 0.9], [-1, 0.9]]),
    }


def _mask(outline: np.ndarray, centre: np.ndarray | float, radius: float) -> np.ndarray:
    canvas = Image.new("L", (_FINENESS * SIDE,) * 2)
    ImageDraw.Draw(canvas).polygon((_FINENESS * (centre + radius * outline)).ravel().tolist(), 255)
    return np.asarray(canvas.reduce(_FINENESS))


def colored_shapes(rows: int, random: np.random.Generator) -> dict[str, Samples]:
    """Each shape lacks two of the six colours. The heart is never yellow or blue."""
    outlines = list(_outlines().values())
    spec = InputSpec("image", (3, SIDE, SIDE))
    schema = Schema({"shape": tuple(_outlines()), "color": tuple(COLORS)}, spec, "mask_tint", spec)
    combinations = np.array(list(product(range(len(outlines)), range(len(COLORS)))))
    is_training = (combinations[:, 1] - combinations[:, 0]) % 3 != 1
    training = combinations[is_training]
    by_split = combinations_by_split(
        training, validation_combinations(training, random), combinations[~is_training]
    )
    counts = {
        split: -(-min(_TEST_ROWS, rows) // len(own))
        if split.startswith(("val", "test"))
        else -(-rows // len(training))
        for split, own in by_split.items()
    }
    labels = np.concatenate([own.repeat(counts[split], 0) for split, own in by_split.items()])
    homes = np.repeat(list(by_split), [len(own) * counts[s] for s, own in by_split.items()])
    radii = random.uniform(*_RADII, (len(labels), 1))
    centres = radii + random.random((len(labels), 2)) * (SIDE - 2 * radii)
    tints = np.array(list(COLORS.values()), np.uint8)[:, :, None, None]
    centred = np.stack([_mask(outline, SIDE / 2, _RADII[1]) for outline in outlines])

    def painted(own: np.ndarray) -> np.ndarray:
        masks = [_mask(outlines[labels[row, 0]], centres[row], radii[row, 0]) for row in own]
        return np.stack(masks)[:, None] * tints[labels[own, 1]]

    def target(own: np.ndarray) -> np.ndarray:
        return centred[labels[own, 0], None] * tints[labels[own, 1]]

    every = np.arange(len(labels))
    inputs = collect(painted(every[at : at + _BLOCK]) for at in every[::_BLOCK])
    ids = np.array([f"shape-{row}" for row in every], object)
    targets = LazyRows(target, every, spec.shape, np.dtype(np.uint8))
    samples = Samples(schema, ids, ids[:, None], labels, inputs, targets)
    # Two close draws can round to one picture.
    kept = random.permutation(every[first_occurrence(inputs) == every])
    return {split: samples.take(kept[homes[kept] == split]) for split in by_split}
