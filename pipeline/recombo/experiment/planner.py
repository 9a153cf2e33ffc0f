"""Resolves every `auto` in the settings, from the training data alone."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeVar

import numpy as np
import torch

from recombo.core.errors import RecomboError
from recombo.core.settings import Settings
from recombo.data.kinds import KINDS
from recombo.data.schema import Samples
from recombo.methods.base import Setting
from recombo.methods.grid import MOST_LISTED
from recombo.models.scaler import total_variance
from recombo.models.slot_model import SlotModel
from recombo.models.spec import ModelSpec
from recombo.models.targets import TARGETS
from recombo.models.targets.sequence import PRIMITIVE_FUNCTION
from recombo.training.plan import FitPlan, LossSpec

_PAPER_FIDELITY = 10
T = TypeVar("T")


def chosen(setting: T | str, default: T) -> T:
    return default if setting == "auto" else setting  # type: ignore[return-value]


@dataclass(frozen=True)
class Variant:
    """The discrete choices that validation may make."""

    recipe: str
    composition: str
    augment: bool

    def __str__(self) -> str:
        return f"{self.recipe}, {self.composition}" + ", augmented" * self.augment


class Planner:
    """Turns a study's settings into plans for fits on one repeat's training rows."""

    def __init__(self, settings: Settings, training: Samples) -> None:
        self._settings, self._schema = settings, training.schema
        spec = training.schema.input
        self._kind, self.target = KINDS[spec.kind], TARGETS[settings.target]
        is_paper = settings.model.recipe == "paper" and self.target.uses_labels
        self._preset = self.target.preset(self._kind.preset(spec.shape, is_paper))
        self._rows, self._deviation = len(training), 1.0
        if self.target.has_slots:
            self._deviation = math.sqrt(max(total_variance(spec.kind, training.inputs), 1e-6))

    def variants(self) -> list[Variant]:
        """The first is the default."""
        model, spec = self._settings.model, self._schema.input
        recipe = chosen(model.recipe, "full")
        compositions = [model.composition]
        if not self.target.has_slots:
            compositions = [PRIMITIVE_FUNCTION]
        elif model.composition == "auto":
            fitting = self._kind.compositions(spec.shape, len(self._schema.factors))
            known = self._schema.composition
            compositions = [known] if known in fitting else fitting
        augment = self._settings.train.augment
        if augment is True and not self._kind.augmentation:
            raise RecomboError("train.augment is for audio. Make it auto or false.")
        is_open = augment == "auto" and self._kind.augmentation
        augments = [True, False] if is_open else [augment is True]
        variants = [Variant(recipe, c, a) for a, c in product(augments, compositions)]
        # The full recipe is known to win on the built-in tasks.
        if model.recipe == "auto" and not self._settings.data.task:
            # Fourth at the latest, so that the default number of trials still reaches it.
            variants.insert(3, replace(variants[0], recipe="paper"))
        return variants

    def start(self, variant: Variant) -> tuple[float, float]:
        """The λ and α that tuning starts from."""
        defaults = (self._preset.norm_weight, self._preset.alpha)
        if variant.recipe == "paper" and self.target.uses_labels:
            defaults = (0.05, 1.0) if variant.composition == "mask_color" else (0.2, 0.3)
        model = self._settings.model
        return chosen(model.norm_weight, defaults[0]), chosen(model.alpha, defaults[1])

    def plan(self, variant: Variant, norm_weight: float, alpha: float, seed: int) -> FitPlan:
        model, train, preset = self._settings.model, self._settings.train, self._preset
        is_full = variant.recipe == "full"
        has_labels, has_slots = self.target.uses_labels, self.target.has_slots
        fidelity = _PAPER_FIDELITY if has_labels and not is_full else preset.fidelity
        has_prior = has_labels and chosen(model.level_prior, is_full)
        spec = ModelSpec(
            self._schema.input.kind,
            self._schema.input.shape,
            self._schema.level_counts,
            encoder=chosen(model.encoder, preset.encoder),
            decoder=model.decoder,
            composition=variant.composition,
            slot_size=chosen(model.slot_size, preset.slot_size),
            hidden=chosen(model.hidden, preset.hidden),
            prior_scale=prior_scale(norm_weight) if has_prior else None,
            target=self._settings.target,
        )
        loss = LossSpec(
            alpha,
            norm_weight,
            chosen(model.reconstruction_weight, round(fidelity / self._deviation, 4)),
            chosen(model.prediction_weight, preset.prediction_weight),
            seen_softmax=has_labels and chosen(model.seen_softmax, is_full),
            replay=has_slots and chosen(model.replay, is_full),
            alignment=is_full and not has_slots,
        )
        batch_size = chosen(train.batch_size, preset.batch_size)
        enough = max(600, 100 * self._rows // batch_size)
        # Small networks lose more to the conversions than bf16 gains them.
        is_large = (self._kind.convolved, spec.encoder) == ("pixels", "conv")
        return FitPlan(
            self.target.completed(spec, self._schema),
            loss,
            seed,
            chosen(train.steps, min(preset.steps, enough) if preset.follows_rows else preset.steps),
            batch_size,
            chosen(train.learning_rate, preset.learning_rate),
            train.weight_decay,
            model.memory,
            variant.augment,
            clip=self.target.clip,
            precision=train.precision if is_large else chosen(train.precision, "fp32"),
        )

    def trial_plan(self, plan: FitPlan) -> FitPlan:
        steps = chosen(self._settings.tune.steps, min(self._preset.trial_steps, plan.steps))
        return replace(plan, steps=steps)

    def setting(self, seed: int) -> Setting:
        """What the rivals go by. It does not depend on λ, α or anything that is tuned."""
        variants = self.variants()
        plan = self.plan(variants[0], 0.0, 0.0, seed)
        augments = tuple(dict.fromkeys(variant.augment for variant in variants))
        is_listed = math.prod(self._schema.level_counts) <= MOST_LISTED
        trials = self._settings.tune.trials
        return Setting(plan, self.trial_plan(plan).steps, trials, augments, is_listed)

    def check(self) -> None:
        """Builds each variant and passes two rows through it, to fail before any long work."""
        for variant in self.variants():
            plan = self.plan(variant, *self.start(variant), seed=0)
            workers = max(self._settings.train.workers, self._settings.tune.workers)
            if plan.batch_size < 2 * workers:
                raise RecomboError(
                    f"A batch of {plan.batch_size} cannot give two rows to each of {workers} "
                    "workers. Raise train.batch_size."
                )
            if self.target.has_slots:
                _check_shapes(plan.model)


def prior_scale(norm_weight: float) -> float:
    """λ, as a rule. With no norm term the level prior must still tell levels apart."""
    return norm_weight or 0.3


def _check_shapes(spec: ModelSpec) -> None:
    model = SlotModel(spec).eval()
    assert model.h is not None
    slots = torch.zeros(2, spec.slots, spec.slot_size)
    checks = (
        (f"model.encoder {spec.encoder}", model.encoders[0], (2, *spec.shape), (2, spec.slot_size)),
        (f"model.composition {spec.composition}", model.h, tuple(slots.shape), (2, *spec.shape)),
    )
    for name, network, given, wanted in checks:
        try:
            found = np.shape(network(torch.zeros(given)).detach())
        except Exception as error:
            raise RecomboError(f"{name} fails on a batch of shape {given}: {error}") from error
        if tuple(found) != wanted:
            raise RecomboError(
                f"{name} maps shape {given} to {tuple(found)}. It must give {wanted}."
            )
