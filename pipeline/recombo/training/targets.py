"""Everything that depends on what the output Y is: levels, the input, an image or a sequence."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.core.plugins import build_plugin
from recombo.data.kinds import KINDS
from recombo.data.kinds.base import Preset, data_uri
from recombo.data.kinds.text import decode, encode, token_count
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.nn.compositions import Unstructured, swap_slots
from recombo.nn.layers import LevelPrior, Probes
from recombo.nn.model import SlotHeads, factor_cross_entropy
from recombo.training.architectures import build_composition, build_decoder, total_variance
from recombo.training.config import ModelSpec
from recombo.training.optimizer import AdamW, one_cycle

ENTROPY_ABLATIONS = ("no_noise", "no_norm", "no_entropy", "paper")
SEARCH_ABLATIONS = (*ENTROPY_ABLATIONS, "no_search", "no_memory")
# A search may lose this much on seen combinations, against g(X) alone. Each point beyond that
# counts as _SEEN_PENALTY points lost on unseen ones.
_SEEN_TOLERANCE = 0.02
_SEEN_PENALTY = 5
# A search can always lower the error of X, by adding detail that training kept out of the slots.
# So on unseen rows it must gain _DETAIL_PENALTY times its change on seen ones, plus _MIN_GAIN.
_DETAIL_PENALTY = 2
_MIN_GAIN = 0.01
_PROBE_ROWS = 30_000
_PROBE_STEPS = 1000
_PROBE_BATCH_SIZE = 256
_PROBE_LEARNING_RATE = 0.01
PRIMITIVE_FUNCTION = "primitive_function"


@dataclass(frozen=True)
class ScorablePredictions:
    """A method's predictions for one test split, in the form that is compared with the truth."""

    # (rows, factors) level indices, or (rows, length) tokens.
    values: np.ndarray
    # The mean squared error of a pixel, for an image.
    error: float | None = None


def matches(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """(searches, rows): whether an output is right. `targets` may lack the nuisance factors."""
    return np.asarray((outputs[..., : targets.shape[1]] == targets).all(2))


class Target:
    """A kind of output. The defaults are for g, h and f with an output that is not levels."""

    name: str
    # What a validation score is, in words.
    measure = "variance explained"
    # Whether a prediction is a level of each factor.
    predicts_levels = False
    # Whether training reads the factors' labels.
    uses_labels = False
    # Whether the model is g, h and f. If not, the target has networks of its own.
    has_slots = True
    # Whether `validation_scores` needs the search's reconstruction errors.
    scores_errors = False
    # What the `full` recipe adds to the paper's.
    recipe_additions: tuple[str, ...] = ("replay",)
    # Tuning searches from start / factor to start × factor. Without labels the range is narrow,
    # since a trial's score always gains from less regularization.
    tuning_factor = 1.5
    # The strides that validation compares. Only labels can show the gain of a short one.
    search_strides: tuple[float, ...] = (1.0,)
    # The largest norm of a gradient, if gradients are clipped.
    clip: float | None = None
    # The ablations that apply. None is all of them.
    ablations: tuple[str, ...] | None = None

    def supervised(self) -> "Target":
        """The target that the rivals train on."""
        return self

    def require_levels(self, action: str) -> None:
        """Refuses an `action` that needs a level of each factor, if this target has none."""
        if not self.predicts_levels:
            raise RecomboError(
                f"This model gives a whole {self.name} and names no levels, so it cannot "
                f"{action}. That needs a study with model.target: labels."
            )

    # Planning

    def preset(self, inputs: InputSpec, recipe: str, composition: str) -> Preset:
        """The default sizes and hyperparameters for this recipe and composition."""
        return KINDS[inputs.kind].preset(inputs.shape, False)

    def compositions(self, schema: Schema) -> list[str]:
        """The compositions that `auto` tries. The first is the default."""
        names = KINDS[schema.input.kind].compositions(schema.input.shape, len(schema.factors))
        return [schema.composition] if schema.composition in names else names

    def complete_spec(self, spec: ModelSpec, schema: Schema) -> ModelSpec:
        """The spec, with what it must know of the output."""
        return spec

    # Training

    def values(self, samples: Samples) -> np.ndarray:
        """Y as (rows, width), in the form of the model's outputs."""
        raise NotImplementedError

    def head(self, spec: ModelSpec) -> nn.Module:
        """Builds the predictor f."""
        raise NotImplementedError

    def scaled(self, values: Tensor, spec: ModelSpec) -> Tensor:
        """A batch of `values` in the shape and scale that `loss` takes."""
        return values

    def loss(self, f: Any, slots: Tensor, targets: Tensor) -> Tensor | None:
        """The (rows,) prediction loss, or None if f takes no part in training."""
        return None

    def recombined(self, f: Any, targets: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        """Y of the rows that replay makes by taking each slot from the row in `donors`."""
        return targets

    def finish(self, model: Any, training: Samples, seed: int) -> None:
        """Fits whatever must wait until g and h are final."""

    def validation_scores(self, results: Any, model: ModelSpec, examples: Any) -> np.ndarray:
        """(searches, rows): a score for each search in `results` and each row. 1 is perfect."""
        return matches(results.outputs, examples.targets)

    def search_cost(self, lost_on_seen: float, steps: int) -> float:
        """What a search must gain on unseen combinations, where those alone are scored."""
        return _SEEN_PENALTY * max(0.0, lost_on_seen - _SEEN_TOLERANCE)

    # Predicting

    def predict(self, f: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's output, and the probabilities of its parts."""
        raise NotImplementedError

    def columns(
        self, schema: Schema, outputs: np.ndarray, probabilities: np.ndarray
    ) -> dict[str, Any]:
        """The outputs as the columns that `predict` returns."""
        raise NotImplementedError

    # Testing

    def truth(self, samples: Samples) -> np.ndarray:
        """What a test row's prediction must equal."""
        return samples.labels

    def scorable(
        self, outputs: np.ndarray, test: Samples, all_tests: Samples
    ) -> ScorablePredictions:
        """The outputs for `test`, in the form of `truth`. `all_tests` has both test splits."""
        return ScorablePredictions(outputs)

    def test_columns(self, test: Samples, predicted: np.ndarray) -> dict[str, Any]:
        """The truth beside the scorable predictions, for predictions.parquet."""
        columns: dict[str, Any] = {}
        for k, (factor, levels) in enumerate(test.schema.factors.items()):
            names = np.array(levels, object)
            columns[factor] = names[test.labels[:, k]]
            if factor in test.schema.scored.factors:
                columns[f"{factor}_pred"] = names[predicted[:, k]]
        return columns


class LevelTarget(Target):
    """A target whose f gives (rows, levels) logits for each factor."""

    predicts_levels = True

    def predict(self, f: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
        best = [logits.softmax(1).max(1) for logits in f(slots)]
        return torch.stack([b.indices for b in best], 1), torch.stack([b.values for b in best], 1)

    def columns(
        self, schema: Schema, outputs: np.ndarray, probabilities: np.ndarray
    ) -> dict[str, Any]:
        columns = {}
        for k, (factor, levels) in enumerate(schema.factors.items()):
            columns[f"{factor}_pred"] = np.array(levels, object)[outputs[:, k]]
            columns[f"{factor}_confidence"] = probabilities[:, k].astype(float)
        return columns


class Labels(LevelTarget):
    """Supervised classification of every factor."""

    name = "labels"
    measure = "accuracy"
    uses_labels = True
    recipe_additions = ("seen_softmax", "level_prior", "replay")
    tuning_factor = 3.0
    search_strides = (1.0, 0.8, 0.7, 0.6, 0.5, 0.4)

    def preset(self, inputs: InputSpec, recipe: str, composition: str) -> Preset:
        preset = KINDS[inputs.kind].preset(inputs.shape, recipe == "paper")
        if recipe == "full":
            return preset
        if composition == "mask_color":
            return replace(preset, reconstruction_scale=10, norm_weight=0.05, alpha=1.0)
        return replace(preset, reconstruction_scale=10, norm_weight=0.2, alpha=0.3)

    def values(self, samples: Samples) -> np.ndarray:
        return samples.labels

    def head(self, spec: ModelSpec) -> nn.Module:
        size = spec.slot_size
        if spec.prior_scale:
            return LevelPrior(size, spec.levels, spec.prior_scale)
        if path := spec.predictor:
            return SlotHeads(build_plugin(path, slot_size=size, levels=n) for n in spec.levels)
        return SlotHeads(nn.Linear(size, count) for count in spec.levels)

    def loss(self, f: Any, slots: Tensor, targets: Tensor) -> Tensor | None:
        return factor_cross_entropy(f(slots), targets)

    def recombined(self, f: Any, targets: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        return swap_slots(donors, targets)


class Input(LevelTarget):
    """An autoencoder, Y = X. Probes that are fitted after g and h name what a slot holds."""

    name = "input"
    scores_errors = True
    ablations = SEARCH_ABLATIONS

    def supervised(self) -> Target:
        return Labels()

    def preset(self, inputs: InputSpec, recipe: str, composition: str) -> Preset:
        preset = super().preset(inputs, recipe, composition)
        return replace(preset, reconstruction_scale=10, norm_weight=0.05, alpha=1.0)

    def values(self, samples: Samples) -> np.ndarray:
        return np.zeros((len(samples), 0), np.int64)

    def head(self, spec: ModelSpec) -> nn.Module:
        return Probes(spec.slot_size, spec.levels).requires_grad_(False)

    def finish(self, model: Any, training: Samples, seed: int) -> None:
        """Assigns a slot to each factor, and trains the factor's probe on that slot."""
        training, probes = training.subsample(_PROBE_ROWS), model.f
        slots, labels = model.encode_stored(training.inputs), torch.tensor(training.labels)
        probes.slot_of.copy_(best_slots(slots, labels))
        optimizer = AdamW(list(probes.requires_grad_().parameters()), weight_decay=0.01)
        rng = np.random.default_rng([seed, 5])
        for step in range(_PROBE_STEPS):
            rows = torch.tensor(rng.integers(len(slots), size=_PROBE_BATCH_SIZE))
            probes.zero_grad()
            factor_cross_entropy(probes(slots[rows]), labels[rows]).mean().backward()
            optimizer.step(_PROBE_LEARNING_RATE * one_cycle(step, _PROBE_STEPS))
        probes.requires_grad_(False)

    def validation_scores(self, results: Any, model: ModelSpec, examples: Any) -> np.ndarray:
        variance = total_variance(model.kind, examples.inputs)
        return np.asarray(1 - results.errors / (variance or 1.0))

    def search_cost(self, lost_on_seen: float, steps: int) -> float:
        return _DETAIL_PENALTY * abs(lost_on_seen) + (_MIN_GAIN if steps else 0.0)


def best_slots(slots: Tensor, labels: Tensor) -> Tensor:
    """A distinct slot index for each factor, by linear assignment on explained variance."""
    explained = [
        [_explained_variance(slot, levels) for slot in slots.unbind(1)] for levels in labels.T
    ]
    return torch.tensor(linear_sum_assignment(explained, maximize=True)[1])


def _explained_variance(slot: Tensor, levels: Tensor) -> float:
    """The fraction of a slot's variance that lies between a factor's levels (ANOVA's η²)."""
    centred = slot - slot.mean(0)
    counts = levels.bincount()
    sums = centred.new_zeros(len(counts), slot.shape[1]).index_add_(0, levels, centred)
    between_levels = (sums.square().sum(1) / counts.clamp(min=1)).sum()
    return float(between_levels / (centred.square().sum() + 1e-9))


class Image(Target):
    """Image-to-image regression. Outputs are flat uint8 pixels."""

    name = "image"
    ablations = (*SEARCH_ABLATIONS, "no_h")

    def preset(self, inputs: InputSpec, recipe: str, composition: str) -> Preset:
        return Preset(
            encoder="conv",
            hidden=128,
            slot_size=16,
            batch_size=64,
            steps=1500,
            short_steps=400,
            reconstruction_scale=4,
            norm_weight=0.1,
            alpha=1.0,
            prediction_weight=1.0,
        )

    def complete_spec(self, spec: ModelSpec, schema: Schema) -> ModelSpec:
        assert schema.target is not None
        return replace(spec, target_shape=schema.target.shape, structure=schema.composition)

    def values(self, samples: Samples) -> np.ndarray:
        assert samples.schema.target is not None
        width = np.prod(samples.schema.target.shape)
        return np.asarray(samples.targets).reshape(len(samples), width)

    def head(self, spec: ModelSpec) -> nn.Module:
        output_spec = replace(spec, kind="image", shape=spec.target_shape)
        if spec.structure:
            return build_composition(spec.structure, output_spec)
        flat_spec = replace(output_spec, slot_size=spec.slots * spec.slot_size)
        return Unstructured(build_decoder(flat_spec, flat_spec.shape))

    def scaled(self, values: Tensor, spec: ModelSpec) -> Tensor:
        return values.unflatten(1, spec.target_shape) / 255

    def loss(self, f: Any, slots: Tensor, targets: Tensor) -> Tensor | None:
        return f.error(slots, targets)

    def recombined(self, f: Any, targets: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        return f.recombine(targets, slots, donors)

    def predict(self, f: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
        pixels = (255 * f(slots)).round().clamp(0, 255).byte().flatten(1)
        return pixels, slots.new_zeros(len(slots), 0)

    def validation_scores(self, results: Any, model: ModelSpec, examples: Any) -> np.ndarray:
        targets = examples.targets.astype(np.float32)
        errors = np.array([np.square(outputs - targets).mean(1) for outputs in results.outputs])
        return 1 - errors / (float(targets.var(0).mean()) or 1.0)

    def scorable(
        self, outputs: np.ndarray, test: Samples, all_tests: Samples
    ) -> ScorablePredictions:
        """An image counts as the combination, seen or unseen, whose target is nearest to it."""
        combinations, first_rows = np.unique(all_tests.labels, axis=0, return_index=True)
        targets = self.values(all_tests.take(first_rows)).astype(float)
        distances = np.square(targets).sum(1) - 2 * (outputs @ targets.T)
        error = np.square((outputs.astype(np.int32) - self.values(test)) / 255).mean()
        return ScorablePredictions(combinations[distances.argmin(1)], float(error))

    def columns(
        self, schema: Schema, outputs: np.ndarray, probabilities: np.ndarray
    ) -> dict[str, Any]:
        assert schema.target is not None
        return {"target_pred": [data_uri(row.reshape(schema.target.shape)) for row in outputs]}


class Words(Target):
    """Sequence-to-sequence prediction. Outputs are padded tokens, and there is no h or search."""

    name = "sequence"
    measure = "exact match"
    has_slots = False
    recipe_additions = ("alignment",)
    clip = 1.0
    ablations = ENTROPY_ABLATIONS

    def compositions(self, schema: Schema) -> list[str]:
        return [PRIMITIVE_FUNCTION]

    def complete_spec(self, spec: ModelSpec, schema: Schema) -> ModelSpec:
        assert schema.target is not None
        return replace(
            spec,
            levels=(token_count(schema.input), token_count(schema.target)),
            composition=None,
            target_shape=schema.target.shape,
            structure=PRIMITIVE_FUNCTION,
        )

    def values(self, samples: Samples) -> np.ndarray:
        assert samples.schema.target is not None
        return encode(samples.targets, samples.schema.target)

    def truth(self, samples: Samples) -> np.ndarray:
        return self.values(samples)

    def columns(
        self, schema: Schema, outputs: np.ndarray, probabilities: np.ndarray
    ) -> dict[str, Any]:
        assert schema.target is not None
        texts = decode(outputs, schema.target)
        return {"target_pred": texts, "target_confidence": probabilities[:, 0].astype(float)}

    def test_columns(self, test: Samples, predicted: np.ndarray) -> dict[str, Any]:
        assert test.schema.target is not None
        texts = decode(predicted, test.schema.target)
        return {"text": test.sources[:, 0], "target": test.targets, "target_pred": texts}


TARGETS: dict[str, Target] = {
    target.name: target for target in (Labels(), Input(), Image(), Words())
}
