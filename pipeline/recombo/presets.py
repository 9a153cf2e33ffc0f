"""Resolves every `auto` in the settings, from the training data alone."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeVar

import numpy as np
import torch

from recombo.config.settings import Settings
from recombo.data.schema import Samples
from recombo.data.tokens import token_count
from recombo.errors import RecomboError
from recombo.models.compositions import fitting_compositions
from recombo.models.scaler import total_variance
from recombo.models.slot_model import SlotModel
from recombo.models.spec import ModelSpec
from recombo.training.plan import FitPlan, LossSpec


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
    alpha: float = 0.3
    prediction_weight: float = 10.0
    learning_rate: float = 8e-3


_PRESETS = {
    "small image": Preset("mlp", 256, 16, 128, 1200, 400, 30, 0.2),
    "image": Preset("conv", 256, 24, 128, 3000, 400, 12, 0.2),
    "audio": Preset("conv", 128, 16, 64, 1500, 400, 0.5),
    "text": Preset("mlp", 128, 16, 64, 1000, 400, 15),
    "table": Preset("mlp", 128, 16, 64, 800, 400, 3),
    "image to image": Preset("conv", 128, 16, 64, 1500, 400, 4, 0.1, 1.0, 1.0),
    "sequence": Preset("lstm", 32, 16, 128, 2500, 1000, 0, 0.1, 1.0, 1.0, 0.01),
}
# Without replay a step costs half as much, and the search needs a well-trained h.
_PAPER_IMAGE_PRESET = replace(_PRESETS["image"], steps=3500, trial_steps=700)
_PAPER_FIDELITY = 10
PRIMITIVE_FUNCTION = "primitive_function"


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
        self._settings, self._schema, self._target = settings, training.schema, settings.target
        spec = training.schema.input
        is_small = spec.kind == "image" and min(spec.shape[1:]) < 16
        name = "small image" if is_small else spec.kind
        self._preset = _PRESETS["image to image" if self._target == "image" else name]
        if self._target == "input":
            self._preset = replace(
                self._preset, fidelity=_PAPER_FIDELITY, norm_weight=0.05, alpha=1.0
            )
        elif (settings.model.recipe, name, self._target) == ("paper", "image", "labels"):
            self._preset = _PAPER_IMAGE_PRESET
        self._rows, self._deviation = len(training), 1.0
        if self._target != "sequence":
            self._deviation = math.sqrt(max(total_variance(spec.kind, training.inputs), 1e-6))

    @property
    def reach(self) -> float:
        """How many times below and above its start tuning looks, without a given range.

        Without labels, a short trial's score always gains from less regularization.
        """
        return 3.0 if self._target == "labels" else 1.5

    def variants(self) -> list[Variant]:
        """The first is the default."""
        model, spec = self._settings.model, self._schema.input
        recipe = chosen(model.recipe, "full")
        compositions = [model.composition]
        if self._target == "sequence":
            compositions = [PRIMITIVE_FUNCTION]
        elif model.composition == "auto":
            fitting = fitting_compositions(spec.kind, spec.shape, len(self._schema.factors))
            compositions = [self._schema.composition] if self._schema.composition else fitting
        augment = self._settings.train.augment
        if augment is True and spec.kind != "audio":
            raise RecomboError("train.augment is for audio. Make it auto or false.")
        augments = [True, False] if (augment, spec.kind) == ("auto", "audio") else [augment is True]
        variants = [Variant(recipe, c, a) for a, c in product(augments, compositions)]
        # The full recipe is known to win on the built-in tasks.
        if model.recipe == "auto" and not self._settings.data.task:
            # Fourth at the latest, so that the default number of trials still reaches it.
            variants.insert(3, replace(variants[0], recipe="paper"))
        return variants

    def start(self, variant: Variant) -> tuple[float, float]:
        """The λ and α that tuning starts from."""
        defaults = (self._preset.norm_weight, self._preset.alpha)
        if variant.recipe == "paper" and self._target == "labels":
            defaults = (0.05, 1.0) if variant.composition == "mask_color" else (0.2, 0.3)
        model = self._settings.model
        return chosen(model.norm_weight, defaults[0]), chosen(model.alpha, defaults[1])

    def plan(self, variant: Variant, norm_weight: float, alpha: float, seed: int) -> FitPlan:
        model, train, preset = self._settings.model, self._settings.train, self._preset
        is_full = variant.recipe == "full"
        has_labels, is_sequence = self._target == "labels", self._target == "sequence"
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
            target=self._target,
        )
        loss = LossSpec(
            alpha,
            norm_weight,
            chosen(model.reconstruction_weight, round(fidelity / self._deviation, 4)),
            chosen(model.prediction_weight, preset.prediction_weight),
            seen_softmax=has_labels and chosen(model.seen_softmax, is_full),
            replay=not is_sequence and chosen(model.replay, is_full),
            alignment=is_sequence and is_full,
        )
        batch_size = chosen(train.batch_size, preset.batch_size)
        # A few hundred rows are learnt long before the preset's steps are up.
        enough = max(600, 100 * self._rows // batch_size)
        # Small networks lose more to the conversions than bf16 gains them.
        is_large = (spec.kind, spec.encoder) == ("image", "conv")
        is_written = spec.kind in ("text", "sequence")
        return FitPlan(
            self._with_output(spec),
            loss,
            seed,
            chosen(train.steps, preset.steps if is_written else min(preset.steps, enough)),
            batch_size,
            chosen(train.learning_rate, preset.learning_rate),
            train.weight_decay,
            model.memory,
            variant.augment,
            clip=1.0 if is_sequence else None,
            precision=train.precision if is_large else chosen(train.precision, "fp32"),
        )

    def _with_output(self, spec: ModelSpec) -> ModelSpec:
        output = self._schema.target
        if output is None or self._target in ("labels", "input"):
            return spec
        if self._target == "image":
            return replace(spec, target_shape=output.shape, structure=self._schema.composition)
        levels = (token_count(self._schema.input), token_count(output))
        spec = replace(spec, levels=levels, composition=None)
        return replace(spec, target_shape=output.shape, structure=PRIMITIVE_FUNCTION)

    def trial_plan(self, plan: FitPlan) -> FitPlan:
        steps = chosen(self._settings.tune.steps, min(self._preset.trial_steps, plan.steps))
        return replace(plan, steps=steps)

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
            if self._target != "sequence":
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
