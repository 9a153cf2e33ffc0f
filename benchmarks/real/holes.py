"""Estimates and advice for the holes, against the truth.

A finished study of the suite serves as the simulation. Its training rows are a data set whose
holes are the held-out combinations. outputs/model is fitted on all of them, and the test rows are
the truth.
"""

import warnings

import numpy as np
from scipy.stats import spearmanr

from recombo.core.record import quietly
from recombo.core.results import read_result, unpacked
from recombo.data.grid import is_among
from recombo.data.schema import FINAL_FIT, Samples
from recombo.evaluation.holes import assess_holes
from recombo.experiment.contest import Choice, Entry, fit_method, grid_of, validated
from recombo.experiment.in_process import InProcessBackend
from recombo.experiment.study import Study
from recombo.experiment.study_data import training_of
from recombo.methods.base import Training
from recombo.methods.committee import Committee, Fitted
from recombo.serving.answering import Answerer
from recombo.serving.bundle import load_bundle
from suite import print_table, studies

QUICK = ["mixed_effects", "seen_softmax", "additive"]
FILLED, RANDOM_DRAWS = 3, 4


def by_hole(found: np.ndarray, rows: Samples, holes: np.ndarray) -> np.ndarray:
    members = (rows.labels == holes[:, None]).all(2)
    return members @ (found == rows.labels).all(1).astype(float) / members.sum(1)


def simulate(study: Study) -> list[float]:
    training = training_of(study, 0, FINAL_FIT)
    tested, spare = (
        training_of(study, 0, [name]).rows.sample() for name in ("test_unseen", "ceiling")
    )
    stored = unpacked(read_result(study.outputs / "baselines/entries-0"))
    entries = {name: Entry.from_stored(own) for name, own in stored.items()}
    model, schema = load_bundle(study.outputs / "model"), training.rows.schema
    alone, together = (
        validated(schema, own, [entries[n].folds for n in own])[0] for own in (QUICK[:1], QUICK)
    )
    choice = Choice(model.method, {"mixed_effects": alone, model.method: model.answering}, {})
    backend, folds = InProcessBackend(study.settings), study.settings.methods.folds
    if model.method == "slots":
        entries["slots"] = Entry(
            "slots", model.every_fit["slots"].result.notes, model.every_fit["slots"].result
        )
    assessed = assess_holes(training, entries, choice, folds, 0, backend, quietly)
    ranked = [
        own for own in assessed["holes"] if is_among(np.array([own["levels"]]), tested.labels)[0]
    ]
    holes = np.array([own["levels"] for own in ranked])
    truth = by_hole(Answerer(model)(tested.inputs).found, tested, holes)

    def with_filled(chosen: np.ndarray) -> float:
        """The accuracy over all the holes, of the quick methods joined."""
        rows = Samples.joined([training.rows.sample(), spare.take(is_among(spare.labels, chosen))])
        own, grid = Training(rows, training.projection), grid_of(rows)
        fits = {n: Fitted(n, fit_method(n, entries[n].options, own, "cpu")) for n in QUICK}
        scores = Committee(fits, grid, own.projection).scores(tested.inputs)
        return float(
            by_hole(grid.answer(together.log_chances(scores, grid)).found, tested, holes).mean()
        )

    gains = [np.nan, np.nan]
    if len(holes) > FILLED:
        random, before = np.random.default_rng(0), with_filled(holes[:0])
        drawn = [with_filled(random.permutation(holes)[:FILLED]) for _ in range(RANDOM_DRAWS)]
        gains = [with_filled(holes[:FILLED]) - before, np.mean(drawn) - before]
    return [
        assessed["low"] <= truth.mean() <= assessed["high"],
        abs(assessed["expected"] - truth.mean()),
        assessed["high"] - assessed["low"],
        # Two holes have no ranking to speak of.
        spearmanr([own["expected"] for own in ranked], truth)[0] if len(holes) > 2 else np.nan,
        *gains,
    ]


def main() -> None:
    found: dict[str, list[list[float]]] = {}
    with warnings.catch_warnings(action="ignore"):
        for name, study in studies():
            found.setdefault(name, []).append(simulate(study))
        found["mean"] = [own for runs in found.values() for own in runs]
        means = {name: np.nanmean(runs, 0) for name, runs in found.items()}
    print_table(
        [
            "set",
            "interval holds",
            "off by",
            "its width",
            "rank correlation",
            "gain, top 3",
            "gain, random 3",
        ],
        (
            [
                name,
                f"{sum(run[0] for run in found[name])} of {len(found[name])}",
                *(
                    "" if np.isnan(v) else f"{v:.2f}" if n == 2 else f"{100 * v:.1f}"
                    for n, v in enumerate(own[1:])
                ),
            ]
            for name, own in means.items()
        ),
    )


if __name__ == "__main__":
    main()
