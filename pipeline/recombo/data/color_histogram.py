"""A colour histogram of a photo.

Pretrained encoders learn to ignore colour jitter, and so tell close colours apart poorly. The
histogram is stored beside their layers, and validation decides whether it is used.
"""

import numpy as np

# Its name among an encoder's layers.
COLOR_LAYER = "colors"
_BINS = 8


def color_histogram(pixels: np.ndarray) -> np.ndarray:
    """The square roots of 512 RGB bins' shares, for (height, width, 3) uint8 pixels.

    Pixels count more towards the centre, where the subject usually is.
    """
    bins = np.ravel_multi_index(tuple((pixels // (256 // _BINS)).reshape(-1, 3).T), (_BINS,) * 3)
    weights = np.outer(*(np.hanning(side + 2)[1:-1] for side in pixels.shape[:2])).ravel()
    return np.sqrt(np.bincount(bins, weights, _BINS**3) / weights.sum()).astype(np.float32)
