"""Decides how many layers to fine-tune, from a count of operations and never from a timing."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch.utils.flop_counter import FlopCounterMode

from recombo.core.settings import Settings
from recombo.data.dataset import Originals
from recombo.data.pretrained.weights import EncoderSpec
from recombo.finetuning.backbones import ALL_LAYERS, load_backbone
from recombo.finetuning.features import BackboneRunner

# Two cores of a typical laptop, in fp32.
_FLOPS_PER_MINUTE = 60 * 2 * 45e9
MAX_AUTO_MINUTES = 20
# With their gradients and AdamW's state, so many weights take 6 GB.
_MAX_TRAINED_WEIGHTS = 400_000_000
# Training fewer of the layers than this is not worth the time.
_MIN_AUTO_SHARE = 1 / 4
_EPOCHS = 3
# A small data set gets more epochs, up to a limit, so that the head has steps enough to converge.
_MIN_STEPS = 300
_MAX_EPOCHS = 10
# The length of a tuning trial, as a share of a full fit.
TRIAL_SHARE = 1 / 3
# Roughly the share of the training rows that a fold, or the tuning split, trains on.
_FOLD_SHARE = 0.75
# The number of inputs from which the typical length is estimated.
SAMPLE_ROWS = 64


@dataclass(frozen=True)
class EncoderProfile:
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
        return self.is_splittable and has_frozen_layers and settings.finetune.augment is not True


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


def training_steps(settings: Settings, rows: int) -> int:
    """The steps of a full fit on so many rows."""
    epochs, steps_per_epoch = settings.finetune.epochs, rows / settings.finetune.batch_size
    if isinstance(epochs, str):
        epochs = min(max(_EPOCHS, _MIN_STEPS / steps_per_epoch), _MAX_EPOCHS)
    return math.ceil(epochs * steps_per_epoch)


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
        """The time that two CPU cores would take to train so many top layers."""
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
