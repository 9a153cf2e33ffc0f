"""Runs a trained network's latent search on many rows: in chunks, and with early stopping."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recombo.core.errors import RecomboError
from recombo.core.precision import wants_bf16, without_tf32
from recombo.core.serialization import Storable
from recombo.data.lazy import AnyRows, blocks
from recombo.nn.search import Descent
from recombo.training.architectures import Weights
from recombo.training.backend import Backend, Call
from recombo.training.batches import Examples
from recombo.training.config import ModelSpec, SearchSpec
from recombo.training.kernels import Kernel, kernel_for
from recombo.training.networks import AnyNetwork, frozen
from recombo.training.sequences import SequenceModel
from recombo.training.targets import matches

# The convergence test compares the errors of two successive steps.
MIN_CONVERGENCE_STEPS = 2
# The learning rates that tuning tries for each optimizer. The first is the default.
LEARNING_RATES = {"adam": (0.2, 0.4), "newton": (1.0, 0.5)}
_NEWTON_MOMENTUM = 0.5
# Chunks have a fixed size, so that rounding, and hence predictions, do not depend on the number of
# actors. On a CPU a chunk fits the cache. On a GPU it is as large as memory comfortably allows.
CHUNK_ROWS = 250
_MAX_GPU_CHUNK_VALUES = 1 << 24
_MAX_GPU_CHUNK_ROWS = 1 << 14
NO_SEARCH = (SearchSpec(),)
# Stopping early may cost this much validation accuracy, as a mean over seen and unseen rows.
# Neither group may lose more than twice as much.
MAX_ACCURACY_DROP = 0.0025
_SKIP_FRACTIONS = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9)
_TOLERANCES = (None, -0.02, 0.0, 0.01, 0.03)
_CONFIDENCE_THRESHOLDS = (None, 0.999, 0.99, 0.95, 0.9, 0.8, 0.7)


def has_converged(spec: SearchSpec, previous_errors: Any, errors: Any, confidence: Any) -> Any:
    """A mask of the rows that should stop. The arguments are all tensors or all arrays.

    `confidence` is the lowest probability that f gives to any of a row's predicted levels.
    """
    # No probability exceeds 2, so without a threshold this mask is all false.
    is_confident = confidence > (2.0 if spec.confidence is None else spec.confidence)
    if spec.tolerance is None:
        return is_confident
    return (errors > (1 - spec.tolerance) * previous_errors) | is_confident


@dataclass(frozen=True)
class SearchEnd:
    """Where one search ended. `slots` and `iterate` are (rows, slots, slot size)."""

    # The point at the fraction `spec.stride` of the way from g(X) to `iterate`.
    slots: Tensor
    # The optimizer's last iterate.
    iterate: Tensor
    # The number of steps that each row took.
    steps: Tensor


class NetworkDescent(Descent):
    """A `Descent` by Adam or Gauss-Newton, in which a row that stops early leaves the batch.

    Early stopping is the paper's Appendix C: a familiar input needs little search, or none.
    """

    def __init__(self, kernel: Kernel, start: Tensor, inputs: Tensor, spec: SearchSpec) -> None:
        super().__init__(partial(kernel.gradient_for, spec), inputs, start, spec.learning_rate)
        self._kernel = kernel
        self._spec = spec
        self._start = self._iterate = start
        # The indices of the rows that are still searched, and their errors before the last step.
        self._active = torch.arange(len(start), device=start.device)
        self._errors = start.new_zeros(len(start))
        self._steps = torch.zeros_like(self._active)
        if spec.skip_below:
            self._drop_rows(kernel.error(start, inputs) < spec.skip_below)

    def update(self, gradient: Tensor, step: int) -> Tensor:
        """Gauss-Newton has one curvature for all rows, so its step costs no more than Adam's."""
        if self._spec.optimizer != "newton":
            return super().update(gradient, step)
        inverse_curvature = self._kernel.inverse_curvature(self._spec)
        update = (gradient.flatten(1) @ inverse_curvature).view_as(gradient)
        # Clip the norm, or a row of far higher curvature than the mean would diverge.
        norms = update.norm(dim=2, keepdim=True)
        update *= (self._kernel.rms_slot_distance / (norms + 1e-9)).clamp_(max=1)
        return self.exp_avg.mul_(_NEWTON_MOMENTUM).add_(update)

    def run_until(self, steps: int, stride: float) -> SearchEnd:
        """Continues until each row has taken `steps` steps in all, or has stopped early."""
        while len(self._active) and self.step < steps:
            previous_errors, self._errors = self._errors, self.advance()
            self._iterate = self._iterate.index_copy(0, self._active, self.slots)
            self._steps = self._steps.index_fill(0, self._active, self.step)
            if self._spec.stops_early and self.step >= MIN_CONVERGENCE_STEPS:
                confidence = torch.zeros_like(self._errors)
                if self._spec.confidence is not None:
                    slots = self._start[self._active].lerp(self.slots, stride)
                    confidence = self._kernel.model.outputs(slots)[1].amin(1)
                self._drop_rows(
                    has_converged(self._spec, previous_errors, self._errors, confidence)
                )
        return SearchEnd(self._start.lerp(self._iterate, stride), self._iterate, self._steps)

    def _drop_rows(self, is_done: Tensor) -> None:
        if not is_done.any():
            return
        remaining = (~is_done).nonzero()[:, 0]
        for name in ("slots", "x", "exp_avg", "exp_avg_sq", "_active", "_errors"):
            setattr(self, name, getattr(self, name).index_select(0, remaining))


@without_tf32()
def run_searches(kernel: Kernel, inputs: Tensor, specs: Sequence[SearchSpec]) -> list[SearchEnd]:
    """Searches the scaled `inputs` once for each spec.

    Specs without early stopping that differ only in steps and stride share one optimizer run.
    """
    start = kernel.model.g(inputs)
    descents, ends = {}, {}
    for spec in sorted(specs, key=lambda spec: spec.steps):
        run = spec if spec.stops_early else replace(spec, steps=0, stride=1.0)
        if run not in descents:
            descents[run] = NetworkDescent(kernel, start, inputs, run)
        ends[spec] = descents[run].run_until(spec.steps, spec.stride)
    return [ends[spec] for spec in specs]


@dataclass(frozen=True)
class SearchPredictions:
    """Predictions after a search. The first two axes of every array are (specs, rows)."""

    # Level indices, pixels or tokens.
    outputs: np.ndarray
    # The probability of each predicted level, or of a whole predicted sequence.
    confidence: np.ndarray
    # The number of search steps taken.
    steps: np.ndarray
    # ‖h(H) − X‖² at the search's last iterate. Zero unless `with_errors` was set.
    errors: np.ndarray
    # The slots H that f predicted from.
    slots: np.ndarray

    @staticmethod
    def concatenate(chunks: Sequence["SearchPredictions"]) -> "SearchPredictions":
        """Concatenates chunks along the axis of rows."""
        fields = zip(*(vars(chunk).values() for chunk in chunks), strict=True)
        return SearchPredictions(*(np.concatenate(arrays, axis=1) for arrays in fields))

    @property
    def has_diverged(self) -> np.ndarray:
        """For each spec, whether any row has a NaN or an infinite value."""
        diverged = np.zeros(len(self.slots), bool)
        for array in (self.slots, self.confidence, self.errors):
            diverged |= [not np.isfinite(spec_values).all() for spec_values in array]
        return diverged


# Runs a model and its search as `LocalSearcher.__call__` does, in this process or on Ray actors.
Searcher = Callable[..., SearchPredictions]


def search_chunks(stored: AnyRows, on_gpu: bool = False) -> Iterator[np.ndarray]:
    """Splits the rows into chunks. An empty input gives one empty chunk."""
    rows = CHUNK_ROWS
    if on_gpu:
        rows_that_fit = _MAX_GPU_CHUNK_VALUES // math.prod(stored.shape[1:])
        rows = max(min(rows_that_fit, _MAX_GPU_CHUNK_ROWS), CHUNK_ROWS)
    return blocks(stored, rows) if len(stored) else iter([np.asarray(stored)])


class LocalSearcher:
    """A `Searcher` in this process. It predicts each factor separately and masks no combination."""

    def __init__(self, model: AnyNetwork, bf16: bool = False) -> None:
        self.model = model
        self._kernel = None if isinstance(model, SequenceModel) else kernel_for(model, bf16)

    @without_tf32()
    def __call__(
        self,
        stored: AnyRows,
        specs: Sequence[SearchSpec] = NO_SEARCH,
        with_errors: bool = False,
        may_diverge: bool = False,
    ) -> SearchPredictions:
        """Predicts the unscaled rows `stored`, once for each spec.

        Divergence raises an error, unless `may_diverge` leaves the caller to check `has_diverged`.
        """
        if not len(stored):
            # Predict one dummy row, to get empty arrays of the right shapes.
            dummy_row = np.ones((1, *stored.shape[1:]), stored.dtype)
            dummy = self(dummy_row, specs, with_errors, may_diverge=True)
            return SearchPredictions(*(array[:, :0] for array in vars(dummy).values()))
        chunks = search_chunks(stored, on_gpu=self.model.device.type != "cpu")
        result = SearchPredictions.concatenate(
            [self._predict(c, specs, with_errors) for c in chunks]
        )
        for spec, has_diverged in zip(specs, result.has_diverged, strict=True):
            if has_diverged and spec.steps and not may_diverge:
                raise RecomboError(
                    f"The search diverged ({spec}): its slots are NaN or infinite. Lower "
                    f"search.learning_rate (now {spec.learning_rate:g}) or search.weight."
                )
        return result

    @torch.no_grad()
    def _predict(
        self, stored: np.ndarray, specs: Sequence[SearchSpec], with_errors: bool
    ) -> SearchPredictions:
        model, inputs = self.model, self.model.preprocess(stored)
        # Until the end, the first axis of each tensor is specs × rows.
        errors = slots = steps = torch.zeros(len(specs) * len(inputs))
        if isinstance(model, SequenceModel):
            # There is no search, so every spec gives the same output.
            tokens, confidence, _ = model.decode(inputs)
            outputs, confidence = (
                tokens.int().repeat(len(specs), 1),
                confidence.repeat(len(specs), 1),
            )
        else:
            assert self._kernel is not None
            ends = run_searches(self._kernel, inputs, specs)
            if with_errors and model.h is not None:
                errors = torch.cat([model.h.error(end.iterate, inputs) for end in ends])
            slots = torch.cat([end.slots for end in ends])
            steps = torch.cat([end.steps for end in ends])
            outputs, confidence = model.outputs(slots)
        tensors, shape = (
            (outputs, confidence, steps.int(), errors, slots),
            (len(specs), len(inputs)),
        )
        return SearchPredictions(*(tensor.unflatten(0, shape).cpu().numpy() for tensor in tensors))


def local_searcher(spec: ModelSpec, weights: Weights, precision: str, device: str) -> LocalSearcher:
    """Builds a `LocalSearcher` from stored weights."""
    model = frozen(spec, weights).to(device)
    return LocalSearcher(model, wants_bf16(precision, torch.device(device)))


def parallel_searcher(
    spec: ModelSpec, weights: Weights, precision: str, backend: Backend
) -> Searcher:
    """A `Searcher` that spreads the chunks of rows over the backend's actors."""
    build = Call(_chunk_searcher, (spec, weights, precision))

    def search(stored: AnyRows, *arguments: Any, **options: Any) -> SearchPredictions:
        chunks = search_chunks(stored, backend.maps_on_gpu())
        items = ((chunk, arguments, options) for chunk in chunks)
        return SearchPredictions.concatenate(list(backend.map(build, items)))

    return search


def _chunk_searcher(*arguments: Any) -> Callable[[tuple[Any, ...]], SearchPredictions]:
    search = local_searcher(*arguments)
    return lambda item: search(item[0], *item[1], **item[2])


@dataclass(frozen=True)
class StoppingRule(Storable):
    """An early stopping rule for the latent search."""

    spec: SearchSpec
    # The fraction of rows of seen combinations that skip the search. Unlike an error threshold,
    # it carries over to another model, whose errors have another scale.
    skipped_share: float = 0.0

    def spec_for(self, search: Searcher, seen_inputs: np.ndarray) -> SearchSpec:
        """The spec, with `skip_below` set to that quantile of this model's errors at g(X)."""
        errors = search(seen_inputs, with_errors=True).errors[0]
        return replace(self.spec, skip_below=float(np.quantile(errors, self.skipped_share)))


def choose_stopping(
    search: Searcher, spec: SearchSpec, unseen: Examples, seen: Examples
) -> tuple[StoppingRule, list[dict[str, float]]]:
    """Grid search for the rule that takes the fewest steps without losing accuracy.

    Also returns the accuracy after each step, on rows of unseen and of seen combinations. Rows
    are independent, so one full search shows what every rule would have done.
    """
    specs = [replace(spec, steps=steps) for steps in range(spec.steps + 1)]
    results = search(np.concatenate([unseen.inputs, seen.inputs]), specs, with_errors=True)
    # These three are (steps + 1, rows).
    is_correct = matches(results.outputs, np.concatenate([unseen.targets, seen.targets]))
    errors = results.errors
    confidence = results.confidence.min(2)
    rows = np.arange(is_correct.shape[1])
    groups = {"unseen": rows[: len(unseen)], "seen": rows[len(unseen) :]}

    def accuracies(correct: np.ndarray) -> dict[str, float]:
        return {name: float(correct[group].mean()) for name, group in groups.items() if len(group)}

    curve = [{"steps": steps, **accuracies(correct)} for steps, correct in enumerate(is_correct)]
    best_rule = StoppingRule(spec)
    best_cost = float(spec.steps)
    skip_fractions = _SKIP_FRACTIONS if len(seen) else (0.0,)
    for fraction, tolerance, threshold in product(
        skip_fractions, _TOLERANCES, _CONFIDENCE_THRESHOLDS
    ):
        rule = replace(spec, tolerance=tolerance, confidence=threshold)
        stops = np.zeros(is_correct.shape, bool)
        if fraction:
            stops[0] = errors[0] < np.quantile(errors[0, groups["seen"]], fraction)
        stops[MIN_CONVERGENCE_STEPS:] = has_converged(
            rule, errors[:-2], errors[1:-1], confidence[MIN_CONVERGENCE_STEPS:]
        )
        stops[-1] = True
        first_stop = stops.argmax(0)
        for max_steps in range(spec.steps, 0, -1):
            steps_taken = np.minimum(first_stop, max_steps)
            scores = accuracies(is_correct[steps_taken, rows])
            drops = [curve[-1][name] - score for name, score in scores.items()]
            if np.mean(drops) > MAX_ACCURACY_DROP or max(drops) > 2 * MAX_ACCURACY_DROP:
                break
            # A skipped row still costs one step, which computes its error.
            cost = float(np.maximum(steps_taken, 1).mean())
            if cost < best_cost:
                best_rule = StoppingRule(replace(rule, steps=max_steps), fraction)
                best_cost = cost
    return best_rule, curve
