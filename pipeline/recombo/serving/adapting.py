"""Adapts a stored model to a batch of unlabelled rows, and records what it found."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from recombo.bundle import Bundle
from recombo.core.journal import Result
from recombo.data.schema import evenly_spaced
from recombo.monitoring.adaptation import Adaptation, SufficientStatistics, adapt
from recombo.serving.inference import Inference
from recombo.serving.rows import Batch, chunks_of

# The passes before the last need no more rows than this to find the holes.
EARLY_PASS_ROWS = 40_000
# A part of the batch, the adaptation so far, and the batch's log prior.
WorkItem = tuple[Batch, Adaptation, np.ndarray]


def make_sums_function(
    bundle: Bundle, precision: str, device: str
) -> Callable[[WorkItem], SufficientStatistics]:
    """The function that computes the sufficient statistics of one part of a batch."""
    inference = Inference(bundle, device, precision)

    def compute_sums(item: WorkItem) -> SufficientStatistics:
        part, state, log_prior = item
        total = state.empty_statistics
        for rows, finetuned in part.chunks():
            whitened = inference.ensemble.features(rows) @ state.basis
            total += state.sufficient_statistics(
                inference.unadapted_log_probabilities(rows, finetuned), whitened, log_prior
            )
        return total

    return compute_sums


def adapt_bundle(
    bundle: Bundle,
    read_batch: Callable[[bool], Iterable[Batch]],
    map_sums: Callable[[Iterable[WorkItem]], Iterator[SufficientStatistics]],
    source: dict[str, Any],
    n_blank: int = 0,
) -> Bundle:
    """A new model, with a record of the batch, which `source` names.

    `read_batch(is_last)` yields the batch in parts, and may yield a sample before the last pass.
    `map_sums` applies the function of `make_sums_function` to each item.
    """
    record = {**source, "holes": [], "foreign_rows": n_blank}
    parts, is_changed = dict(bundle.parts), False
    if "adaptation" not in parts:
        outcome = f"This model cannot adapt, because {_why_not_adaptable(bundle)}."
    elif bundle.grid.is_seen.all():
        outcome = "This model has seen every combination, so it has nothing to adapt to."
    else:

        def run_pass(
            state: Adaptation, log_prior: np.ndarray, is_last: bool
        ) -> Iterator[SufficientStatistics]:
            return map_sums((part, state, log_prior) for part in read_batch(is_last))

        initial = Adaptation.from_stored(parts["adaptation"])
        adapted, sums = adapt(initial, run_pass)
        holes = _describe_holes(bundle, adapted.counts - initial.counts)
        record |= {"holes": holes, "foreign_rows": n_blank + sums.n_outliers}
        if not holes:
            outcome = "No hole seems to occur often enough in this batch."
        elif not adapted.is_active:
            outcome = "On validation combinations, adapting did not help."
        else:
            outcome = f"Adapted to {len(holes)} hole(s) that seem to occur."
            parts["adaptation"], is_changed = adapted.stored(), True
    if not is_changed:
        outcome += " The model stays as it was."
    record |= {"is_changed": is_changed, "outcome": outcome}
    parts["adapted_on"] = Result(notes=[*adaptations_of(bundle), record])
    return replace(bundle, parts=parts)


def adapt_in_process(
    bundle: Bundle,
    batch: Batch,
    name: str,
    compute_sums: Callable[[WorkItem], SufficientStatistics],
    is_blank: np.ndarray,
) -> Bundle:
    """Adapts to `batch`, without the rows that `is_blank` marks, which count as foreign."""
    digest = hashlib.sha256()
    for chunk in chunks_of(batch.rows):
        digest.update(chunk.tobytes())
    kept = np.flatnonzero(~is_blank)
    sample = batch.take(kept[evenly_spaced(len(kept), EARLY_PASS_ROWS)])
    sample_parts = [Batch(*chunk) for chunk in sample.chunks()]
    return adapt_bundle(
        bundle,
        read_batch=lambda is_last: [batch.take(kept)] if is_last else sample_parts,
        map_sums=partial(map, compute_sums),
        source={"input": name, "rows": len(is_blank), "sha256": digest.hexdigest()},
        n_blank=len(is_blank) - len(kept),
    )


def adaptations_of(bundle: Bundle) -> list[dict[str, Any]]:
    """The record of each batch that the model was adapted to."""
    return list(bundle.parts["adapted_on"].notes) if "adapted_on" in bundle.parts else []


def _why_not_adaptable(bundle: Bundle) -> str:
    if bundle.plan.model.target != "labels":
        return "it was not trained to predict labels"
    if not bundle.grid.is_enumerated:
        return "its grid has too many combinations"
    return "it is of an earlier release, or had no rows to validate on; run its study again"


def _describe_holes(bundle: Bundle, counts: np.ndarray) -> list[dict[str, Any]]:
    """The holes with a count above zero, the most common first."""
    schema, grid = bundle.schema, bundle.grid
    holes = grid.combinations[~grid.is_seen]
    return [
        {
            "levels": dict(zip(schema.factors, schema.names_of(holes[index]), strict=True)),
            "rows": round(counts[index]),
        }
        for index in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    ]
