"""Adapts a stored model to a batch of unlabelled rows, and says what it found."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from recombo.core.journal import Result
from recombo.data.lazy import AnyRows
from recombo.data.schema import evenly_spaced
from recombo.methods.adaptation import Adaptation, Extent, Sums, adapt
from recombo.serving.answering import Answerer
from recombo.serving.bundle import Bundle
from recombo.serving.rows import chunks_of

# The passes before the last need no more rows than this to find the holes.
EARLY_ROWS = 40_000
# Rows, or a shard that can read them, with the adaptation so far and the batch's prior.
Item = tuple[Any, Adaptation, np.ndarray]


def summer(bundle: Bundle, precision: str, device: str) -> Callable[[Item], Sums]:
    """What an actor does with its part of a pass."""
    answerer = Answerer(bundle, device, precision)

    def sums(item: Item) -> Sums:
        given, state, shift = item
        rows = given if isinstance(given, np.ndarray) else given.read()
        parts = (
            state.sums(
                answerer.unadapted(own), answerer.committee.features(own) @ state.basis, shift
            )
            for own in chunks_of(rows)
        )
        return sum(parts, state.no_sums)

    return sums


def adapted(
    bundle: Bundle,
    parts: Callable[[bool], Iterable[Any]],
    apply: Callable[[Iterable[Item]], Iterator[Sums]],
    source: dict[str, Any],
) -> Bundle:
    """`parts` gives the whole batch, or else enough of it. `apply` runs `summer` on each."""
    stored, record = bundle.parts.get("adaptation"), {**source, "holes": [], "foreign_rows": 0}
    start = Adaptation.from_stored(stored) if stored else None
    state, changed = start, {}
    if start is None:
        outcome = (
            "This model cannot adapt: that needs labels, a listed grid and a study of this release."
        )
    elif start.is_seen.all():
        outcome = "This model has seen every combination, so it has nothing to adapt to."
    else:
        state, sums = adapt(start, lambda *own: apply((part, *own[:2]) for part in parts(own[2])))
        record |= {
            "holes": _holes(bundle, state.counts - start.counts),
            "foreign_rows": sums.foreign,
        }
        outcome = f"Adapted to {len(record['holes'])} hole(s) that seem to occur."
        if not record["holes"]:
            outcome = "No hole seems to occur often enough in this batch."
        elif not state.is_active:
            outcome = "On validation combinations, adapting did not help."
        else:
            changed = {"adaptation": state.stored()}
    record |= {
        "is_changed": bool(changed),
        "outcome": outcome + " The model stays as it was." * (not changed),
    }
    history = Result(notes=[*adaptations_of(bundle), record])
    return replace(bundle, parts={**bundle.parts, **changed, "adapted_on": history})


def adapted_here(
    bundle: Bundle, rows: AnyRows, name: str, answer: Callable[[Item], Sums]
) -> Bundle:
    digest = hashlib.sha256()
    for chunk in chunks_of(rows):
        digest.update(chunk.tobytes())
    early = np.asarray(rows[evenly_spaced(len(rows), EARLY_ROWS)])
    source = {"input": name, "rows": len(rows), "sha256": digest.hexdigest()}
    return adapted(
        bundle, lambda is_all: chunks_of(rows if is_all else early), partial(map, answer), source
    )


def adaptations_of(bundle: Bundle) -> list[dict[str, Any]]:
    return list(bundle.parts["adapted_on"].notes) if "adapted_on" in bundle.parts else []


def _holes(bundle: Bundle, counts: np.ndarray) -> list[dict[str, Any]]:
    """The commonest first."""
    factors, every = bundle.schema.factors, bundle.grid.every[~bundle.grid.is_seen]
    return [
        {
            "levels": dict(zip(factors, bundle.schema.names_of(every[at]), strict=True)),
            "rows": round(counts[at]),
        }
        for at in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    ]


def adaptable(bundle: Bundle, mixed_effects: Result, extent: Extent) -> Bundle:
    """`mixed_effects` is fitted on the model's own rows, and `extent` is validation's."""
    start = Adaptation.of(mixed_effects, bundle.grid, extent)
    return replace(bundle, parts={**bundle.parts, "adaptation": start.stored()})
