"""Self-training: rows that lack some labels join the training rows, with those labels predicted."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from recombo.data.grid import is_among
from recombo.data.lazy import blocks
from recombo.data.schema import Samples
from recombo.methods import get_method
from recombo.methods.base import TrainingSet, row_limit
from recombo.methods.ensemble import Ensemble, FittedMethod
from recombo.methods.grid import Grid
from recombo.selection.choice import Selection
from recombo.selection.cross_validation import fit_method

_CHUNK_ROWS = 1000


def refit_with_pseudo_labels(
    selection: Selection,
    fits: Mapping[str, FittedMethod],
    training: TrainingSet,
    partly_labelled: Samples,
) -> dict[str, FittedMethod]:
    """`fits`, with those that need no network fitted again on these rows too.

    A row that seems to be of a hole is left out, so that a guess never makes a hole count as seen.
    """
    selection = selection.frozen
    if selection.calibration is None:
        return dict(fits)
    grid = Grid.of(training.rows)
    rows = partly_labelled.subsample(row_limit(grid.levels))
    ensemble = Ensemble({name: fits[name] for name in selection.members}, grid, training.projection)
    completed = []
    chunks = zip(blocks(rows.inputs, _CHUNK_ROWS), blocks(rows.labels, _CHUNK_ROWS), strict=True)
    for inputs, known in chunks:
        # A missing label is −1, as a level that is not given is.
        distribution = selection.calibration.distribution(ensemble.scores(inputs), grid, known)
        completed.append(distribution.most_probable(len(grid.levels)))
    labels = np.concatenate(completed)
    rows = replace(rows, labels=labels).take(is_among(labels, grid.trained))
    enlarged = TrainingSet(Samples.concatenate([training.sample(), rows]), training.projection)
    refitted = dict(fits)
    for name, fit in fits.items():
        method = get_method(fit.method)
        if not (method.is_network or method.reads_finetuned):
            options = selection.candidates[name].options
            refitted[name] = replace(fit, result=fit_method(fit.method, options, enlarged, "cpu"))
    return refitted
