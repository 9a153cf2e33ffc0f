"""Every method is tuned, cross-validated and fitted alike, and the best is chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.journal import Result
from recombo.core.record import Progress, phase_of
from recombo.core.results import packed, unpacked
from recombo.data.grid import trained_combinations
from recombo.data.projection import Projection
from recombo.data.schema import Samples, Schema
from recombo.data.shards import Shards
from recombo.data.splitting.folds import Fold
from recombo.experiment.backend import Backend, Call
from recombo.experiment.jobs import TuningData, score_plan
from recombo.methods import method_named
from recombo.methods.base import Options, Scores, Setting, Training
from recombo.methods.calibration import LEAST_SIDE_ROWS, Calibration, Tested, accuracies, calibrate
from recombo.methods.committee import Committee, Fitted
from recombo.methods.grid import Grid
from recombo.training.plan import FitPlan

JOINED = "joined"
# With too little to validate on, these together do best over the suite of real data sets.
_UNVALIDATED = ("seen_softmax", "additive")


@dataclass(frozen=True)
class Contest:
    setting: Setting
    training: Training
    # One split of the training rows, on which the networks' candidates get a short trial.
    tuning: TuningData | None
    folds: Sequence[Fold | TuningData]


@dataclass(frozen=True)
class Entry:
    """A method with its options chosen: its fit on all the training rows, and its folds' scores."""

    method: str
    options: Options
    fit: Result
    folds: Sequence[Result] = ()

    @property
    def fitted(self) -> Fitted:
        return Fitted(self.method, self.fit)

    def stored(self) -> Result:
        parts = {"fit": self.fit, "entry": Result(notes=[self.method, self.options])}
        return packed(parts | {str(number): fold for number, fold in enumerate(self.folds)})

    @classmethod
    def from_stored(cls, stored: Result) -> "Entry":
        parts = unpacked(stored)
        (method, options), fit = parts.pop("entry").notes, parts.pop("fit")
        return cls(method, options, fit, list(parts.values()))


def grid_of(rows: Samples | Shards) -> Grid:
    schema = rows.schema
    return Grid.of(schema, trained_combinations(rows.label_blocks(), len(schema.factors)))


def fit_method(name: str, options: Options, training: Training, device: str) -> Result:
    return method_named(name).fit(options, training, device)


def fit_call(name: str, options: Options, training: Training) -> Call:
    return Call(fit_method, (name, options, training), method_named(name).is_network)


def score_fold(
    name: str, options: Options, fold: Fold | TuningData, projection: Projection | None, device: str
) -> Result:
    rows, tested = fold.parts()
    fit = fit_method(name, options, Training(rows, projection), device)
    return fold_result(name, fit, grid_of(rows), tested, projection, device)


def fold_result(
    name: str, fit: Result, grid: Grid, tested: Samples, projection: Projection | None, device: str
) -> Result:
    fits = {name: fit, **method_named(name).companions(fit)}
    fitted = {own: Fitted(name, result) for own, result in fits.items()}
    parts = {"rows": Result({"labels": tested.labels, "trained": grid.trained})}
    if len(tested):
        for own, scores in (
            Committee(fitted, grid, projection, device).scores(tested.inputs).items()
        ):
            # The best score is made zero first, so that single precision keeps the gaps.
            arrays = {"values": (scores.values - scores.values.max(1, keepdims=True)).astype("f")}
            arrays |= {} if scores.evidence is None else {"evidence": scores.evidence}
            parts[own] = Result(arrays)
    return packed(parts)


def tested_rows(schema: Schema, results: Sequence[Sequence[Result]]) -> list[Tested]:
    """From each method's result on each fold."""
    folds = []
    for same_fold in zip(*results, strict=True):
        parts = {name: part for result in same_fold for name, part in unpacked(result).items()}
        rows = parts.pop("rows").arrays
        scores = {name: Scores(**part.arrays) for name, part in parts.items()}
        folds += [Tested(Grid.of(schema, rows["trained"]), rows["labels"], scores)] * bool(scores)
    return folds


def fold_calls(contest: Contest, name: str, options: Options) -> list[Call]:
    method, projection = method_named(name), contest.training.projection
    short = method.shortened(options, contest.setting)
    return [
        Call(score_fold, (name, short, fold, projection), method.is_network)
        for fold in contest.folds
    ]


def merit(scores: Mapping[str, Any]) -> float:
    """Unseen and seen accuracy weigh the same."""
    known = [scores[side] for side in ("unseen", "seen") if scores[side] is not None]
    return float(np.mean(known)) if known else 0.0


def screen(
    contest: Contest, name: str, backend: Backend, progress: Progress
) -> tuple[Options, Options]:
    """A network's candidates that do best in a short trial, on unseen and on seen rows."""
    method = method_named(name)
    candidates = method.candidates(contest.setting)
    if len(candidates) == 1 or contest.tuning is None:
        return candidates[0], candidates[0]
    plans = [
        FitPlan.from_json(method.shortened(own, contest.setting)["plan"]) for own in candidates
    ]
    scores = backend.run([Call(score_plan, (plan, contest.tuning)) for plan in plans], progress)
    for_unseen, for_seen = (
        candidates[int(np.argmax([own.notes[side] for own in scores]))]
        for side in ("val_unseen", "val_seen")
    )
    return for_unseen, for_seen


def enter(
    contest: Contest,
    candidates: Mapping[str, list[Options]],
    backend: Backend,
    progress: Progress,
    unvalidated: Mapping[str, tuple[str, Options, Training]] = {},
) -> dict[str, Entry]:
    """Each method's best candidate over the folds, fitted. The `unvalidated` are only fitted."""
    calls = [
        call
        for name, own in candidates.items()
        for options in own
        for call in fold_calls(contest, name, options)
    ]
    # The long fits go first, so that the short folds fill the cores beside them.
    found = iter(
        backend.run(
            [*(fit_call(*own) for own in unvalidated.values()), *calls], phase_of(progress, 0, 2)
        )
    )
    others = {name: Entry(*own[:2], next(found)) for name, own in unvalidated.items()}
    schema, best = contest.training.rows.schema, {}
    for name, own in candidates.items():
        tried = [(options, list(islice(found, len(contest.folds)))) for options in own]
        merits = [merit(validated(schema, [name], [f])[1]) for _, f in tried] if own[1:] else [0]
        best[name] = tried[int(np.argmax(merits))]
    final = [fit_call(name, options, contest.training) for name, (options, _) in best.items()]
    fits = dict(zip(best, backend.run(final, phase_of(progress, 1, 2)), strict=True))
    return {
        name: Entry(name, own, fits[name], folds) for name, (own, folds) in best.items()
    } | others


def validated(
    schema: Schema, members: list[str], results: Sequence[Sequence[Result]], may_gate: bool = True
) -> tuple[Calibration, dict[str, float | None]]:
    """A calibration, and the accuracy that it gives on the folds."""
    folds = tested_rows(schema, results)
    calibration = calibrate(members, folds, may_gate)
    return calibration, accuracies(calibration, folds)


@dataclass(frozen=True)
class Choice:
    name: str
    calibrations: dict[str, Calibration]
    # Of each method that the folds have scored.
    validation: dict[str, dict[str, float | None]]


def choose(schema: Schema, entries: Mapping[str, Entry], wanted: str, may_gate: bool) -> Choice:
    """`wanted` is `auto`, or the method to hand over."""
    scored = {name: entry for name, entry in entries.items() if entry.folds}
    methods = {name: method_named(entry.method) for name, entry in entries.items()}
    calibrations, validation = {}, {}
    for name, entry in scored.items():
        for own in (name, *methods[name].companions(entry.fit)):
            calibrations[own], validation[own] = validated(
                schema, [own], [entry.folds], may_gate and methods[name].is_gated
            )
    tested = tested_rows(schema, [entry.folds for entry in scored.values()][:1])
    sides = np.concatenate([np.zeros(0, int), *(fold.is_seen for fold in tested)])
    is_blind = np.bincount(sides, minlength=2).min() < LEAST_SIDE_ROWS
    members = [n for n in scored if (n in _UNVALIDATED if is_blind else methods[n].joins)]
    if len(members) > 1 and (wanted == JOINED or may_gate):
        folds = [entries[name].folds for name in members]
        calibrations[JOINED], validation[JOINED] = validated(schema, members, folds, may_gate)
    storable = [name for name in scored if methods[name].can_be_stored(entries[name].fit)]
    eligible = [JOINED] * (JOINED in calibrations) + storable
    if wanted == "auto":
        best = eligible[0] if is_blind else max(eligible, key=lambda name: merit(validation[name]))
        return Choice(best, calibrations, validation)
    if wanted not in (*eligible, "slots"):
        cause = "cannot be stored without pickle" if wanted in scored else "is not in this study"
        raise RecomboError(
            f"methods.choose: {wanted} {cause}. Use one of: {', '.join(['auto', *eligible])}."
        )
    return Choice(wanted, calibrations, validation)


def choose_slots(schema: Schema, entry: Entry, may_gate: bool) -> Entry:
    """One fifth of a grid may favour a search by luck, so the folds must confirm it."""
    companions = method_named(entry.method).companions(entry.fit)
    with_search, without = (
        merit(validated(schema, [name], [entry.folds], may_gate)[1])
        for name in ("slots", "encoder_only")
    )
    if with_search > without:
        return entry
    folds = [unpacked(fold) for fold in entry.folds]
    folds = [own | {"slots": own["encoder_only"]} if "slots" in own else own for own in folds]
    fit = companions["encoder_only"]
    return Entry(entry.method, fit.notes, fit, list(map(packed, folds)))
