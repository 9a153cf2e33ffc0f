"""The interface of a target: everything that depends on what kind of output Y is."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from recombo.core.errors import RecomboError
from recombo.data.kinds import KINDS
from recombo.data.kinds.base import Preset
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.models.scaler import total_variance
from recombo.models.spec import ModelSpec

ENTROPY_ABLATIONS = ("no_noise", "no_norm", "no_entropy", "paper")
SEARCH_ABLATIONS = (*ENTROPY_ABLATIONS, "no_search", "no_memory")
# A search may lose this much on seen combinations, against g(X) alone. Each point beyond that
# counts as _SEEN_PENALTY points lost on unseen ones.
_SEEN_TOLERANCE = 0.02
_SEEN_PENALTY = 5


@dataclass(frozen=True)
class ScorablePredictions:
    """A method's predictions for one test split, in the form that is compared with the truth."""

    # (rows, factors) level indices, or (rows, length) tokens.
    values: np.ndarray
    # The mean squared error of a pixel, for an image.
    error: float | None = None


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
    # since a short trial's score always gains from less regularization.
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

    def preset(self, inputs: InputSpec, recipe: str) -> Preset:
        """The default sizes and hyperparameters, given the `model.recipe` setting."""
        return KINDS[inputs.kind].preset(inputs.shape, False)

    def adjust_preset(self, preset: Preset, recipe: str, composition: str) -> Preset:
        """The preset with the loss weights that suit one variant."""
        return preset

    def compositions(self, schema: Schema) -> list[str]:
        """The compositions that `auto` tries. The first is the default."""
        names = KINDS[schema.input.kind].compositions(schema.input.shape, len(schema.factors))
        return [schema.composition] if schema.composition in names else names

    def input_deviation(self, training: Samples) -> float:
        """The total standard deviation of the scaled inputs, which scales h's loss."""
        return math.sqrt(max(total_variance(training.schema.input.kind, training.inputs), 1e-6))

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
        """One score for each search in `results`, where 1 is perfect."""
        return np.asarray((results.outputs == examples.targets).all(2).mean(1))

    def search_cost(self, lost_on_seen: float, steps: int) -> float:
        """What a search must gain on unseen combinations, where those alone are scored."""
        return _SEEN_PENALTY * max(0.0, lost_on_seen - _SEEN_TOLERANCE)

    # Predicting

    def predict(self, f: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's output, and the probabilities of its parts."""
        raise NotImplementedError

    def level_logits(self, model: Any, slots: np.ndarray) -> np.ndarray | None:
        """(rows, all levels) logits from (rows, slots, slot size), if the output is levels."""
        return None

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
