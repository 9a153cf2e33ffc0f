"""A worked method of your own: each factor is read where the other factors leave no trace.

Copy this file into a study's plugins/ folder, then:

    recombo run -S methods.compare=partialled_out:PartialledOut
"""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import Tags


class PartialledOut(ClassifierMixin, BaseEstimator):
    """A logistic regression for each factor, blind to the directions of the others' effects."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def __sklearn_tags__(self) -> Tags:
        # These ask for a column of y for each factor. Without them, `fit` gets one at a time.
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output, tags.target_tags.single_output = True, False
        return tags

    def fit(self, X: np.ndarray, y: np.ndarray) -> "PartialledOut":
        self.classes_ = [np.unique(levels) for levels in y.T]
        design = [levels[:, None] == own for levels, own in zip(y.T, self.classes_, strict=True)]
        effects = Ridge(self.alpha).fit(np.hstack(design), X).coef_
        factor_of = np.repeat(np.arange(len(design)), [len(own) for own in self.classes_])
        self.blinds_, self.readers_ = [], []
        for factor, levels in enumerate(y.T):
            others = effects[:, factor_of != factor]
            blind = np.eye(X.shape[1]) - others @ np.linalg.pinv(others, rtol=1e-3)
            self.blinds_.append(blind)
            self.readers_.append(LogisticRegression(max_iter=500).fit(X @ blind, levels))
        return self

    def predict_proba(self, X: np.ndarray) -> list[np.ndarray]:
        pairs = zip(self.readers_, self.blinds_, strict=True)
        return [reader.predict_proba(X @ blind) for reader, blind in pairs]

    def predict(self, X: np.ndarray) -> np.ndarray:
        pairs = zip(self.classes_, self.predict_proba(X), strict=True)
        return np.stack([levels[chances.argmax(1)] for levels, chances in pairs], 1)
