"""What the filled cells of a sparse grid suggest about the empty ones."""

from itertools import combinations as pairs_of

import numpy as np

# Stored models hold weights for these features, so their definitions must not change.
_SMOOTHING = 0.1
_NAME_SHARPNESS = 8.0
_MAX_PAIR_CELLS = 1 << 24


class FillPattern:
    """Features of a combination that are higher the more it resembles the `filled` ones.

    1. How many filled cells its levels have, as a log ratio to the average level.
    2. For each pair of its levels, how often levels with the same partners go together. This is
       the pointwise mutual information of a three-step random walk, as in collaborative filtering.
    3. With `name_vectors`, (all levels, any), the same for levels with similar names.
    """

    def __init__(
        self,
        filled: np.ndarray,
        level_counts: tuple[int, ...],
        name_vectors: np.ndarray | None = None,
    ) -> None:
        self._shares = [
            (np.bincount(column, minlength=count) + _SMOOTHING) / (len(filled) + _SMOOTHING * count)
            for column, count in zip(filled.T, level_counts, strict=True)
        ]
        neighbours = []
        if name_vectors is not None:
            by_factor = np.split(name_vectors.astype(np.float32), np.cumsum(level_counts)[:-1])
            neighbours = list(map(_neighbour_weights, by_factor))
        self._feature_count = 3 if neighbours else 2
        self._tables = {}
        cells = 0
        for first, second in pairs_of(range(len(level_counts)), 2):
            cells += level_counts[first] * level_counts[second]
            if cells > _MAX_PAIR_CELLS:
                break
            joint = np.zeros((level_counts[first], level_counts[second]), np.float32)
            np.add.at(joint, (filled[:, first], filled[:, second]), 1 / len(filled))
            row_shares, column_shares = self._shares[first][:, None], self._shares[second]
            by_row = (joint / row_shares).astype(np.float32)
            by_column = (joint / column_shares).astype(np.float32)
            ratios = [by_column @ by_row.T @ joint / row_shares / column_shares]
            if neighbours:
                of_like_rows = neighbours[first] @ by_row / column_shares
                ratios.append((of_like_rows + by_column @ neighbours[second].T / row_shares) / 2)
            self._tables[first, second] = np.log(np.dstack(ratios) + _SMOOTHING, dtype=np.float32)

    def features(self, combinations: np.ndarray) -> np.ndarray:
        """(..., features) of the (..., factors) `combinations`."""
        features = np.zeros((*combinations.shape[:-1], self._feature_count), np.float32)
        for factor, shares in enumerate(self._shares):
            features[..., 0] += np.log(shares * len(shares))[combinations[..., factor]]
        for (first, second), table in self._tables.items():
            features[..., 1:] += table[combinations[..., first], combinations[..., second]]
        return features


def _neighbour_weights(vectors: np.ndarray) -> np.ndarray:
    """(levels, levels): a softmax over the other levels, by the cosine between centred names."""
    centred = vectors - vectors.mean(0)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-9)
    weights = np.exp(_NAME_SHARPNESS * unit @ unit.T)
    np.fill_diagonal(weights, 0)
    return np.asarray(weights / weights.sum(1, keepdims=True).clip(min=1e-9))
