"""Resolves every `auto` in the networks' settings, from the training data alone."""

import math
from dataclasses import replace
from itertools import product
from typing import TypeVar

import numpy as np
import torch

from recombo.core.errors import RecomboError
from recombo.core.settings import Settings
from recombo.core.space import (
    NETWORK_KEYS,
    Space,
    Values,
    listed_values,
    ranges_around,
    with_values,
)
from recombo.data.kinds import KINDS
from recombo.data.schema import Samples
from recombo.training.architectures import total_variance
from recombo.training.config import LossSpec, ModelSpec, TrainConfig
from recombo.training.networks import SlotNetwork
from recombo.training.targets import TARGETS

_MIN_STEPS = 600
_MAX_EPOCHS = 100
_MIN_MEMORY = 1000
_MEMORY_ROWS_PER_LEVEL = 4
# The presets suit factors of up to so many levels. With more, the networks grow up to a width, and
# get a minimum of epochs, within a multiple of the preset's steps.
_MANY_LEVELS = 24
_MAX_WIDTH = 512
_MIN_EPOCHS = 6
_MAX_STEP_MULTIPLE = 3
_WARM_START_STEPS = 100
_PRODUCT_RANK = 32
_LEARNING_RATE_FACTOR = 3
# With less noise, a product term fits the few seen combinations and is wild in the holes.
_PRODUCT_ALPHA = 1.5

T = TypeVar("T")
# These start from the paper's recipe, with the λ and α that tuning would start from.
PAPER_ABLATIONS = ("paper", "only_seen_softmax", "only_level_prior", "only_replay")
# The others need no fit of g, h and f: they change the search, or the plain network.
TRAINED_ABLATIONS = ("no_noise", "no_norm", "no_entropy", "no_h", *PAPER_ABLATIONS)


def resolve_auto(setting: T | str, default: T) -> T:
    return default if setting == "auto" else setting  # type: ignore[return-value]


class Planner:
    """Turns the settings into `TrainConfig`s for one repeat's training rows."""

    def __init__(
        self, settings: Settings, training: Samples, input_variance: float | None = None
    ) -> None:
        self.target = target = TARGETS[settings.target]
        self._settings = settings
        self._training = training
        self._schema = schema = training.schema
        model, kind = settings.model, KINDS[schema.input.kind]
        # The total variance of the scaled inputs, which scales h's loss.
        self._input_variance = input_variance or (
            total_variance(schema.input.kind, training.inputs) if target.has_slots else 1.0
        )
        if settings.train.augment is True and not kind.augmentation:
            raise RecomboError("train.augment is for audio. Make it auto or false.")
        self._augment = resolve_auto(settings.train.augment, bool(kind.augmentation))
        self._recipe: str = resolve_auto(model.recipe, "full")
        self._compositions = target.compositions(schema)
        self._composition = resolve_auto(model.composition, self._compositions[0])
        self._preset = preset = target.preset(schema.input, self._recipe, self._composition)
        max_levels = max(schema.level_counts, default=0)
        self.has_many_levels = target.predicts_levels and max_levels > _MANY_LEVELS
        if self.has_many_levels:
            width = min(max_levels, _MAX_WIDTH, math.prod(schema.input.shape))
            steps = _MIN_EPOCHS * len(training) // preset.batch_size
            self._preset = replace(
                preset,
                slot_size=max(preset.slot_size, width),
                hidden=preset.hidden if preset.encoder == "linear" else max(preset.hidden, width),
                steps=int(np.clip(steps, preset.steps, _MAX_STEP_MULTIPLE * preset.steps)),
            )
        self._can_start_warm = (
            target.uses_labels
            and schema.input.kind == "features"
            and resolve_auto(model.encoder, preset.encoder) == "linear"
            and model.predictor == "auto"
            and self._composition in ("sum", "interacting")
        )
        # h decides only if it has a product term, which takes the level prior's centres.
        has_prior = self._adds("level_prior", model.level_prior)
        self._has_product = (
            self._can_start_warm and self._composition == "interacting" and has_prior
        )

    def with_values(self, values: Values) -> "Planner":
        return Planner(with_values(self._settings, values), self._training, self._input_variance)

    def _adds(self, addition: str, setting: bool | str = "auto") -> bool:
        """Whether one of the full recipe's additions is on, given its own setting."""
        is_wanted = resolve_auto(setting, self._recipe == "full")
        return addition in self.target.recipe_additions and bool(is_wanted)

    def variants(self) -> list[Values]:
        """The discrete settings that tuning compares where they are `auto`, the default first."""
        settings, start = self._settings, self.resolved()
        options: Space = {}
        # No other variant has won against a product term, nor the paper's on a built-in task.
        if not self._has_product:
            if settings.train.augment == "auto" and self._augment:
                options["train.augment"] = [True, False]
            if settings.model.composition == "auto" and len(self._compositions) > 1:
                options["model.composition"] = self._compositions
            if settings.model.recipe == "auto" and not settings.data.task:
                options["model.recipe"] = ["full"]
        options = {key: entry for key, entry in options.items() if key not in settings.tune.space}
        for key, entry in self._given_ranges().items():
            options[key] = [min(max(start[key], entry["low"]), entry["high"])]
        variants = [dict(zip(options, row, strict=True)) for row in product(*options.values())]
        if "model.recipe" in options:
            # Fourth at the latest, so that the default number of trials still reaches it.
            variants.insert(3, variants[0] | {"model.recipe": "paper"})
        return variants

    def _given_ranges(self) -> Space:
        tune = self._settings.tune
        ranges = {"model.lambda": tune.lambda_range, "model.alpha": tune.alpha_range}
        return {
            key: {"low": ends[0], "high": ends[1], "log": True}
            for key, ends in ranges.items()
            if ends != "auto"
        }

    def space(self) -> Space:
        """The networks' part of `tune.space`, or else λ, α and an `auto` learning rate."""
        space = {k: entry for k, entry in self._settings.tune.space.items() if k in NETWORK_KEYS}
        if not space:
            start = self.resolved()
            weights = {key: start[key] for key in ("model.lambda", "model.alpha")}
            space = ranges_around(weights, self.target.tuning_factor)
            if self._settings.train.learning_rate == "auto":
                rate = {"train.learning_rate": start["train.learning_rate"]}
                space |= ranges_around(rate, _LEARNING_RATE_FACTOR)
        return space | self._given_ranges()

    def resolved(self) -> Values:
        plan, given = self.plan(seed=0), self._settings.model
        values = vars(plan) | vars(plan.model) | vars(plan.loss)
        values |= {
            "recipe": self._recipe,
            "level_prior": plan.model.prior_scale is not None,
            "lambda": plan.loss.norm_weight,
            "decoder": given.decoder,
            "predictor": given.predictor,
        }
        return {key: values[key.partition(".")[2]] for key in NETWORK_KEYS}

    def plan(self, seed: int) -> TrainConfig:
        """The plan of g, h and f. On features they are usually linear, and start warm."""
        plan, has_product = self.plan_from_scratch(seed), self._has_product
        if not (has_product or (self._can_start_warm and self.has_many_levels)):
            return plan
        replay = plan.loss.replay and (not has_product or self._settings.model.replay is True)
        return replace(
            plan,
            model=replace(plan.model, decoder="linear", product_rank=_PRODUCT_RANK * has_product),
            loss=replace(plan.loss, replay=replay),
            warm_start=True,
            steps=resolve_auto(self._settings.train.steps, _WARM_START_STEPS),
        )

    def plan_from_scratch(self, seed: int) -> TrainConfig:
        model, train, preset = self._settings.model, self._settings.train, self._preset
        norm_weight = resolve_auto(model.norm_weight, preset.norm_weight)
        alpha = resolve_auto(model.alpha, _PRODUCT_ALPHA if self._has_product else preset.alpha)
        predictor = resolve_auto(model.predictor, None)
        has_prior = self._adds("level_prior", model.level_prior) and not predictor
        spec = ModelSpec(
            kind=self._schema.input.kind,
            shape=self._schema.input.shape,
            levels=self._schema.level_counts,
            encoder=resolve_auto(model.encoder, preset.encoder),
            decoder=model.decoder,
            composition=self._composition,
            slot_size=resolve_auto(model.slot_size, preset.slot_size),
            hidden=resolve_auto(model.hidden, preset.hidden),
            prior_scale=prior_scale(norm_weight) if has_prior else None,
            predictor=predictor,
            target=self._settings.target,
            unordered=self._schema.unordered.factors,
        )
        deviation = math.sqrt(max(self._input_variance, 1e-6))
        reconstruction_weight = round(preset.reconstruction_scale / deviation, 4)
        # The slots of unordered factors are interchangeable, so swapping one is meaningless.
        can_swap = spec.slots > 1 and not spec.unordered
        loss = LossSpec(
            alpha=alpha,
            norm_weight=norm_weight,
            reconstruction_weight=resolve_auto(model.reconstruction_weight, reconstruction_weight),
            prediction_weight=resolve_auto(model.prediction_weight, preset.prediction_weight),
            seen_softmax=self._adds("seen_softmax", model.seen_softmax),
            replay=self._adds("replay", model.replay) and can_swap,
            alignment=self._adds("alignment"),
        )
        # Small networks lose more to the conversions than bf16 gains them.
        is_large = (KINDS[spec.kind].conv_domain, spec.encoder) == ("pixels", "conv")
        batch_size, steps = resolve_auto(train.batch_size, preset.batch_size), preset.steps
        if preset.scales_steps_with_rows:
            steps = min(steps, max(_MIN_STEPS, _MAX_EPOCHS * len(self._training) // batch_size))
        return TrainConfig(
            model=self.target.complete_spec(spec, self._schema),
            loss=loss,
            seed=seed,
            steps=resolve_auto(train.steps, steps),
            batch_size=batch_size,
            learning_rate=resolve_auto(train.learning_rate, preset.learning_rate),
            weight_decay=train.weight_decay,
            memory=memory_size(self._settings, spec.levels),
            augment=self._augment,
            clip=self.target.clip,
            precision=train.precision if is_large else resolve_auto(train.precision, "fp32"),
        )

    def trial_plan(self, seed: int) -> TrainConfig:
        """A trial is as long as the final fit, since a shorter one prefers other values."""
        plan = self.plan(seed)
        return replace(plan, steps=resolve_auto(self._settings.tune.steps, plan.steps))

    def shortened(self, plan: TrainConfig) -> TrainConfig:
        """A cheaper fit, for a fold."""
        steps = plan.steps if plan.warm_start else min(self._preset.short_steps, plan.steps)
        return replace(plan, steps=resolve_auto(self._settings.tune.steps, steps))

    def check(self) -> None:
        """Passes two rows through each network that tuning may build, to fail before long work."""
        workers = max(self._settings.train.workers, self._settings.tune.workers)
        searched = [
            {key: value} for key, entry in self.space().items() for value in listed_values(entry)
        ]
        plans = [self.with_values(values).plan(seed=0) for values in [*self.variants(), *searched]]
        if (batch_size := min(plan.batch_size for plan in plans)) < 2 * workers:
            raise RecomboError(
                f"A batch of {batch_size} cannot give two rows to each of {workers} "
                "workers. Raise train.batch_size."
            )
        for spec in dict.fromkeys(replace(plan.model, prior_scale=None) for plan in plans):
            if spec.composition is not None:
                _check_shapes(spec)


def memory_size(settings: Settings, level_counts: tuple[int, ...]) -> int:
    """How many training rows have their slots kept for the search."""
    default = max(_MIN_MEMORY, _MEMORY_ROWS_PER_LEVEL * max(level_counts, default=0))
    return resolve_auto(settings.model.memory, default)


def prior_scale(norm_weight: float) -> float:
    """The level prior's logit scale: λ, unless that is 0, since it must still tell levels apart."""
    return norm_weight or 0.3


def _check_shapes(spec: ModelSpec) -> None:
    model = SlotNetwork(spec).eval()
    inputs, slots = (2, *spec.shape), (2, spec.slots, spec.slot_size)
    checks = [
        (f"model.encoder {spec.encoder}", model.g[0], inputs, (2, spec.slot_size)),
        (f"model.composition {spec.composition}", model.h, slots, inputs),
    ]
    if spec.predictor:
        shapes = (2, spec.slot_size), (2, spec.levels[0])
        checks.append((f"model.predictor {spec.predictor}", model.f[0], *shapes))
    for name, network, input_shape, expected in checks:
        try:
            actual = tuple(np.shape(network(torch.zeros(input_shape)).detach()))
        except Exception as error:
            message = f"{name} fails on a batch of shape {input_shape}: {error}"
            raise RecomboError(message) from error
        if actual != expected:
            raise RecomboError(
                f"{name} maps shape {input_shape} to {actual}. It must give {expected}."
            )


def active_ablations(settings: Settings) -> list[str]:
    """The ablations in the settings that apply to the target."""
    supported = TARGETS[settings.target].ablations or settings.ablations
    return [name for name in settings.ablations if name in supported]


def ablated_plan(name: str, tuned: TrainConfig, paper: TrainConfig) -> TrainConfig:
    plan = paper if name in PAPER_ABLATIONS else tuned
    model, loss = plan.model, plan.loss
    if name in PAPER_ABLATIONS:
        has_prior = name == "only_level_prior"
        scale = prior_scale(loss.norm_weight) if has_prior else None
        model = replace(model, prior_scale=scale, product_rank=0)
        loss = replace(loss, seen_softmax=name == "only_seen_softmax", replay=name == "only_replay")
    elif name == "no_noise":
        loss = replace(loss, alpha=0.0)
    elif name == "no_norm":
        loss = replace(loss, norm_weight=0.0)
    elif name == "no_entropy":
        loss = replace(loss, alpha=0.0, norm_weight=0.0)
    elif name == "no_h":
        model = replace(model, composition=None, product_rank=0)
        loss = replace(loss, reconstruction_weight=0.0, replay=False)
    return replace(plan, model=model, loss=loss)
