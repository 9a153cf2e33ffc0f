"""Plans fine-tuning: how many layers it trains, and its trials and fits."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from recombo.core.serialization import Storable
from recombo.core.settings import Settings
from recombo.core.space import FINETUNING_KEYS, Space, Values, ranges_around, with_values
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.schema import Originals, Schema
from recombo.training.config import LossSpec, ModelSpec, TrainConfig
from recombo.training.finetuning.backbones import ALL_LAYERS, backbone_class, load_backbone
from recombo.training.finetuning.features import BackboneRunner
from recombo.training.finetuning.loop import FinetuneConfig, FinetuneTrainer
from recombo.training.jobs import Job
from recombo.training.planner import memory_size, resolve_auto

# Two cores of a typical laptop, in fp32.
_FLOPS_PER_MINUTE = 60 * 2 * 45e9
MAX_AUTO_MINUTES = 20
# With their gradients and AdamW's state, this many weights take 6 GB.
_MAX_TRAINED_WEIGHTS = 400_000_000
# Training fewer of the layers than this is not worth the time.
_MIN_AUTO_SHARE = 1 / 4
_EPOCHS = 3
# A small data set gets more epochs, up to a limit, so that the head has steps enough to converge.
_MIN_STEPS = 300
_MAX_EPOCHS = 10
# The length of a tuning trial that is not stopped, as a share of a full fit.
TRIAL_SHARE = 1 / 3
# Roughly the share of the training rows that a fold, or the tuning split, trains on.
_FOLD_SHARE = 0.75
# The number of inputs from which the typical length is estimated.
SAMPLE_ROWS = 64
# Without the noise and the norm penalty there is no h either, and the head is a plain softmax.
SOFTMAX = {"finetune.lambda": 0.0, "finetune.alpha": 0.0}
_NORM_WEIGHT, _ALPHA = 0.002, 0.1
_TUNING_FACTOR = 3
_MAX_DEFAULT_LEARNING_RATE = 4e-4
_HEAD_LEARNING_RATE = 1e-2
# The weight of h's mean squared error, beside a cross-entropy of weight one.
_RECONSTRUCTION_WEIGHT = 0.1
_SLOT_SIZES = (16, 256)
_DECODER_HIDDEN = 64


@dataclass(frozen=True)
class EncoderProfile(Storable):
    """The size of an encoder, and the operations of its forward pass on a typical input."""

    width: int
    # The FLOPs outside the layers, and those of each layer.
    stem_flops: int
    layer_flops: list[int]
    layer_weights: list[int]
    is_splittable: bool

    @property
    def layer_count(self) -> int:
        return len(self.layer_flops)

    def caches(self, layers: int, settings: Settings) -> bool:
        """Whether the frozen layers run only once. Augmented inputs would need them every time."""
        has_frozen_layers = layers < self.layer_count
        augments = [settings.finetune.augment, *settings.tune.space.get("finetune.augment", [])]
        return self.is_splittable and has_frozen_layers and True not in augments


def profile_encoder(spec: EncoderSpec, sample: Originals) -> EncoderProfile:
    """Counts the operations for the input of `sample` whose length is nearest to the mean."""
    backbone = load_backbone(spec, ALL_LAYERS, "cpu")
    runner = BackboneRunner(backbone)
    arrays = runner.to_arrays(sample)
    lengths = np.array(list(map(len, arrays)))
    layer_flops = [0] * backbone.layer_count
    with FlopCounterMode(display=False) as counter:

        def add_total(index: int, sign: int, *_: object) -> None:
            layer_flops[index] += sign * counter.get_total_flops()

        for index, layer in enumerate(backbone.layers):
            layer.register_forward_pre_hook(partial(add_total, index, -1))
            layer.register_forward_hook(partial(add_total, index, 1))
        features = runner.features([arrays[np.abs(lengths - lengths.mean()).argmin()]])
    return EncoderProfile(
        width=features.shape[1],
        stem_flops=counter.get_total_flops() - sum(layer_flops),
        layer_flops=layer_flops,
        layer_weights=[sum(w.numel() for w in layer.parameters()) for layer in backbone.layers],
        is_splittable=backbone.is_splittable,
    )


def epoch_count(settings: Settings, rows: int) -> float:
    default = min(max(_EPOCHS, _MIN_STEPS / (rows / settings.finetune.batch_size)), _MAX_EPOCHS)
    return resolve_auto(settings.finetune.epochs, default)


def training_steps(settings: Settings, rows: int) -> int:
    """The steps of a full fit on this many rows."""
    return math.ceil(epoch_count(settings, rows) * (rows / settings.finetune.batch_size))


def fold_count(settings: Settings) -> int:
    return min(settings.finetune.folds, settings.methods.folds)


@dataclass(frozen=True)
class Budget:
    """The cost of all the fits of a study, or of a `Classifier`."""

    profile: EncoderProfile
    settings: Settings
    training_rows: int
    # The rows of the refit on all the data, or 0 if there is none.
    refit_rows: int = 0

    def minutes(self, layers: int) -> float:
        """The time that two CPU cores would take to train this many top layers."""
        settings, profile = self.settings, self.profile
        fold_steps = training_steps(settings, math.ceil(_FOLD_SHARE * self.training_rows))
        short_fits = fold_count(settings) + TRIAL_SHARE * settings.tune.trials
        steps = training_steps(settings, self.training_rows) + short_fits * fold_steps
        steps *= settings.repeats
        if self.refit_rows:
            steps += training_steps(settings, self.refit_rows)
        # A backward pass costs twice a forward one.
        flops = profile.stem_flops + 3 * sum(profile.layer_flops[-layers:])
        if not profile.caches(layers, settings):
            flops += sum(profile.layer_flops[:-layers])
        return flops * steps * settings.finetune.batch_size / _FLOPS_PER_MINUTE

    @property
    def max_layers(self) -> int:
        """All the layers, or as many as fit in memory."""
        totals = np.cumsum(self.profile.layer_weights[::-1])
        return max(1, int((totals <= _MAX_TRAINED_WEIGHTS).sum()))

    @property
    def min_auto_layers(self) -> int:
        return min(math.ceil(_MIN_AUTO_SHARE * self.profile.layer_count), self.max_layers)

    def layers(self, has_gpu: bool) -> int:
        """The number of top layers that `model.finetune` comes to. 0 leaves the encoder frozen."""
        setting = self.settings.model.finetune
        if not isinstance(setting, bool | str):
            return min(setting, self.profile.layer_count)
        if has_gpu or self.settings.requires_finetuning:
            return self.max_layers
        counts = range(self.min_auto_layers, self.max_layers + 1)
        return max((n for n in counts if self.minutes(n) <= MAX_AUTO_MINUTES), default=0)

    def describe(self, has_gpu: bool) -> str:
        """Says what will be trained and what that costs, or why nothing is and how to ask."""
        if layers := self.layers(has_gpu):
            cost = "on the GPU" if has_gpu else f"in about {self._duration(layers)} of two cores"
            return f"Fine-tuning trains {self.name_layers(layers)} {cost}."
        fewest = self.min_auto_layers
        return (
            f"The encoder stays frozen: there is no GPU, and fine-tuning "
            f"{self.name_layers(self.max_layers)} would take about "
            f"{self._duration(self.max_layers)} of two cores, or {self._duration(fewest)} for the "
            f"top {fewest}. It is often more accurate. To ask for it, set model.finetune to true "
            "or to a number of layers. A smaller embed.model is quicker."
        )

    def name_layers(self, layers: int) -> str:
        count = self.profile.layer_count
        return f"all {count} layers" if layers == count else f"the top {layers} of {count} layers"

    def _duration(self, layers: int) -> str:
        minutes = math.ceil(self.minutes(layers))
        return f"{minutes / 60:.0f} hours" if minutes >= 180 else f"{minutes} minute(s)"


@dataclass(frozen=True)
class FinetuneJob(Job):
    """Fine-tunes an encoder on `LabelledRows`, from a `FinetuneConfig`."""

    # It does not change the result, so finished work is kept when it is lowered.
    micro_batch_size: int | None = field(default=None, repr=False)

    def start(self, device: torch.device | str, rank: int = 0, workers: int = 1) -> FinetuneTrainer:
        return FinetuneTrainer(self.plan, self.rows, device, rank, workers, self.micro_batch_size)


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

    def with_values(self, values: Values) -> "FinetunePlanner":
        return replace(self, settings=with_values(self.settings, values))

    def variants(self) -> list[Values]:
        """The first is the default. Augmentation must win a trial, since it may hide a factor."""
        finetune, space = self.settings.finetune, self.settings.tune.space
        if (finetune.norm_weight, finetune.alpha) != ("auto", "auto") or space.keys() & SOFTMAX:
            return [{}]
        can_augment = backbone_class(self.encoder).can_augment and not self.is_cached
        may_try = can_augment and finetune.augment == "auto" and "finetune.augment" not in space
        return [{}, SOFTMAX, *[SOFTMAX | {"finetune.augment": True}] * may_try]

    def space(self) -> Space:
        """The `finetune` keys of `tune.space`. The default is each `auto` rate, λ and α."""
        given, start = self.settings.finetune.model_dump(by_alias=True), self.resolved()
        names = [name for name in ("learning_rate", "lambda", "alpha") if given[name] == "auto"]
        values = {f"finetune.{name}": start[f"finetune.{name}"] for name in names}
        space = {k: entry for k, entry in self.settings.tune.space.items() if k in FINETUNING_KEYS}
        return space or ranges_around(values, _TUNING_FACTOR)

    def resolved(self) -> Values:
        """The settings that can be searched. The epochs stay `auto`, as they depend on the rows."""
        finetune = self.settings.finetune
        rate = backbone_class(self.encoder).learning_rate_scale / self.width / self.layers**0.5
        rate = min(rate, _MAX_DEFAULT_LEARNING_RATE)
        return {
            "finetune.epochs": finetune.epochs,
            "finetune.batch_size": finetune.batch_size,
            "finetune.learning_rate": resolve_auto(finetune.learning_rate, rate),
            "finetune.lambda": resolve_auto(finetune.norm_weight, _NORM_WEIGHT),
            "finetune.alpha": resolve_auto(finetune.alpha, _ALPHA),
            "finetune.augment": finetune.augment is True,
        }

    def trial_plan(self, seed: int, rows: int) -> FinetuneConfig:
        plan = self.plan(seed, rows)
        return replace(plan, head=replace(plan.head, steps=math.ceil(TRIAL_SHARE * plan.steps)))

    def plan(self, seed: int, rows: int) -> FinetuneConfig:
        """A full fit on this many rows."""
        settings, levels, values = self.settings, self.schema.level_counts, self.resolved()
        has_slots = any(values[key] for key in SOFTMAX)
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
            alpha=values["finetune.alpha"],
            norm_weight=values["finetune.lambda"],
            reconstruction_weight=_RECONSTRUCTION_WEIGHT / self.width if has_slots else 0.0,
            seen_softmax=True,
        )
        head = TrainConfig(
            model=model,
            loss=loss,
            seed=seed,
            steps=training_steps(settings, rows),
            batch_size=settings.finetune.batch_size,
            learning_rate=_HEAD_LEARNING_RATE,
            weight_decay=settings.train.weight_decay,
            memory=memory_size(settings, levels),
            augment=values["finetune.augment"],
            clip=1.0,
            precision=settings.train.precision,
        )
        return FinetuneConfig(self.encoder, self.layers, values["finetune.learning_rate"], head)
