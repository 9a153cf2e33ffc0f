"""Every method answers the test inputs, a shard at a time on the actors. No label is read."""

import hashlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from recombo.core.journal import Result
from recombo.core.record import Progress
from recombo.data.projection import Projection
from recombo.data.schema import TESTS
from recombo.data.shards import InputShard
from recombo.experiment.backend import Backend, Call
from recombo.experiment.study import Study
from recombo.experiment.study_data import for_workers
from recombo.methods import method_named
from recombo.methods.calibration import Calibration
from recombo.methods.committee import Committee, Fitted
from recombo.methods.grid import Grid
from recombo.serving.adapting import EARLY_ROWS, adaptations_of, adapted, summer
from recombo.serving.answering import Answerer
from recombo.serving.bundle import Bundle
from recombo.serving.rows import chunks_of
from recombo.steps.infer.choice import Decided


def answer_tests(
    study: Study, decided: Decided, backend: Backend, progress: Progress
) -> dict[str, Result]:
    """For each split: `<method>/found`, `<method>/confidence` and `<method>/steps`."""
    fits, calibrations = {}, dict(decided.choice.calibrations)
    for name, entry in decided.entries.items():
        companions = method_named(entry.method).companions(entry.fit) if name == "slots" else {}
        for own, fit in {name: entry.fit, **companions}.items():
            fits[own] = Fitted(entry.method, fit)
            # An ablation has no folds of its own, and is calibrated as the whole is.
            like = calibrations.get(entry.method if entry.method == "slots" else "")
            default = Calibration([own], like.on_holes, like.on_seen, like.gate) if like else None
            calibrations.setdefault(own, default or Calibration.untouched(own))
    used = calibrations if study.target.names_levels else None
    grid, projection = decided.networks.grid, decided.contest.training.projection
    build = Call(_answerer, (fits, used, grid, projection, study.settings.infer.precision))
    shards = [
        (split, shard)
        for split in TESTS
        for shard in for_workers(study, decided.repeat, [split]).input_shards()
    ]
    key = (_digest(fits), used, projection)
    found = {own: backend.recall("shard", (key, own)) for own in shards}
    waiting = [own for own, result in found.items() if result is None]
    for number, result in enumerate(backend.map(build, (shard for _, shard in waiting))):
        found[waiting[number]] = backend.once(
            "shard", (key, waiting[number]), partial(_same, result)
        )
        progress(number + 1, len(waiting))
    return {
        split: _joined([r for own, r in found.items() if own[0] == split and r]) for split in TESTS
    }


def _same(result: Result) -> Result:
    return result


def _digest(fits: dict[str, Fitted]) -> str:
    digest = hashlib.sha256()
    for name, fit in fits.items():
        digest.update(repr((name, fit.result.notes)).encode())
        for _, array in sorted(fit.result.arrays.items()):
            digest.update(array.tobytes())
    return digest.hexdigest()


def _answerer(
    fits: dict[str, Fitted],
    calibrations: dict[str, Calibration] | None,
    grid: Grid,
    projection: Projection | None,
    precision: str,
    device: str,
) -> Callable[[InputShard], Result]:
    """Without calibrations the output is entangled, and each fit gives its answer itself."""
    committee = Committee(fits, grid, projection, device, precision)

    def answer(rows: np.ndarray) -> Result:
        scores, arrays = committee.scores(rows), {}
        if calibrations is None:
            arrays = {f"{name}/found": own.values for name, own in scores.items()}
        for name, calibration in (calibrations or {}).items():
            own = grid.answer(calibration.log_chances(scores, grid))
            arrays |= {f"{name}/found": own.found, f"{name}/confidence": own.confidence}
        assert scores["slots"].search_steps is not None
        return Result({**arrays, "slots/steps": scores["slots"].search_steps})

    return partial(_answer_shard, answer)


def _joined(parts: list[Result]) -> Result:
    arrays = {
        name: np.concatenate([part.arrays[name] for part in parts]) for name in parts[0].arrays
    }
    return Result(arrays)


def answer_adapted(
    study: Study, repeat: int, model: Bundle, backend: Backend
) -> tuple[dict[str, Result], dict[str, Any]]:
    """The answers of the model after it has read all the test inputs, and what it found there."""
    shards = {split: for_workers(study, repeat, [split]).input_shards() for split in TESTS}
    pooled, precision = (
        [shard for own in shards.values() for shard in own],
        study.settings.infer.precision,
    )
    rows = sum(len(for_workers(study, repeat, [split])) for split in TESTS)
    early = pooled[:: -(-rows // EARLY_ROWS)] if rows else pooled
    summing = partial(backend.map, Call(summer, (model, precision)))
    source = {"input": "the test inputs", "rows": rows}
    model = adapted(model, lambda is_all: pooled if is_all else early, summing, source)
    found = iter(backend.map(Call(_adapted_answerer, (model, precision)), pooled))
    answers = {split: _joined(list(islice(found, len(own)))) for split, own in shards.items()}
    return answers, adaptations_of(model)[-1]


def _adapted_answerer(model: Bundle, precision: str, device: str) -> Callable[[InputShard], Result]:
    answerer = Answerer(model, device, precision)

    def answer(rows: np.ndarray) -> Result:
        own = answerer(rows)
        return Result({"adapted/found": own.found, "adapted/confidence": own.confidence})

    return partial(_answer_shard, answer)


def _answer_shard(answer: Callable[[np.ndarray], Result], shard: InputShard) -> Result:
    if len(rows := shard.read()):
        return _joined(list(map(answer, chunks_of(rows))))
    # One made-up row gives the shapes.
    shaped = answer(np.ones((1, *rows.shape[1:]), rows.dtype)).arrays
    return Result({name: array[:0] for name, array in shaped.items()})
