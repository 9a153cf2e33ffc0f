"""Removes from a model all that comes from single training rows, for `training_rows=False`."""

from dataclasses import replace
from warnings import warn

import numpy as np

from recombo.bundle import Bundle
from recombo.core.journal import Result
from recombo.core.plugins import is_plugin
from recombo.data.projection import Projection
from recombo.imagining.sampler import NO_SAMPLER
from recombo.methods.finetuned import FINETUNED
from recombo.models.network import Weights

_MIN_GROUP_ROWS = 10
# In some projections of format 3, these arrays hold the features of every training row.
_PROJECTION_ROWS = ("own", "as_new", "reach")


def without_training_rows(bundle: Bundle) -> Bundle:
    """Return the model without its sampler, and with group means as the search's memory."""
    for fit in bundle.fits.values():
        if is_plugin(fit.method):
            warn(
                f"{fit.method} is saved as it is. It may hold training rows, as an SVM does.",
                stacklevel=3,
            )
    weights, fits = _with_grouped_memory(bundle.weights), dict(bundle.fits)
    if head := fits.get(FINETUNED):
        result = replace(head.result, arrays=_with_grouped_memory(head.result.arrays))
        fits[FINETUNED] = replace(head, result=result)
    projection = bundle.projection
    if projection:
        arrays = {key: a for key, a in projection.arrays.items() if key not in _PROJECTION_ROWS}
        projection = Projection(projection.view, arrays)
    parts = {**bundle.parts, "imagination": Result(notes={"by": NO_SAMPLER})}
    return replace(bundle, weights=weights, fits=fits, projection=projection, parts=parts)


def _with_grouped_memory(weights: Weights) -> Weights:
    if not len(weights.get("memory", ())):
        return weights
    slots = weights["memory"].swapaxes(0, 1)
    return weights | {"memory": np.stack([_group_means(vectors) for vectors in slots], axis=1)}


def _group_means(vectors: np.ndarray) -> np.ndarray:
    """Microaggregation: halve (rows, size) vectors along their widest axis into small groups.

    The number of groups depends only on the number of rows, so all slots get the same.
    """
    if len(vectors) < 2 * _MIN_GROUP_ROWS:
        return np.asarray(vectors.mean(axis=0, keepdims=True))
    order = vectors[:, vectors.var(axis=0).argmax()].argsort()
    return np.concatenate([_group_means(vectors[half]) for half in np.array_split(order, 2)])
