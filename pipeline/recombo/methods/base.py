"""The interface that every method implements, so that all are tuned, scored and stored alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from recombo.core.journal import Result
from recombo.core.record import Progress
from recombo.core.settings import Settings
from recombo.data.projection import Projection
from recombo.data.schema import Samples
from recombo.data.splitting.folds import HoldoutSplit, Rows
from recombo.execution.backend import Backend
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores as Scores
from recombo.models.targets import Target
from recombo.tuning.planner import Planner
from recombo.tuning.trials import Trial

# A method's hyperparameters, as plain values that JSON can hold.
Options = dict[str, Any]
# What `StagedMethod.tune_inference` tried and chose, as plain values too.
InferenceChoice = dict[str, Any]
# The logit of a level that had no training row.
ABSENT_LOGIT = -1e3
_MAX_ROWS = 20_000
_MIN_ROWS_PER_LEVEL = 40


def row_limit(level_counts: tuple[int, ...]) -> int:
    """The most rows that a fit in memory takes."""
    return max(_MAX_ROWS, _MIN_ROWS_PER_LEVEL * max(level_counts))


@dataclass(frozen=True)
class TrainingSet:
    """Rows as the networks read them, and the projection that turns them into features."""

    rows: Rows
    # None if the rows are features already.
    projection: Projection | None = None

    def sample(self) -> Samples:
        """The rows in memory, evenly subsampled to `row_limit`."""
        return self.rows.sample().subsample(row_limit(self.rows.schema.level_counts))

    def features(self) -> tuple[np.ndarray, np.ndarray]:
        """The (rows, features) inputs and the (rows, factors) labels of `sample`.

        With unordered factors, a row occurs once in each order.
        """
        rows = self.sample()
        inputs = self.projection(rows.inputs) if self.projection else rows.inputs
        mirrored = replace(rows, inputs=inputs).with_mirrors()
        return mirrored.inputs, mirrored.labels


@dataclass(frozen=True)
class FitContext:
    """Everything that choosing and fitting one model may read. It holds no test row."""

    settings: Settings
    seed: int
    training: TrainingSet
    # One split of the training rows, on which the networks get short trials.
    tuning_split: HoldoutSplit
    folds: Sequence[HoldoutSplit]
    # The tuning split's rows of seen combinations, in the same features as `training`.
    seen_rows: Rows

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.settings, self.tuning_split.train.sample())

    @property
    def can_tune(self) -> bool:
        """Whether any combination could be spared for the tuning split."""
        return len(self.tuning_split.val_unseen) > 0


@dataclass(frozen=True)
class Tuning:
    """What tuning leaves: the options that cross-validation compares, and the trials so far."""

    candidates: list[Options]
    trials: Sequence[Trial] = ()
    best_trial: Trial | None = None


Scorer = Callable[[np.ndarray], Scores]


class Method:
    """A way to score combinations. Subclasses set `description`, and write `fit` and `scorer`."""

    # One or two sentences for the report.
    description = "A further method."
    # Whether the selected model is compared with it in the verdict.
    is_rival = True
    # Whether it reads the projected features even where the networks read raw inputs.
    reads_features = True
    # Whether it reads the features of the fine-tuned encoder instead.
    reads_finetuned = False
    # Whether a fit is slow, and may use a GPU.
    is_network = False
    # Whether fits may run side by side in threads of one process.
    is_thread_safe = True
    # Whether calibration may move probability between seen combinations and holes.
    is_gated = True
    # Whether it is a member of the ensemble `joined`.
    in_ensemble = True
    # Whether it stays a member where there are too few rows to validate the members.
    is_fallback = False

    def applies_to(self, target: Target, level_counts: tuple[int, ...]) -> bool:
        return target.supervised().uses_labels

    def candidates(self, context: FitContext) -> list[Options]:
        """The options to choose among. The first is the default."""
        return [{}]

    def tune(
        self, contexts: Sequence[FitContext], backend: Backend, progress: Progress
    ) -> list[Tuning]:
        """Narrows down the candidates for each repeat. By default the folds compare them all."""
        return [Tuning(self.candidates(context)) for context in contexts]

    def fold_options(self, options: Options, context: FitContext) -> Options:
        """The options for the fit in a fold, which may be a cheaper one."""
        return options

    def fit(self, options: Options, training: TrainingSet, device: str) -> Result:
        """Returns arrays and JSON values, which are all that a stored model keeps of the fit."""
        raise NotImplementedError

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        """Returns the function that scores a batch of rows with this fit."""
        raise NotImplementedError

    def variants(self, fitted: Result) -> dict[str, Result]:
        """Other ways to predict with the same fit, by the name that results give them."""
        return {}

    def can_be_stored(self, fitted: Result) -> bool:
        return True


class StagedMethod(Method):
    """A method whose fit is so long that a study gives each of its steps a stage.

    `tune` runs in the tune stage, `train` in the train stage, and `tune_inference` in infer, so
    that a change to how it predicts trains nothing again. Every stored model holds its fit.
    """

    def train(
        self, jobs: Sequence[tuple[Options, Rows]], backend: Backend, progress: Progress
    ) -> list[Result]:
        """Full-length fits, with checkpoints. Each has its loss `curve` among its notes."""
        raise NotImplementedError

    def tune_inference(
        self, context: FitContext, fit: Result, trial_fit: Result | None, backend: Backend
    ) -> InferenceChoice:
        """Chooses how `fit` predicts, on the tuning split, which `trial_fit` has not seen."""
        raise NotImplementedError

    def inference_options(self, options: Options, choice: InferenceChoice) -> Options:
        """The options of a fit that predicts as chosen."""
        raise NotImplementedError

    def simpler_inference(
        self, context: FitContext, choice: InferenceChoice
    ) -> tuple[str, InferenceChoice] | None:
        """One of its `variants` that this choice must beat on the folds, and its own choice."""
        return None

    def with_inference(self, context: FitContext, fit: Result, choice: InferenceChoice) -> Result:
        """The fit, set to predict as chosen."""
        return Result(fit.arrays, self.inference_options(fit.notes, choice))
