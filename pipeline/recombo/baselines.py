"""The rivals: a linear classifier, and the plain network with a tuning budget of its own."""

from dataclasses import replace

import numpy as np
import torch

from recombo.data.schema import Samples
from recombo.models.scaler import Scaler
from recombo.training.plan import FitPlan, LossSpec

# Beyond this, LDA's covariance is too slow to invert, so the features are projected first.
_LDA_FEATURES = 3072
_LDA_ROWS = 20_000


def plain_plan(plan: FitPlan) -> FitPlan:
    """The same encoders, data and steps, with cross-entropy alone."""
    model = replace(plan.model, composition=None, prior_scale=None)
    return replace(plan, model=model, loss=LossSpec(), memory=1)


def plain_candidates(plan: FitPlan, trials: int, augments: list[bool]) -> list[FitPlan]:
    """As many trials as the model has, over learning rate and weight decay."""
    random = np.random.default_rng([plan.seed, 3])
    starts = [replace(plan, augment=augment) for augment in augments]
    drawn = [
        replace(
            plan,
            learning_rate=plan.learning_rate * 10 ** random.uniform(-1, 0.4),
            weight_decay=10 ** random.uniform(-3, 0),
        )
        for _ in range(trials)
    ]
    return (starts + drawn)[: max(trials, 1)]


def linear_predictions(
    training: Samples, tests: list[np.ndarray], _device: str
) -> list[np.ndarray]:
    """Shrinkage LDA for each factor, with the Ledoit-Wolf shrinkage, which needs no tuning."""
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    spec = training.schema.input
    scaler = Scaler(spec.kind, spec.shape).fit(training.inputs)
    training = training.at_most(max(_LDA_ROWS, 40 * max(training.schema.level_counts)))
    flat = [
        scaler(torch.tensor(inputs)).flatten(1).double().numpy()
        for inputs in (training.inputs, np.concatenate(tests))
    ]
    if flat[0].shape[1] > _LDA_FEATURES:
        projection = PCA(min(512, len(training)), random_state=0).fit(flat[0])
        flat = [projection.transform(rows) for rows in flat]
    columns = []
    for labels in training.labels.T:
        # LDA needs more rows than levels. Doubling the rows changes no mean.
        rows = np.tile(np.arange(len(labels)), 1 + (len(labels) <= len(set(labels))))
        lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
        columns.append(lda.fit(flat[0][rows], labels[rows]).predict(flat[1]))
    return np.split(np.stack(columns, 1), np.cumsum([len(inputs) for inputs in tests])[:-1])
