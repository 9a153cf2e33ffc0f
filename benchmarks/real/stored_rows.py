"""A finished study's test rows, in the form that its stored model reads."""

from dataclasses import dataclass

import numpy as np

from recombo.data.pretrained.store import FeatureStore
from recombo.data.study import Study
from recombo.model.inference import Batch, BatchPredictor, Inference
from recombo.model.model import Model
from recombo.steps.context import view_inputs


@dataclass(frozen=True)
class LabelledBatch:
    """Rows before the projection and after it, with their labels."""

    unprojected: np.ndarray
    batch: Batch
    labels: np.ndarray


def accuracy(
    model: Model, inference: Inference, rows: np.ndarray, labels: np.ndarray, share: float | str
) -> float:
    """Of unprojected rows that are predicted as one batch."""
    predictor = BatchPredictor(inference, as_batch(model, rows), None, share)
    predicted = np.concatenate([prediction.levels for prediction in predictor.predictions()])
    return float((predicted == labels).all(1).mean())


def as_batch(model: Model, unprojected: np.ndarray) -> Batch:
    return Batch(model.projection(unprojected) if model.is_projected else unprojected)


def test_rows(study: Study, model: Model) -> list[LabelledBatch]:
    """The unseen and then the seen ones."""
    batches = []
    for split in ("test_unseen", "test_seen"):
        rows, store = study.splits.read(0, [split]), FeatureStore(study.outputs / "embed")
        unprojected = np.asarray(view_inputs(rows, model.projection.view, store))
        batches.append(LabelledBatch(unprojected, as_batch(model, unprojected), rows.labels))
    return batches
