"""A finished study's test rows, in the form that its stored model reads."""

from dataclasses import dataclass

import numpy as np

from recombo.bundle import Bundle
from recombo.data.pretrained.store import FeatureStore
from recombo.decision.distribution import Prediction
from recombo.selection.features import view_inputs
from recombo.serving.batch import Batch
from recombo.study import Study


@dataclass(frozen=True)
class LabelledBatch:
    """Rows before the projection and after it, with their labels."""

    unprojected: np.ndarray
    batch: Batch
    labels: np.ndarray

    def is_correct(self, prediction: Prediction) -> np.ndarray:
        return (prediction.levels == self.labels).all(1)


def as_batch(model: Bundle, unprojected: np.ndarray) -> Batch:
    return Batch(model.projection(unprojected) if model.reads_features else unprojected)


def test_rows(study: Study, model: Bundle) -> list[LabelledBatch]:
    """The unseen and then the seen ones."""
    batches = []
    for split in ("test_unseen", "test_seen"):
        rows, store = study.splits.read(0, [split]), FeatureStore(study.outputs / "embed")
        unprojected = np.asarray(view_inputs(rows, model.projection.view, store))
        batches.append(LabelledBatch(unprojected, as_batch(model, unprojected), rows.labels))
    return batches
