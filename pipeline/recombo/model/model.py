"""What a fitted model holds. It holds only what it uses, so most parts may be absent."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast
from warnings import warn

import numpy as np

from recombo.core.plugins import is_import_path
from recombo.core.serialization import Arrays, Storable
from recombo.data.design import Design
from recombo.data.holes import Possible
from recombo.data.lazy import AnyRows
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.projection import Projection
from recombo.data.schema import Schema
from recombo.methods.base import Fits, Method
from recombo.methods.grid import Grid
from recombo.methods.networks import SLOTS, NetworkMethod, Slots
from recombo.methods.plugins import UserEstimator
from recombo.model.calibration import Calibration, Conformal
from recombo.model.distribution import CALIBRATED_SHARE
from recombo.model.hole_prior import Plausibility
from recombo.model.imagining.decoder import SlotExamples
from recombo.model.imagining.tabular import TabularSampler
from recombo.model.outcomes import OutcomeFit
from recombo.model.shifts.adaptation import Adaptation
from recombo.model.shifts.empty_cells import EmptyCellStatistics
from recombo.model.shifts.new_levels import NewLevelConfig
from recombo.model.shifts.novelty import NoveltyDetector
from recombo.model.shifts.sessions import Session
from recombo.training.architectures import Weights
from recombo.training.config import ModelSpec
from recombo.training.finetuning.features import FinetunedEncoder
from recombo.training.targets import TARGETS

_MIN_GROUP_ROWS = 10


@dataclass(frozen=True)
class Fallback(Storable):
    """The fields of `Model` that differ for the best model without the fine-tuned encoder."""

    method: str
    calibration: Calibration
    conformal: Conformal


@dataclass(frozen=True)
class Model(Storable):
    """Predicts levels, an image or a sequence from an input, or outcomes from levels."""

    schema: Schema
    # A key of `TARGETS`, or "outcomes".
    target: str
    # For outcomes, every run of the user's table, with those that are pending or were held out.
    training_combinations: np.ndarray
    # The selected method, the fits of its members, and how their scores become probabilities.
    # `fits` also has g, h and f if they were trained, for the slots.
    method: str
    fits: Fits
    calibration: Calibration | None = None
    # Each method's cross-validated "unseen" and "seen" accuracy.
    validation: dict[str, dict[str, float | None]] | None = None

    # In place of those three, each of `design.outcomes` has its own fits, intervals and scores.
    outcomes: Sequence[OutcomeFit] = ()
    # The combinations that can occur, unless a call says otherwise.
    possible: Possible | None = None

    # From an input to features. `is_projected` says that the networks read those too.
    encoder: EncoderSpec | None = None
    projection: Projection | None = None
    is_projected: bool = False
    finetuned: FinetunedEncoder | None = None
    fallback: Fallback | None = None

    # From probabilities to a decision. The share is from 0 to 1, or "auto".
    unseen_share: float | str = CALIBRATED_SHARE
    plausibility: Plausibility | None = None
    conformal: Conformal | None = None

    # For rows that are unlike those of training.
    novelty: NoveltyDetector | None = None
    empty_cells: EmptyCellStatistics | None = None
    drift: Arrays | None = None
    new_levels: NewLevelConfig = NewLevelConfig()
    adaptation: Adaptation | None = None
    sessions: Sequence[Session] = ()
    # The record of each batch that it was adapted to.
    adaptations: Sequence[dict[str, Any]] = ()

    # For imagining. Where that gives an encoder's features, the width of each of its layers.
    sampler: TabularSampler | SlotExamples | None = None
    layer_widths: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of_outcomes(
        cls, schema: Schema, fits: list[OutcomeFit], runs: np.ndarray, possible: Possible | None
    ) -> Self:
        method = ", ".join(dict.fromkeys(fit.method for fit in fits))
        return cls(schema, "outcomes", runs, method, {}, outcomes=fits, possible=possible)

    def __post_init__(self) -> None:
        if any((fit.combinations >= self.schema.level_counts).any() for fit in self.outcomes):
            raise ValueError("the schema lacks levels that were measured")
        for fit in self.methods:
            if isinstance(fit, NetworkMethod) and fit.reads == "inputs":
                self._check_shapes(fit.config.model)

    def _check_shapes(self, spec: ModelSpec) -> None:
        spec_of_schema = replace(spec, levels=self.schema.level_counts)
        levels = TARGETS[spec.target].complete_spec(spec_of_schema, self.schema).levels
        shape = self.schema.input.shape
        if self.projection and self.is_projected:
            shape = (self.projection.width,)
        if (levels, shape) != (spec.levels, spec.shape):
            raise ValueError("the schema does not fit the networks")

    @property
    def methods(self) -> list[Method]:
        """Every fit that it holds."""
        return [*self.fits.values(), *(m for fit in self.outcomes for m in fit.fits.values())]

    @cached_property
    def design(self) -> Design:
        return Design(self.schema)

    @property
    def slots(self) -> Slots | None:
        return cast(Slots | None, self.fits.get(SLOTS))

    @property
    def grid(self) -> Grid:
        return Grid.of_schema(self.schema, self.training_combinations)

    @property
    def calibration_or_identity(self) -> Calibration:
        return self.calibration or Calibration.identity(SLOTS)

    @property
    def why_not_validated(self) -> str:
        """The end of an error message: why there are no cross-validation results, and the fix."""
        if self.validation is None:
            return "it was saved by an earlier release. Run its study again"
        return "its training data was too small to cross-validate. Train it on more combinations"

    @property
    def plugins(self) -> list[str]:
        """The import paths of those of its networks that are a user's own code."""
        specs = [fit.config.model for fit in self.methods if isinstance(fit, NetworkMethod)]
        names = [name for s in specs for name in (s.encoder, s.composition, s.predictor)]
        encoders = (self.encoder, self.finetuned and self.finetuned.spec)
        names += [encoder.name for encoder in encoders if encoder]
        return [name for name in dict.fromkeys(names) if name and is_import_path(name)]

    def with_encoders_near(self, folder: Path) -> Self:
        """The model with its local encoders' present paths. See `EncoderSpec.found_near`."""
        encoder, tuned = self.encoder and self.encoder.found_near(folder), self.finetuned
        tuned = tuned and replace(tuned, spec=tuned.spec.found_near(folder))
        return replace(self, encoder=encoder, finetuned=tuned)

    def network_rows(self, unprojected: AnyRows) -> AnyRows:
        """The rows as the networks read them. Features are computed as they are read."""
        if self.projection and self.is_projected:
            return self.projection.lazily(unprojected)
        return unprojected

    def with_possible(self, possible: Possible | None) -> "Model":
        """The seen combinations are always possible."""
        return replace(self, possible=possible and possible.including(self.grid.trained))

    def without_finetuning(self) -> "Model":
        """The model for rows that come without their photo, recording or text."""
        if self.fallback is None:
            return self
        return replace(self, **vars(self.fallback), finetuned=None, fallback=None)

    def without_training_rows(self) -> "Model":
        """The model without its sampler, and with group means as the search's memory."""
        fits = dict(self.fits)
        for name, fit in fits.items():
            if isinstance(fit, NetworkMethod):
                fits[name] = replace(fit, weights=_with_grouped_memory(fit.weights))
            elif isinstance(fit, UserEstimator):
                warn(
                    f"{name} is saved as it is. It may hold training rows, as an SVM does.",
                    stacklevel=3,
                )
        # A subclass of `Projection` may hold rows.
        projection = self.projection and Projection(self.projection.view, self.projection.arrays)
        return replace(self, fits=fits, projection=projection, sampler=None, layer_widths={})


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
