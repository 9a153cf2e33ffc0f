"""From stored inputs, or a pretrained encoder's layers, to the features that methods share."""

import hashlib
import warnings
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.distance import cdist

from recombo.core.journal import Result
from recombo.data.kinds import KINDS
from recombo.data.lazy import AnyRows, blocks
from recombo.data.schema import InputSpec

COMPONENTS, _LEAST_COMPONENTS = 256, 12
# New rows must have this share of the variance that a component finds in its own.
_LEAST_KEPT = 0.3
# Among so few rows, each bends the components towards itself.
_FEW_ROWS, _PARTS = range(10, 501), 20
_LARGEST_DEVIATION, _KNEE = 10.0, 0.3


@dataclass(frozen=True)
class View:
    """What the features are made from."""

    # Of the pretrained encoder. With none, it is the stored input.
    layers: tuple[str, ...] = ()
    # Whether large values count by their logarithm, which tames gains and long tails.
    is_squashed: bool = False

    def __str__(self) -> str:
        source = f"layers {' + '.join(self.layers)}" if self.layers else "the raw input"
        return source + ", squashed" * self.is_squashed


def views_of(spec: InputSpec, layers: list[str]) -> list[View]:
    """The first is the default."""
    runs = [layers, *(layers[at : at + 2] for at in range(len(layers) - 1))]
    pretrained = [View(run) for run in dict.fromkeys(map(tuple, runs)) if run]
    return [*pretrained, View(), *[View((), True)] * KINDS[spec.kind].has_units]


@dataclass(frozen=True)
class Projection:
    """Standardises, clips, and keeps the principal components. It never sees a label."""

    view: View
    arrays: dict[str, np.ndarray] = field(repr=False)
    # It stands for the arrays in the names of finished work.
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        content = b"".join(array.tobytes() for _, array in sorted(self.arrays.items()))
        object.__setattr__(self, "digest", hashlib.sha256(content).hexdigest()[:16])

    @classmethod
    def fit(cls, view: View, rows: np.ndarray, has_units: bool) -> "Projection":
        """Columns without units of their own, such as pixels, keep their relative sizes."""
        rows, arrays = rows.reshape(len(rows), -1).astype(np.float32), {}
        with warnings.catch_warnings():
            # A column may be all gaps.
            warnings.simplefilter("ignore", RuntimeWarning)
            if view.is_squashed:
                typical = np.nanmedian(np.where(rows != 0, np.abs(rows), np.nan), 0)
                arrays["knee"] = _KNEE * np.nan_to_num(typical, nan=1.0)
                rows = np.arcsinh(rows / arrays["knee"])
            mean = np.nan_to_num(np.nanmean(rows, 0, float))
            deviation = np.nan_to_num(np.nanstd(rows, 0, float))
        if not (has_units or view.layers):
            deviation[:] = deviation.max()
        # A constant column tells nothing.
        scale = np.where(deviation > 1e-7 * np.abs(mean), deviation, np.maximum(np.abs(mean), 1))
        arrays |= {"mean": mean.astype(np.float32), "scale": scale.astype(np.float32)}
        scaled = _standardised(rows, arrays)
        basis = _principal_axes(scaled)
        size = np.sqrt((scaled @ basis).var(0).mean()) or 1.0
        arrays["basis"] = np.ascontiguousarray(basis / size, np.float32)
        if scaled.shape[1] > COMPONENTS and len(scaled) in _FEW_ROWS:
            arrays["own"] = scaled @ arrays["basis"]
            arrays["as_new"] = (_cross_fitted(scaled, basis) / size).astype(np.float32)
            gaps = np.sort(cdist(*[np.unique(arrays["own"], axis=0)] * 2), 1)[:, :2]
            # A row is known again within this distance, which allows for an encoder's rounding.
            arrays["reach"] = np.median(gaps[:, -1:], 0) / 4
        return cls(view, arrays)

    @property
    def width(self) -> int:
        return int(self.arrays["basis"].shape[1])

    def __call__(self, rows: AnyRows) -> np.ndarray:
        parts = [np.zeros((0, self.width), np.float32)]
        for block in blocks(rows):
            flat = block.reshape(len(block), -1).astype(np.float32)
            flat = np.arcsinh(flat / self.arrays["knee"]) if self.view.is_squashed else flat
            features = _standardised(flat, self.arrays) @ self.arrays["basis"]
            if "own" in self.arrays:
                distances = cdist(features, self.arrays["own"])
                is_own = distances.min(1) < self.arrays["reach"]
                features[is_own] = self.arrays["as_new"][distances[is_own].argmin(1)]
            parts.append(features)
        return np.concatenate(parts)

    def stored(self) -> Result:
        return Result(self.arrays, vars(self.view))

    @classmethod
    def from_stored(cls, stored: Result) -> "Projection":
        return cls(View(tuple(stored.notes["layers"]), stored.notes["is_squashed"]), stored.arrays)


def _standardised(rows: np.ndarray, arrays: dict[str, np.ndarray]) -> np.ndarray:
    scaled = np.nan_to_num((rows - arrays["mean"]) / arrays["scale"], copy=False)
    return scaled.clip(-_LARGEST_DEVIATION, _LARGEST_DEVIATION)


def _principal_axes(scaled: np.ndarray) -> np.ndarray:
    """As many as hold for new rows too.

    A component that only follows its own rows' noise is nearly zero on any other. Folds would
    never see that, and the gate would take new rows of seen combinations for holes.
    """
    if scaled.shape[1] <= COMPONENTS:
        return np.eye(scaled.shape[1], dtype=np.float32)
    count = min(COMPONENTS, len(scaled) // 2)
    if count > _LEAST_COMPONENTS:
        own, new = np.split(np.random.default_rng(0).permutation(scaled), [3 * len(scaled) // 5])
        axes = _leading_axes(own, count)
        inside, outside = (np.square(rows @ axes).mean(0) for rows in (own, new))
        count = max(_LEAST_COMPONENTS, int((outside > _LEAST_KEPT * inside).sum()))
    return _leading_axes(scaled, max(count, 1))


def _cross_fitted(scaled: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Each row on components that were fitted without it, and turned to match the basis.

    Methods and their folds then see features as noisy as those of later rows.
    """
    span = np.linalg.qr(scaled.T)[0]
    rows, basis = scaled @ span, span.T @ basis
    found = np.empty((len(rows), basis.shape[1]))
    parts = np.random.default_rng(0).permutation(len(rows)) % _PARTS
    for part in np.unique(parts):
        centre = rows[parts != part].mean(0)
        axes = np.linalg.svd(rows[parts != part] - centre, False)[2][: basis.shape[1]].T
        left, _, right = np.linalg.svd(axes.T @ basis)
        found[parts == part] = (rows[parts == part] - centre) @ axes @ left @ right + centre @ basis
    return found


def _leading_axes(rows: np.ndarray, count: int) -> np.ndarray:
    from sklearn.utils.extmath import randomized_svd

    return np.asarray(randomized_svd(rows, count, n_iter=2, random_state=0)[2].T)
