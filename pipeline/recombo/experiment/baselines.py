"""The rivals: a linear model, and the plain network with a tuning budget of its own."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from recombo.core.journal import Result
from recombo.data.shards import Shards
from recombo.models.scaler import Scaler
from recombo.models.targets import TARGETS
from recombo.training.plan import FitPlan, LossSpec

# Beyond this, a covariance is too slow to invert, so the features are projected first.
_LINEAR_FEATURES = 3072
_LINEAR_ROWS = 20_000

Predict = Callable[[np.ndarray], np.ndarray]


def plain_plan(plan: FitPlan) -> FitPlan:
    """The same encoders, data and steps, with the prediction loss alone and no structure in f."""
    target = TARGETS[plan.model.target].rivals_target or plan.model.target
    model = replace(plan.model, composition=None, prior_scale=None, structure=None, target=target)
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


def linear_predictions(target: str, rows: Shards, tests: dict[str, Shards], _device: str) -> Result:
    from sklearn.decomposition import PCA

    spec, training = rows.schema.input, rows.sample()
    scaler = Scaler(spec.kind, spec.shape).fit(training.inputs)
    training = training.at_most(max(_LINEAR_ROWS, 40 * max(rows.schema.level_counts)))
    projection = None

    def features(inputs: np.ndarray) -> np.ndarray:
        flat = scaler(torch.tensor(inputs)).flatten(1).double().numpy()
        return flat if projection is None else projection.transform(flat)

    if np.prod(spec.shape) > _LINEAR_FEATURES:
        projection = PCA(min(512, len(training)), random_state=0).fit(features(training.inputs))
    wanted = TARGETS[target].values(training)
    predict = (_lda if TARGETS[target].uses_labels else _ridge)(features(training.inputs), wanted)

    def answers(shards: Shards) -> np.ndarray:
        parts = (shard.read() for shard in shards.input_shards())
        return np.concatenate([wanted[:0], *(predict(features(p)) for p in parts if len(p))])

    return Result({split: answers(shards) for split, shards in tests.items()})


def _lda(features: np.ndarray, labels: np.ndarray) -> Predict:
    """One for each factor, with the Ledoit-Wolf shrinkage, which needs no tuning."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    fitted = []
    for levels in labels.T:
        # LDA needs more rows than levels. Doubling the rows changes no mean.
        rows = np.tile(np.arange(len(levels)), 1 + (len(levels) <= len(set(levels))))
        lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
        fitted.append(lda.fit(features[rows], levels[rows]))
    return lambda rows: np.stack([lda.predict(rows) for lda in fitted], 1)


def _ridge(features: np.ndarray, pixels: np.ndarray) -> Predict:
    from sklearn.linear_model import Ridge

    ridge = Ridge().fit(features, pixels.astype(float))
    return lambda rows: ridge.predict(rows).round().clip(0, 255).astype(np.uint8)
