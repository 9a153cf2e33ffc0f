"""All that recombo needs to know of one kind of output Y."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from recombo.data.kinds.base import Preset
from recombo.data.schema import Samples, Schema
from recombo.models.spec import ModelSpec

ENTROPY_ABLATIONS = ("no_noise", "no_norm", "no_entropy", "paper")
SEARCH_ABLATIONS = (*ENTROPY_ABLATIONS, "no_search", "no_memory")
# A search may cost this much on seen combinations, against g(X) alone. Each point beyond that
# counts as several lost on unseen ones.
_SEEN_TOLERANCE, _SEEN_PENALTY = 0.02, 5


@dataclass(frozen=True)
class Verdicts:
    """A method's answers on one split, in the form that is scored."""

    # Level indices or tokens, to be compared with `Target.truth`.
    found: np.ndarray
    error: float | None = None


class Target:
    name: str
    # Whether an answer is a level of each factor.
    names_levels = False
    # What a validation score is, in words.
    measure = "variance explained"
    # Whether training reads the factors' labels, so that methods can score combinations.
    uses_labels = False
    # Whether the model is g, h and f, with a search. If not, it has networks of its own.
    has_slots = True
    # Whether a validation score needs the search's reconstruction errors.
    needs_errors = False
    # Tuning looks so many times below and above its start. Without labels, a short trial's score
    # always gains from less regularization.
    tuning_reach = 1.5
    # The largest norm of a gradient, if there is one.
    clip: float | None = None
    # The ablations that have something to take away. None is all of them.
    ablations: tuple[str, ...] | None = None
    # The target that rivals train on, if it is another.
    rivals_target: str | None = None

    def preset(self, of_inputs: Preset) -> Preset:
        return of_inputs

    def completed(self, spec: ModelSpec, schema: Schema) -> ModelSpec:
        """The spec, with what it must know of the output."""
        return spec

    def values(self, samples: Samples) -> np.ndarray:
        """Y, a flat row for each sample, in the form of a model's answers."""
        raise NotImplementedError

    def head(self, spec: ModelSpec) -> nn.Module:
        """The predictor f."""
        raise NotImplementedError

    def scaled(self, values: Tensor, spec: ModelSpec) -> Tensor:
        return values

    def loss(self, f: Any, slots: Tensor, wanted: Tensor) -> Tensor | None:
        """Of each row. None if f takes no part in training."""
        return None

    def recombined(self, f: Any, wanted: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        """Y of the rows that replay imagines."""
        return wanted

    def answer(self, f: Any, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's answer, and the probabilities of its parts."""
        raise NotImplementedError

    def finish(self, model: Any, training: Samples, seed: int) -> None:
        """Whatever is fitted once g and h are final."""

    def validation_scores(self, found: Any, model: ModelSpec, examples: Any) -> np.ndarray:
        """One for each search in `found`, where 1 is perfect."""
        return np.asarray((found.outputs == examples.targets).all(2).mean(1))

    def search_cost(self, lost_on_seen: float, steps: int) -> float:
        """What a search must gain on unseen combinations to be worth it."""
        return _SEEN_PENALTY * max(0.0, lost_on_seen - _SEEN_TOLERANCE)

    def truth(self, samples: Samples) -> np.ndarray:
        """What a test row's answer must equal."""
        return samples.labels

    def judged(self, found: np.ndarray, tested: Samples, every: Samples) -> Verdicts:
        """`every` has the rows of both test splits."""
        return Verdicts(found)

    def columns(self, schema: Schema, found: np.ndarray, chances: np.ndarray) -> dict[str, Any]:
        """The answers, as `predict` gives them."""
        raise NotImplementedError

    def test_columns(self, tested: Samples, found: np.ndarray) -> dict[str, Any]:
        """The truth beside the judged answers, for predictions.parquet."""
        columns: dict[str, Any] = {}
        for k, (factor, levels) in enumerate(tested.schema.factors.items()):
            names = np.array(levels, object)
            columns |= {factor: names[tested.labels[:, k]], f"{factor}_pred": names[found[:, k]]}
        return columns
