"""Resolves every `auto` in the settings, from the training data alone."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeVar

import numpy as np
import torch

from recombo.config.settings import Settings
from recombo.data.schema import Samples
from recombo.errors import RecomboError
from recombo.models.compositions import fitting_compositions
from recombo.models.scaler import total_variance
from recombo.models.slot_model import SlotModel
from recombo.models.spec import ModelSpec
from recombo.training.plan import FitPlan, LossSpec

LEARNING_RATE = 8e-3
PREDICTION_WEIGHT = 10.0


@dataclass(frozen=True)
class Preset:
    encoder: str
    hidden: int
    slot_size: int
    batch_size: int
    steps: int
    trial_steps: int
    # The full recipe's reconstruction weight, times the inputs' total standard deviation.
    fidelity: float
    norm_weight: float = 0.5


_PRESETS = {
    "small image": Preset("mlp", 256, 16, 128, 1200, 400, 30, 0.2),
    "image": Preset("conv", 256, 24, 128, 3000, 400, 12, 0.2),
    "audio": Preset("conv", 128, 16, 64, 1500, 400, 0.5),
    "text": Preset("mlp", 128, 16, 64, 1000, 400, 15),
    "table": Preset("mlp", 128, 16, 64, 800, 400, 3),
}
# Without replay a step costs half as much, and the search needs a well-trained h.
_PAPER_IMAGE_PRESET = replace(_PRESETS["image"], steps=3500, trial_steps=700)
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
        is_small = spec.kind == "image" and min(spec.shape[1:]) < 16
        name = "small image" if is_small else spec.kind
        is_paper_image = (settings.model.recipe, name) == ("paper", "image")
        self._preset = _PAPER_IMAGE_PRESET if is_paper_image else _PRESETS[name]
        self._rows = len(training)
        self._deviation = math.sqrt(max(total_variance(spec.kind, training.inputs), 1e-6))

    def variants(self) -> list[Variant]:
        """The first is the default."""
        model, spec = self._settings.model, self._schema.input
        recipe = chosen(model.recipe, "full")
        compositions = [model.composition]
        if model.composition == "auto":
            fitting = fitting_compositions(spec.kind, spec.shape, len(self._schema.factors))
            compositions = [self._schema.composition] if self._schema.composition else fitting
        augment = self._settings.train.augment
        if augment is True and spec.kind != "audio":
            raise RecomboError("train.augment is for audio. Make it auto or false.")
        augments = [True, False] if (augment, spec.kind) == ("auto", "audio") else [augment is True]
        variants = [Variant(recipe, c, a) for a, c in product(augments, compositions)]
        # The full recipe is known to win on the built-in tasks, which name their composition.
        if model.recipe == "auto" and not self._schema.composition:
            variants.append(replace(variants[0], recipe="paper"))
        return variants

    def start(self, variant: Variant) -> tuple[float, float]:
        """The λ and α that tuning starts from."""
        defaults = (self._preset.norm_weight, 0.3)
        if variant.recipe == "paper":
            defaults = (0.05, 1.0) if variant.composition == "mask_color" else (0.2, 0.3)
        model = self._settings.model
        return chosen(model.norm_weight, defaults[0]), chosen(model.alpha, defaults[1])

    def plan(self, variant: Variant, norm_weight: float, alpha: float, seed: int) -> FitPlan:
        model, train, preset = self._settings.model, self._settings.train, self._preset
        is_full = variant.recipe == "full"
        fidelity = preset.fidelity if is_full else _PAPER_FIDELITY
        spec = ModelSpec(
            self._schema.input.kind,
            self._schema.input.shape,
            self._schema.level_counts,
            encoder=chosen(model.encoder, preset.encoder),
            decoder=model.decoder,
            composition=variant.composition,
            slot_size=chosen(model.slot_size, preset.slot_size),
            hidden=chosen(model.hidden, preset.hidden),
            prior_scale=prior_scale(norm_weight) if chosen(model.level_prior, is_full) else None,
        )
        loss = LossSpec(
            alpha,
            norm_weight,
            chosen(model.reconstruction_weight, round(fidelity / self._deviation, 4)),
            chosen(model.prediction_weight, PREDICTION_WEIGHT),
            chosen(model.seen_softmax, is_full),
            chosen(model.replay, is_full),
        )
        batch_size = chosen(train.batch_size, preset.batch_size)
        # A few hundred rows are learnt long before the preset's steps are up.
        enough = max(600, 100 * self._rows // batch_size)
        return FitPlan(
            spec,
            loss,
            seed,
            chosen(train.steps, min(preset.steps, enough) if spec.kind != "text" else preset.steps),
            batch_size,
            chosen(train.learning_rate, LEARNING_RATE),
            train.weight_decay,
            model.memory,
            variant.augment,
        )

    def trial_plan(self, plan: FitPlan) -> FitPlan:
        steps = chosen(self._settings.tune.steps, min(self._preset.trial_steps, plan.steps))
        return replace(plan, steps=steps)

    def check(self) -> None:
        """Builds each variant and passes two rows through it, to fail before any long work."""
        for variant in self.variants():
            plan = self.plan(variant, *self.start(variant), seed=0)
            if plan.batch_size < 2 * self._settings.train.workers:
                raise RecomboError(
                    f"A batch of {plan.batch_size} cannot give two rows to each of train.workers. "
                    "Raise train.batch_size."
                )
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
