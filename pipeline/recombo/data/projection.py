"""From stored inputs, or a pretrained encoder's layers, to the features that methods share."""

import hashlib
import warnings
from dataclasses import dataclass, field

import numpy as np

from recombo.core.serialization import Storable
from recombo.data.kinds import KINDS
from recombo.data.lazy import AnyRows, LazyRows, blocks
from recombo.data.schema import InputSpec

# Pretrained encoders learn to ignore colour jitter, and so tell close colours apart poorly. A
# photo's histogram is stored among their layers, and validation decides whether it is used.
COLOR_LAYER = "colors"
# The layer of an image-text model that has unit vectors in the space of its texts.
JOINT_LAYER = "pooled"
_COMPONENT_LIMITS = (256, 768)
_COMPONENTS_PER_LEVEL = 8
_MIN_COMPONENTS = 12
# A component is kept if held-out rows have this share of the variance that it has in training.
_MIN_HELD_OUT_VARIANCE = 0.3
_MAX_STANDARD_SCORE = 10.0
# arcsinh turns from linear to logarithmic at this share of a column's median magnitude.
_KNEE = 0.3


@dataclass(frozen=True)
class View(Storable):
    """What the features are computed from."""

    # Layers of the pretrained encoder. With none, it is the stored input.
    layers: tuple[str, ...] = ()
    # Whether values go through arcsinh first, which tames gains and long tails.
    is_squashed: bool = False

    def __str__(self) -> str:
        source = f"layers {' + '.join(self.layers)}" if self.layers else "the raw input"
        return f"{source}, squashed" if self.is_squashed else source


def candidate_views(spec: InputSpec, layers: list[str], has_prompt: bool = False) -> list[View]:
    """All layers, each neighbouring pair, all with the colours, and the raw input.

    The first is the default. With a prompt, each ends in the layer that the prompts score.
    """
    depths = [layer for layer in layers if layer != COLOR_LAYER]
    groups = [depths, *(depths[start : start + 2] for start in range(len(depths) - 1)), layers]
    if has_prompt:
        groups = [
            [*(n for n in g if n != JOINT_LAYER), JOINT_LAYER] for g in groups if JOINT_LAYER in g
        ]
        return list(map(View, dict.fromkeys(map(tuple, groups))))
    views = [View(group) for group in dict.fromkeys(map(tuple, groups)) if group]
    views.append(View())
    if KINDS[spec.kind].has_units:
        views.append(View(is_squashed=True))
    return views


@dataclass(frozen=True)
class Projection(Storable):
    """Standardisation, clipping and PCA. It never sees a label."""

    view: View
    arrays: dict[str, np.ndarray] = field(repr=False)
    # Stands for the arrays in the repr, by which the journal names finished work.
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        content = b"".join(array.tobytes() for _, array in sorted(self.arrays.items()))
        object.__setattr__(self, "digest", hashlib.sha256(content).hexdigest()[:16])

    @classmethod
    def fit(
        cls,
        view: View,
        rows: np.ndarray,
        has_units: bool,
        width: int | None = None,
        level_count: int = 0,
    ) -> "Projection":
        """Fits on (rows, *shape) inputs. `width` fixes the number of components.

        Otherwise its limit grows with `level_count`, the number of levels of all factors.
        Columns without units of their own, such as pixels, keep their relative sizes.
        """
        rows = rows.reshape(len(rows), -1).astype(np.float32)
        arrays = {}
        with warnings.catch_warnings():
            # A column may be all gaps.
            warnings.simplefilter("ignore", RuntimeWarning)
            if view.is_squashed:
                magnitude = np.nanmedian(np.where(rows != 0, np.abs(rows), np.nan), 0)
                arrays["knee"] = _KNEE * np.nan_to_num(magnitude, nan=1.0)
                rows = np.arcsinh(rows / arrays["knee"])
            mean = np.nan_to_num(np.nanmean(rows, 0, float))
            deviation = np.nan_to_num(np.nanstd(rows, 0, float))
        if not (has_units or view.layers):
            deviation[:] = deviation.max()
        is_constant = deviation <= 1e-7 * np.abs(mean)
        scale = np.where(is_constant, np.maximum(np.abs(mean), 1), deviation)
        arrays |= {"mean": mean.astype(np.float32), "scale": scale.astype(np.float32)}
        standardised = _standardise(rows, arrays)
        limit = int(np.clip(_COMPONENTS_PER_LEVEL * level_count, *_COMPONENT_LIMITS))
        if standardised.shape[1] <= limit:
            basis = np.eye(standardised.shape[1], dtype=np.float32)
        else:
            basis = _principal_axes(standardised, width or _component_count(standardised, limit))
        size = np.sqrt((standardised @ basis).var(0).mean()) or 1.0
        arrays["basis"] = np.ascontiguousarray(basis / size, np.float32)
        return cls(view, arrays)

    @property
    def width(self) -> int:
        return int(self.arrays["basis"].shape[1])

    # An extreme value may overflow, and is then clipped like any other.
    @np.errstate(over="ignore")
    def __call__(self, rows: AnyRows) -> np.ndarray:
        """(rows, *shape) inputs to (rows, width) features."""
        parts = [np.zeros((0, self.width), np.float32)]
        for block in blocks(rows):
            flat = block.reshape(len(block), -1).astype(np.float32)
            if self.view.is_squashed:
                flat = np.arcsinh(flat / self.arrays["knee"])
            parts.append(_standardise(flat, self.arrays) @ self.arrays["basis"])
        return np.concatenate(parts)

    def lazily(self, rows: AnyRows) -> LazyRows:
        """The features of the rows, computed as they are read."""
        indices, dtype = np.arange(len(rows)), np.dtype(np.float32)
        return LazyRows(lambda taken: self(rows[taken]), indices, (self.width,), dtype)

    def invert(self, features: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Those `columns` of the flat inputs that have these features."""
        basis, mean, scale = (self.arrays[name] for name in ("basis", "mean", "scale"))
        standardised = features @ basis[columns].T / np.square(basis[:, 0]).sum()
        rows = mean[columns] + scale[columns] * standardised
        return np.sinh(rows) * self.arrays["knee"][columns] if self.view.is_squashed else rows


def _standardise(rows: np.ndarray, arrays: dict[str, np.ndarray]) -> np.ndarray:
    scores = ((rows - arrays["mean"]) / arrays["scale"]).clip(
        -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE
    )
    scores[np.isnan(scores)] = 0
    return scores


def _component_count(rows: np.ndarray, limit: int) -> int:
    """How many principal components also hold for rows that they were not fitted on.

    A component that only follows the noise of its own rows is nearly zero on any other row.
    """
    count = min(limit, len(rows) // 2)
    if count <= _MIN_COMPONENTS:
        return max(count, 1)
    train, held_out = np.split(np.random.default_rng(0).permutation(rows), [3 * len(rows) // 5])
    axes = _principal_axes(train, count)
    train_variance = np.square(train @ axes).mean(0)
    held_out_variance = np.square(held_out @ axes).mean(0)
    holds = held_out_variance > _MIN_HELD_OUT_VARIANCE * train_variance
    return max(_MIN_COMPONENTS, int(holds.sum()))


def _principal_axes(rows: np.ndarray, count: int) -> np.ndarray:
    """(columns, count). Where there are fewer rows than that, the last axes are zero."""
    from sklearn.utils.extmath import randomized_svd

    axes = randomized_svd(rows, count, n_iter=2, random_state=0)[2].T
    return np.pad(axes, ((0, 0), (0, count - axes.shape[1])))
