"""scikit-learn's random forest, gradient boosting and ridge regression, on one-hot levels.

Trees are stored as plain arrays, so that a model opens under any version of scikit-learn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from recombo.core.serialization import Arrays
from recombo.data.design import Design
from recombo.methods.base import learnt
from recombo.methods.outcomes.base import CombinationMeans, PredictFunction, RegressionMethod

# The largest subsample for one tree, which bounds the training time and the model's size.
_MAX_ROWS_PER_TREE = 10_000
_MAX_DENSE_VALUES = 1 << 25
_PENALTIES = np.logspace(-4, 2, 13)


@dataclass(frozen=True)
class _TreeEnsemble(RegressionMethod):
    """A weighted sum of regression trees."""

    # The nodes of all trees. `roots` says where each tree starts.
    nodes: Arrays = learnt()

    def predictor(self, design: Design) -> PredictFunction:
        arrays = self.nodes
        columns, thresholds, children = arrays["columns"], arrays["thresholds"], arrays["children"]

        def predict(labels: np.ndarray) -> np.ndarray:
            features = design.features(labels, self.levels).toarray()
            nodes = np.tile(arrays["roots"], len(labels))
            rows = np.arange(len(labels)).repeat(len(arrays["roots"]))
            # Traverse all trees at once, one depth per iteration. Leaves have a negative column.
            active = np.arange(len(nodes))
            while len(active := active[columns[nodes[active]] >= 0]):
                current = nodes[active]
                goes_right = features[rows[active], columns[current]] > thresholds[current]
                nodes[active] = children[current, goes_right.view(np.int8)]
            return np.bincount(rows, arrays["values"][nodes])

        return predict

    def _with_trees(
        self, estimators: Sequence[Any], weight: float, training: CombinationMeans
    ) -> Self:
        trees = [estimator.tree_ for estimator in estimators]
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        children = [
            np.stack([tree.children_left, tree.children_right], axis=1) + root
            for tree, root in zip(trees, roots, strict=True)
        ]
        arrays = {
            "roots": roots.astype(np.int32),
            "children": np.concatenate(children).astype(np.int32),
            "columns": np.concatenate([tree.feature for tree in trees]).astype(np.int32),
            "thresholds": np.concatenate([tree.threshold for tree in trees]).astype(np.float32),
            "values": np.concatenate(
                [weight * tree.value.ravel() for tree in trees], dtype=np.float32
            ),
        }
        return replace(self, nodes=arrays, levels=training.design.level_counts)


class Forest(_TreeEnsemble):
    """`RandomForestRegressor` with its defaults."""

    description = "An ordinary random forest on one-hot levels and any descriptors."

    def fit(self, training: CombinationMeans, device: str) -> Self:
        from sklearn.ensemble import RandomForestRegressor

        max_samples = _MAX_ROWS_PER_TREE if len(training) > _MAX_ROWS_PER_TREE else None
        model = RandomForestRegressor(max_samples=max_samples, random_state=self.seed)
        model.fit(_tree_features(training), training.targets, _sample_weights(training))
        return self._with_trees(model.estimators_, 1 / len(model.estimators_), training)


class Boosting(_TreeEnsemble):
    """Stochastic gradient boosting. More data gets more and deeper trees."""

    description = "Gradient-boosted trees on the same features."

    def fit(self, training: CombinationMeans, device: str) -> Self:
        from sklearn.ensemble import GradientBoostingRegressor

        count = len(training)
        model = GradientBoostingRegressor(
            n_estimators=int(np.clip(count, 100, 500)),
            learning_rate=0.08,
            max_depth=int(np.clip(np.log2(count) / 2 + 1, 3, 9)),
            min_samples_leaf=2,
            subsample=min(0.6, _MAX_ROWS_PER_TREE / count) if count > 2 else 1.0,
            max_features=0.3,
            init="zero",
            random_state=self.seed,
        )
        model.fit(_tree_features(training), training.targets, _sample_weights(training))
        return self._with_trees(model.estimators_[:, 0], model.learning_rate, training)


def _tree_features(training: CombinationMeans) -> Any:
    """Trees grow faster on a dense array, so one is used where it fits."""
    features = training.features()
    if np.prod(features.shape) <= _MAX_DENSE_VALUES:
        return features.toarray()
    # scikit-learn's trees refuse 64-bit indices.
    features.indices = features.indices.astype(np.int32)
    features.indptr = features.indptr.astype(np.int32)
    return features


def _sample_weights(training: CombinationMeans) -> np.ndarray | None:
    return training.weights if training.counts.max() > 1 else None


@dataclass(frozen=True)
class AdditiveRegression(RegressionMethod):
    """scikit-learn's `RidgeCV`, which chooses its penalty by leave-one-out error."""

    description = "Each level adds its own effect to the outcome."

    coefficients: np.ndarray = learnt()
    intercept: float = learnt()

    def fit(self, training: CombinationMeans, device: str) -> Self:
        from sklearn.linear_model import Ridge, RidgeCV

        model = RidgeCV(_PENALTIES) if len(training) > 1 else Ridge()
        model.fit(training.features().astype(float), training.targets, training.weights)
        levels, intercept = training.design.level_counts, float(model.intercept_)
        return replace(self, levels=levels, coefficients=model.coef_, intercept=intercept)

    def predictor(self, design: Design) -> PredictFunction:
        weights = self.coefficients
        return lambda labels: design.features(labels, self.levels) @ weights + self.intercept
