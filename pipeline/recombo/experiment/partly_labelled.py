"""Rows that lack some labels teach the others, once a model has guessed the missing ones."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from recombo.data.grid import is_among
from recombo.data.lazy import blocks
from recombo.data.schema import Samples
from recombo.experiment.contest import Entry, fit_method, grid_of
from recombo.methods import method_named
from recombo.methods.base import MOST_ROWS, Training
from recombo.methods.calibration import Calibration
from recombo.methods.committee import Committee, Fitted
from recombo.methods.grid import Grid

_CHUNK_ROWS = 1000


def completed(log_chances: np.ndarray, labels: np.ndarray, grid: Grid) -> np.ndarray:
    """The likeliest combination that agrees with each row's labels. A missing one is −1."""
    if not grid.is_listed:
        guesses = np.stack([log_chances[:, block].argmax(1) for block in grid.blocks], 1)
        return np.where(labels < 0, guesses, labels)
    agrees = ((labels[:, None] < 0) | (labels[:, None] == grid.every)).all(2)
    return np.asarray(grid.every[np.where(agrees, log_chances, -np.inf).argmax(1)])


def taught(
    fits: Mapping[str, Fitted],
    entries: Mapping[str, Entry],
    calibration: Calibration,
    training: Training,
    partly: Samples,
) -> dict[str, Fitted]:
    """`fits`, with all but the networks fitted again, on these rows too.

    A row that seems to be of a hole is left out: a guess must not make a hole count as seen.
    """
    grid, partly = grid_of(training.rows), partly.at_most(MOST_ROWS)
    committee = Committee(
        {name: fits[name] for name in calibration.members}, grid, training.projection
    )
    labels = np.concatenate(
        [
            completed(calibration.log_chances(committee.scores(inputs), grid), own, grid)
            for inputs, own in zip(
                blocks(partly.inputs, _CHUNK_ROWS), blocks(partly.labels, _CHUNK_ROWS), strict=True
            )
        ]
    )
    kept = replace(partly, labels=labels).take(is_among(labels, grid.trained))
    more = Training(Samples.joined([training.sample(), kept]), training.projection)
    return {
        name: fit
        if method_named(fit.method).is_network
        else Fitted(fit.method, fit_method(fit.method, entries[name].options, more, "cpu"))
        for name, fit in fits.items()
    }
