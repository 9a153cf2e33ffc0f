"""What one fine-tuning run trains, and on which rows, as plain values."""

import hashlib
from dataclasses import dataclass

import numpy as np

from recombo.data.pretrained.weights import EncoderSpec
from recombo.finetuning.row_file import RowFile
from recombo.training.plan import FitPlan


@dataclass(frozen=True)
class FinetunePlan:
    """The hyperparameters of one fine-tuning run."""

    encoder: EncoderSpec
    # The number of top layers that are trained, and their peak learning rate.
    layers: int
    learning_rate: float
    # The slots, h and f on top of the encoder. It also has the seed, steps, batch and precision.
    head: FitPlan

    @property
    def steps(self) -> int:
        return self.head.steps

    @property
    def hyperparameters(self) -> dict[str, float]:
        """What tuning chooses, by the names of the settings."""
        loss = self.head.loss
        return {
            "learning_rate": self.learning_rate,
            "lambda": loss.norm_weight,
            "alpha": loss.alpha,
        }


@dataclass(frozen=True, repr=False)
class LabelledRows:
    """Some rows of a `RowFile`, with their labels. Its repr identifies its contents."""

    file: RowFile
    # Whether the file holds the frozen layers' output instead of the inputs.
    is_cached: bool
    indices: np.ndarray
    # (rows, factors)
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        digest = hashlib.sha256(self.indices.tobytes() + self.labels.tobytes()).hexdigest()
        return f"LabelledRows({self.file!r}, {self.is_cached}, {digest})"
