"""The interface of every method, so that all are tuned, validated, selected and stored alike.

As in scikit-learn, a method holds its hyperparameters and what it has learnt. It is a frozen
dataclass, so `fit` returns a fitted copy.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from recombo.core.serialization import Storable
from recombo.core.settings import Settings
from recombo.data.projection import Projection
from recombo.data.schema import Samples
from recombo.data.splitting.folds import HoldoutSplit, Rows
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores as Scores
from recombo.training.backend import Call
from recombo.training.planner import Planner
from recombo.training.targets import Target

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
class TrainingContext:
    """Everything that choosing and fitting one model may read. It holds no test row."""

    settings: Settings
    seed: int
    training: TrainingSet
    # One split of the training rows, on which the networks are tuned.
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


Scorer = Callable[[np.ndarray], Scores]


def learnt() -> Any:
    """Declares a field that `fit` sets. The repr, which names a fit in the journal, omits it."""
    return field(default=None, repr=False)


@dataclass(frozen=True)
class Method(Storable):
    """The base of the methods for labels and for outcomes. A stored model keeps its fields."""

    # One or two sentences for the report.
    description = "A further method."
    # Whether the selected model is compared with it in the verdict.
    is_rival = True
    # Whether it is a member of the ensemble `joined`.
    in_ensemble = True
    # What a fit takes: a "thread" beside other fits, a whole "process", or also a "gpu".
    runs_on = "thread"

    def fit(self, training: Any, device: str) -> Self:
        """Returns a copy in which the `learnt` fields are set."""
        raise NotImplementedError

    @property
    def can_be_stored(self) -> bool:
        return True

    def call(self, function: Callable[..., Any], *arguments: Any, name: str = "") -> Call:
        """Defers `function(self, *arguments, device)`, with the resources that a fit takes."""
        uses_gpu, is_thread_safe = self.runs_on == "gpu", self.runs_on == "thread"
        return Call(function, (self, *arguments), uses_gpu, is_thread_safe, name)


@dataclass(frozen=True)
class ClassificationMethod(Method):
    """A way to score combinations. Subclasses write `fit`, of a `TrainingSet`, and `scorer`."""

    # The projected "features", the networks' "inputs", the "finetuned" encoder's features, or the
    # frozen encoder's "unprojected" ones.
    reads = "features"
    # Whether calibration may move probability between seen combinations and holes.
    is_gated = True

    def applies_to(self, target: Target) -> bool:
        return target.supervised().uses_labels

    def candidates(self, context: TrainingContext) -> list[Self]:
        """Copies with the hyperparameters to choose among. The first is the default."""
        return [self]

    def for_folds(self, context: TrainingContext) -> Self:
        """What is fitted in a fold, which may be cheaper."""
        return self

    def scorer(self, grid: Grid, device: str, precision: str) -> Scorer:
        """Returns the function that scores a batch of rows."""
        raise NotImplementedError

    def with_variants(self, name: str) -> dict[str, "ClassificationMethod"]:
        """This fit under `name`, followed by any other ways to predict with it."""
        return {name: self}

    def members(self, name: str) -> list[str]:
        """Those of its variants whose scores calibration combines into its own prediction."""
        return [name]


Fits = dict[str, ClassificationMethod]


def with_all_variants(fits: Mapping[str, ClassificationMethod], names: Sequence[str] = ()) -> Fits:
    """The fits and their variants, or those of them that have these `names`."""
    variants = {key: v for name, fit in fits.items() for key, v in fit.with_variants(name).items()}
    return {name: variants[name] for name in names or variants}


class Ensemble:
    """Scores rows, as the networks read them, with each member. `Calibration` combines them."""

    def __init__(
        self,
        fits: Mapping[str, ClassificationMethod],
        grid: Grid,
        projection: Projection | None,
        device: str = "cpu",
        precision: str = "fp32",
    ) -> None:
        """`projection` is None if the rows will be features already."""
        self.grid = grid
        self._projection = projection
        self._reads = {name: fit.reads for name, fit in fits.items()}
        self._scorers = {name: fit.scorer(grid, device, precision) for name, fit in fits.items()}

    def features(self, rows: np.ndarray) -> np.ndarray:
        return self._projection(rows) if self._projection else rows

    def scores(
        self, rows: np.ndarray, finetuned: Any = None, unprojected: Any = None
    ) -> dict[str, Scores]:
        """The further arguments are other forms of the same rows, if any member reads those."""
        forms = {"inputs": rows, "unprojected": unprojected}
        if "features" in self._reads.values():
            forms["features"] = self.features(rows)
        if "finetuned" in self._reads.values():
            forms["finetuned"] = finetuned.astype(np.float32)
        return {name: score(forms[self._reads[name]]) for name, score in self._scorers.items()}
