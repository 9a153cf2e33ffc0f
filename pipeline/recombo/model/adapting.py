"""Adapts a stored model to a batch of unlabelled rows, and records what it found."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from recombo.methods.grid import MAX_ENUMERATED
from recombo.model.distribution import NEW_LEVEL
from recombo.model.inference import Batch, Inference, chunks_of
from recombo.model.model import Model
from recombo.model.shifts.adaptation import MIN_COMBINATIONS, ScoredRows, effective_count
from recombo.model.shifts.novelty import BATCH_NOVELTY_THRESHOLD, NOVELTY_THRESHOLD
from recombo.model.shifts.sessions import breadth, fit_session, is_broad, rows_needed

# The passes before the last need no more rows than this to find the holes.
EARLY_PASS_ROWS = 40_000
_MAX_SESSION_ROWS = 10_000
# Reject a batch with a larger share of outliers: its other rows are probably bad data too.
_MAX_NOVEL_SHARE = 0.5


@dataclass(frozen=True)
class Change:
    """One step of adapting: a sentence, the model's new fields, and the keys of its record."""

    outcome: str
    fields: dict[str, Any] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)


def adapt_to_batch(
    model: Model,
    inference: Inference,
    batch: Batch,
    name: str,
    sessions: np.ndarray | None,
    levels: Mapping[str, np.ndarray],
) -> Model:
    """Return a model adapted to the batch, without its outliers.

    `sessions` and `levels` have each row's names of its session and its given levels. Rows of a new
    session or level are fitted as a session. The others update the means of the holes.
    """
    novelties = inference.novelty(batch)
    is_foreign = novelties > NOVELTY_THRESHOLD
    digest = hashlib.sha256()
    for chunk in chunks_of(batch.inputs):
        digest.update(chunk.tobytes())
    source = {"input": name, "rows": len(is_foreign), "sha256": digest.hexdigest()}
    is_used = ~is_foreign if batch.is_incomplete is None else ~is_foreign & ~batch.is_incomplete
    kept, changes = np.flatnonzero(is_used), []
    if refusal := _refusal(model, inference, batch, is_foreign):
        return apply_changes(model, [Change(refusal)], source, int(is_foreign.sum()))
    is_session = (inference.known(batch)[kept] == NEW_LEVEL).any(1)
    # Rows that have not drifted could only lose by counting as a new session, even if it is named.
    # But after validation across sessions, an ordinary new one does not count as drift.
    if sessions is not None and model.schema.session:
        is_session[:] = True
    elif inference.has_drifted(batch.take(kept)):
        is_session[:] = True
        changes.append(Change("The batch has drifted, so it counts as a new session."))
    if len(rows := kept[is_session]):
        changes.append(_adapt_to_sessions(model, inference, batch, rows, sessions, levels))
    if len(rows := kept[~is_session]):
        changes.append(_adapt_to_holes_here(model, inference, batch.take(rows), novelties[rows]))
    return apply_changes(model, changes, source, int(is_foreign.sum()))


def _refusal(
    model: Model, inference: Inference, batch: Batch, is_foreign: np.ndarray
) -> str | None:
    """Why nothing of the batch is used, if so."""
    if model.adaptation is None:
        return f"This model cannot adapt, because {_why_not_adaptable(model)}."
    # Blank rows do not count as outliers here: they say nothing about the quality of the rest.
    is_novel = is_foreign if batch.is_blank is None else is_foreign[~batch.is_blank]
    if not len(is_novel):
        return "All the rows are blank."
    if is_novel.mean() > _MAX_NOVEL_SHARE:
        return "Most of the rows are novel, so the batch is not used."
    sample = batch.take(np.flatnonzero(~is_foreign)).whole_rows().sample(_MAX_SESSION_ROWS)
    if not len(sample.inputs):
        return "All the rows have empty cells."
    if inference.drift and inference.drift.are_copies(inference.whiten(sample)):
        return "The rows are nearly identical, so the batch is not used."
    return None


def apply_changes(
    model: Model, changes: list[Change], source: dict[str, Any], foreign_rows: int = 0
) -> Model:
    """A new model, with a record of the batch, which `source` names."""
    record = {**source, "holes": [], "sessions": [], "foreign_rows": 0}
    for change in changes:
        model = replace(model, **change.fields)
        record |= change.record
    record["foreign_rows"] += foreign_rows
    record["is_changed"] = any(change.fields for change in changes)
    record["outcome"] = " ".join(change.outcome for change in changes)
    if not record["is_changed"]:
        record["outcome"] += " The model stays as it was."
    return replace(model, adaptations=[*model.adaptations, record])


def _why_not_adaptable(model: Model) -> str:
    if model.target != "labels":
        return "it was not trained to predict labels"
    if not model.grid.is_enumerated:
        return f"its grid has more than {MAX_ENUMERATED:,} combinations"
    return model.why_not_validated


def _adapt_to_sessions(
    model: Model,
    inference: Inference,
    batch: Batch,
    selected: np.ndarray,
    session_names: np.ndarray | None,
    level_names: Mapping[str, np.ndarray],
) -> Change:
    """Fits a `Session` to each group of the `selected` rows that has the same names."""
    gaussians, known = model.adaptation, inference.known(batch)
    assert gaussians is not None
    groups = defaultdict(list)
    for row in selected.tolist():
        name = None if session_names is None else session_names[row]
        groups[name, *(names[row] for names in level_names.values())].append(row)
    sessions, breadths, counts = [], [], Counter[str]()
    described: list[dict[str, Any]] = []
    for (name, *given), rows in groups.items():
        levels, sample = known[rows[0]], batch.take(np.array(rows)).sample(_MAX_SESSION_ROWS)
        if len(rows) < (needed := rows_needed(inference.grid, levels)):
            counts[f"Left out {{}} with fewer than {needed:,} rows."] += 1
            continue
        whitened = inference.whiten(sample)
        unadapted = np.exp(
            np.vstack([inference.evidence(c).log_probabilities for c in sample.chunks()])
        )
        session = fit_session(gaussians, inference.grid, levels, whitened, unadapted)
        if inference.drift and not inference.drift.are_clustered(whitened, session.means):
            counts["Left out {} whose rows form no clusters that match the combinations."] += 1
            continue
        breadths.append(breadth(gaussians, inference.grid, levels, whitened, unadapted.argmax(1)))
        counts["Adapted to {}."] += 1
        sessions.append(session)
        names = dict(zip(level_names, given, strict=True))
        described.append({"session": name, "levels": names, "rows": len(rows)})
    if sessions and not is_broad(*np.average(breadths, 0, [d["rows"] for d in described])):
        return Change("A new session needs about as many rows of each of most combinations.")
    outcome = [text.format(f"{n} new session(s) or level(s)") for text, n in sorted(counts.items())]
    fields = {"sessions": [*model.sessions, *sessions]} if sessions else {}
    return Change(" ".join(outcome), fields, {"sessions": described})


def make_scorer(model: Model, precision: str, device: str) -> Callable[[Batch], list[ScoredRows]]:
    """The function with which a worker scores its part of a batch for `adapt_to_holes`."""
    inference = Inference(model, device, precision)
    return lambda part: list(_score(inference, part))


def _score(inference: Inference, batch: Batch) -> Iterator[ScoredRows]:
    for chunk in batch.chunks():
        values = inference.unadapted(chunk).log_probabilities
        # Single precision halves the memory of a sample.
        yield values.astype(np.float32), inference.whiten(chunk).astype(np.float32)


def _adapt_to_holes_here(
    model: Model, inference: Inference, batch: Batch, novelties: np.ndarray
) -> Change:
    if np.median(novelties) >= BATCH_NOVELTY_THRESHOLD:
        return Change(
            "The rows are more novel than unseen combinations should be, so they are not used."
        )
    sample = list(_score(inference, batch.sample(EARLY_PASS_ROWS)))
    is_whole = len(novelties) <= EARLY_PASS_ROWS
    return adapt_to_holes(model, sample, sample if is_whole else _score(inference, batch))


def adapt_to_holes(model: Model, sample: list[ScoredRows], batch: Iterable[ScoredRows]) -> Change:
    """Estimates the means of the holes that occur in a batch. `sample` has some of its rows."""
    if model.grid.is_seen.all():
        return Change("This model has seen every combination, so it has nothing to adapt to.")
    initial = model.adaptation
    assert initial is not None
    adapted, counts, n_outliers = initial.fit(sample, batch)
    holes = _describe_holes(model, adapted.counts - initial.counts)
    record = {"holes": holes, "foreign_rows": n_outliers}
    if not holes:
        return Change(
            "No unseen combination seems to occur often enough in this batch.", record=record
        )
    if effective_count(counts) < min(MIN_COMBINATIONS, len(counts) / 2):
        return Change("The batch has too few combinations to adapt to safely.", record=record)
    if not adapted.is_active:
        return Change("On validation combinations, adapting did not help.", record=record)
    outcome = f"Adapted to {len(holes)} unseen combination(s) that seem to occur."
    return Change(outcome, {"adaptation": adapted}, record)


def _describe_holes(model: Model, counts: np.ndarray) -> list[dict[str, Any]]:
    """The holes with a count above zero, the most common first."""
    schema, grid = model.schema, model.grid
    holes = grid.combinations[~grid.is_seen]
    return [
        {
            "levels": dict(zip(schema.factors, schema.names_of(holes[index]), strict=True)),
            "rows": round(counts[index]),
        }
        for index in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    ]
