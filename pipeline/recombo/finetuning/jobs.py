"""Fine-tuning as jobs for a backend: single fits, and the search for their hyperparameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch

from recombo.calibration import softmax_of
from recombo.core.settings import Settings, Tune
from recombo.data.grid import combinations_of
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.schema import Schema
from recombo.decision.known import keep_factors
from recombo.finetuning.backbones import backbone_class
from recombo.finetuning.budget import TRIAL_SHARE, training_steps
from recombo.finetuning.loop import FinetuneFit
from recombo.finetuning.plan import FinetunePlan, LabelledRows
from recombo.methods.grid import Grid
from recombo.methods.scores import Scores
from recombo.models.spec import ModelSpec
from recombo.training.plan import FitPlan, LossSpec
from recombo.tuning.criterion import balanced_accuracy
from recombo.tuning.jobs import Bounds
from recombo.tuning.planner import memory_size

# The variants: a plain seen-combination softmax, g/h/f, and the first with augmented inputs.
SOFTMAX, SLOTS, AUGMENTED = "softmax", "slots", "softmax, augmented"
_INITIAL_VALUES = {"lambda": 0.002, "alpha": 0.1}
_TUNING_FACTOR = 3
_MAX_DEFAULT_LEARNING_RATE = 4e-4
_HEAD_LEARNING_RATE = 1e-2
# The weight of h's mean squared error, beside a cross-entropy of weight one.
_RECONSTRUCTION_WEIGHT = 0.1
_SLOT_SIZES = (16, 256)
_DECODER_HIDDEN = 64
_SCORING_CHUNK_ROWS = 64


@dataclass(frozen=True)
class TrialData:
    """The rows of a tuning trial. Validation has both unseen and seen combinations."""

    train: LabelledRows
    validation: LabelledRows
    schema: Schema


@dataclass(frozen=True)
class FinetuneJob:
    """A `Job` that fine-tunes an encoder."""

    plan: FinetunePlan
    rows: LabelledRows
    validation: TrialData | None = None
    # It does not change the result, so finished work is kept when it is lowered.
    micro_batch_size: int | None = field(default=None, repr=False)
    can_interleave: ClassVar[bool] = False

    def start(self, device: torch.device | str, rank: int = 0, workers: int = 1) -> FinetuneFit:
        return FinetuneFit(self.plan, self.rows, device, rank, workers, self.micro_batch_size)

    def score(self, fit: FinetuneFit) -> dict[str, float]:
        """The accuracy among combinations of a row's own kind, seen or unseen.

        Calibration later decides between the two kinds, so a trial's own bias does not matter.
        """
        assert self.validation is not None
        rows, trained = self.validation.validation, combinations_of(self.rows.labels)
        grid = Grid.of_schema(self.validation.schema, trained)
        scores = Scores(grid.from_level_logits(_level_logits(fit, rows)))
        distribution = softmax_of(scores, grid, keep_factors(rows.labels, grid.known_factors))
        is_seen = grid.has_seen(rows.labels)
        predicted = distribution.most_probable()
        if grid.crossed.hole_count:
            best_seen, best_hole, _ = distribution.best_seen_and_hole()
            predicted = np.where(is_seen[:, None], best_seen, best_hole)
        is_correct = grid.is_correct(predicted, rows.labels)
        unseen, seen = (
            float(is_correct[mask].mean()) if mask.any() else None for mask in (~is_seen, is_seen)
        )
        score = balanced_accuracy(unseen, seen)
        return {"val_unseen": unseen or 0.0, "val_seen": seen or 0.0, "score": score}


def _level_logits(fit: FinetuneFit, rows: LabelledRows) -> np.ndarray:
    """(rows, all levels)."""
    chunks = np.array_split(rows.indices, math.ceil(len(rows) / _SCORING_CHUNK_ROWS))
    with rows.file.open() as read, torch.no_grad():
        features = np.concatenate([fit.runner.features(read(chunk)) for chunk in chunks])
        logits = fit.head.f(fit.head.g(fit.head.preprocess(features)))
    return torch.cat(logits, 1).cpu().numpy()


@dataclass(frozen=True)
class FinetunePlanner:
    """Turns the settings into plans, for one encoder and one grid."""

    settings: Settings
    schema: Schema
    encoder: EncoderSpec
    layers: int
    width: int
    is_cached: bool

    @property
    def micro_batch_size(self) -> int | None:
        size = self.settings.finetune.micro_batch_size
        return None if isinstance(size, str) else size

    def variants(self) -> list[str]:
        """The first is the default. Augmentation must win a trial, since it may hide a factor."""
        finetune = self.settings.finetune
        if (finetune.norm_weight, finetune.alpha) != ("auto", "auto"):
            return [SLOTS]
        can_augment = backbone_class(self.encoder).can_augment and not self.is_cached
        may_try = can_augment and finetune.augment == "auto"
        return [SLOTS, SOFTMAX, AUGMENTED] if may_try else [SLOTS, SOFTMAX]

    def bounds(self, variant: str) -> Bounds:
        """A hyperparameter that the settings give is not tuned."""
        finetune = self.settings.finetune
        rate = backbone_class(self.encoder).learning_rate_scale / self.width / self.layers**0.5
        defaults = {"learning_rate": min(rate, _MAX_DEFAULT_LEARNING_RATE)}
        if variant == SLOTS:
            defaults |= _INITIAL_VALUES
        given = finetune.model_dump(by_alias=True)
        return {
            name: (default / _TUNING_FACTOR, default * _TUNING_FACTOR)
            if given[name] == "auto"
            else (given[name], given[name])
            for name, default in defaults.items()
        }

    def initial_values(self, variant: str) -> dict[str, float]:
        """The geometric middle of each range."""
        return {name: math.sqrt(low * high) for name, (low, high) in self.bounds(variant).items()}

    def plan(self, variant: str, values: dict[str, float], seed: int, rows: int) -> FinetunePlan:
        """A full fit on so many rows."""
        settings, levels, has_slots = self.settings, self.schema.level_counts, variant == SLOTS
        model = ModelSpec(
            kind="features",
            shape=(self.width,),
            levels=levels,
            encoder="linear",
            composition="sum" if has_slots else None,
            slot_size=int(np.clip(max(levels), *_SLOT_SIZES)),
            hidden=_DECODER_HIDDEN,
            unordered=self.schema.unordered.factors,
        )
        loss = LossSpec(
            alpha=values.get("alpha", 0.0),
            norm_weight=values.get("lambda", 0.0),
            reconstruction_weight=_RECONSTRUCTION_WEIGHT / self.width if has_slots else 0.0,
            seen_softmax=True,
        )
        head = FitPlan(
            model=model,
            loss=loss,
            seed=seed,
            steps=training_steps(settings, rows),
            batch_size=settings.finetune.batch_size,
            learning_rate=_HEAD_LEARNING_RATE,
            weight_decay=settings.train.weight_decay,
            memory=memory_size(settings, levels),
            augment=variant == AUGMENTED or settings.finetune.augment is True,
            clip=1.0,
            precision=settings.train.precision,
        )
        return FinetunePlan(self.encoder, self.layers, values["learning_rate"], head)


@dataclass(frozen=True)
class FinetuneSearch:
    """The `SearchJob` of one repeat: the variant, the encoder's learning rate, λ and α."""

    planner: FinetunePlanner
    seed: int
    data: TrialData
    trials: int

    def variants(self) -> list[str]:
        return self.planner.variants()

    def initial_values(self, variant: str) -> dict[str, float]:
        return self.planner.initial_values(variant)

    def bounds(self, variant: str, settings: Tune) -> Bounds:
        return self.planner.bounds(variant)

    def trial_plan(self, variant: str, values: dict[str, float]) -> FinetunePlan:
        plan = self.planner.plan(variant, values, self.seed, len(self.data.train))
        return replace(plan, head=replace(plan.head, steps=math.ceil(TRIAL_SHARE * plan.steps)))

    def job_factory(self) -> Callable[[FinetunePlan], FinetuneJob]:
        size = self.planner.micro_batch_size
        return partial(
            FinetuneJob, rows=self.data.train, validation=self.data, micro_batch_size=size
        )
