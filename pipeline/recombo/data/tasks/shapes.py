"""The colored shapes task, whose target is an image.

The input has a shape at a random position and size. The target has it centred, in the same colour.
"""

import math
from itertools import product

import numpy as np
from PIL import Image, ImageDraw

from recombo.data.lazy import LazyRows, blocks, collect
from recombo.data.leaks import first_occurrence
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.data.splitting.holdout import (
    combinations_by_split,
    validation_combinations,
)

_IMAGE_SIZE = 24
_MIN_RADIUS = 6.0
_MAX_RADIUS = 10.0
# Anti-aliasing: shapes are drawn this many times larger, and then shrunk.
_SUPERSAMPLING = 8
_MAX_EVALUATION_ROWS = 1500  # per validation or test split
_BLOCK_ROWS = 4096
COLORS = {
    "red": (1, 0, 0),
    "yellow": (1, 1, 0),
    "green": (0, 1, 0),
    "cyan": (0, 1, 1),
    "blue": (0, 0, 1),
    "magenta": (1, 0, 1),
}


def _outlines() -> dict[str, np.ndarray]:
    """The polygon of each shape: vertices (x, y) between −1 and 1, shape (vertices, 2)."""
    angle = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    ring = np.stack([np.sin(angle), -np.cos(angle)], 1)
    heart_y = 13 * np.cos(angle) - 5 * np.cos(2 * angle) - 2 * np.cos(3 * angle) - np.cos(4 * angle)
    half_ring = ring[:21]
    crescent = np.concatenate([half_ring * (-1.1, 1), half_ring[::-1] * (-0.4, 1)])
    return {
        "heart": np.stack([np.sin(angle) ** 3, -(heart_y + 2.5) / 15], 1),
        "moon": crescent + np.array([0.4, 0]),
        "star": ring[::4] * np.tile([1, 0.45], 5)[:, None],
        "circle": 0.9 * ring,
        "square": 0.8 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]),
        "triangle": np.array([[0, -0.9], [1, 0.9], [-1, 0.9]]),
    }


def _draw_mask(outline: np.ndarray, centre: np.ndarray | float, radius: float) -> np.ndarray:
    """Draws a filled polygon as a uint8 image of shape (height, width)."""
    canvas = Image.new("L", (_SUPERSAMPLING * _IMAGE_SIZE,) * 2)
    vertices = _SUPERSAMPLING * (centre + radius * outline)
    ImageDraw.Draw(canvas).polygon(vertices.ravel().tolist(), fill=255)
    return np.asarray(canvas.reduce(_SUPERSAMPLING))


def colored_shapes(rows: int, random: np.random.Generator) -> dict[str, Samples]:
    """Holds out two of the six colours for each shape: for the heart, yellow and blue."""
    outlines = list(_outlines().values())
    spec = InputSpec("image", (3, _IMAGE_SIZE, _IMAGE_SIZE))
    factors = {"shape": tuple(_outlines()), "color": tuple(COLORS)}
    schema = Schema(factors, spec, composition="mask_tint", target=spec)
    combinations = np.array(list(product(range(len(outlines)), range(len(COLORS)))))
    is_training = (combinations[:, 1] - combinations[:, 0]) % 3 != 1
    training = combinations[is_training]
    by_split = combinations_by_split(
        training, validation_combinations(training, random), combinations[~is_training]
    )
    split_labels = []
    for split, split_combinations in by_split.items():
        if split.startswith(("val", "test")):
            rows_each = math.ceil(min(_MAX_EVALUATION_ROWS, rows) / len(split_combinations))
        else:
            rows_each = math.ceil(rows / len(training))
        split_labels.append(split_combinations.repeat(rows_each, 0))
    labels = np.concatenate(split_labels)
    row_splits = np.repeat(list(by_split), [len(part) for part in split_labels])
    radii = random.uniform(_MIN_RADIUS, _MAX_RADIUS, (len(labels), 1))
    centres = radii + random.random((len(labels), 2)) * (_IMAGE_SIZE - 2 * radii)
    tints = np.array(list(COLORS.values()), np.uint8)[:, :, None, None]
    centred_masks = np.stack(
        [_draw_mask(outline, _IMAGE_SIZE / 2, _MAX_RADIUS) for outline in outlines]
    )

    def draw_inputs(indices: np.ndarray) -> np.ndarray:
        masks = [_draw_mask(outlines[labels[i, 0]], centres[i], radii[i, 0]) for i in indices]
        return np.stack(masks)[:, None] * tints[labels[indices, 1]]

    def draw_targets(indices: np.ndarray) -> np.ndarray:
        return centred_masks[labels[indices, 0], None] * tints[labels[indices, 1]]

    all_rows = np.arange(len(labels))
    inputs = collect(map(draw_inputs, blocks(all_rows, _BLOCK_ROWS)))
    ids = np.array([f"shape-{row}" for row in all_rows], object)
    targets = LazyRows(draw_targets, all_rows, spec.shape, np.dtype(np.uint8))
    samples = Samples(schema, ids, ids[:, None], labels, inputs, targets)
    # Two similar draws can round to the same image, so duplicates are dropped.
    distinct = random.permutation(all_rows[first_occurrence(inputs) == all_rows])
    return {split: samples.take(distinct[row_splits[distinct] == split]) for split in by_split}
