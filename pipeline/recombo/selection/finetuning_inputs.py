"""Decides whether to fine-tune the encoder, and writes the file that the workers train from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError
from recombo.core.record import Progress
from recombo.core.settings import Settings
from recombo.core.storage import Storage
from recombo.data.dataset import Dataset
from recombo.data.pretrained import ENCODERS
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.schema import Samples, evenly_spaced
from recombo.execution.backend import Backend, Call
from recombo.execution.embedding import split_into_chunks
from recombo.finetuning.budget import SAMPLE_ROWS, Budget, EncoderProfile, profile_encoder
from recombo.finetuning.encoder import FinetunedEncoder, make_feature_function, make_row_converter
from recombo.finetuning.jobs import FinetunePlanner
from recombo.finetuning.plan import LabelledRows
from recombo.finetuning.row_file import RowFile
from recombo.selection.features import is_cross_validated, needs_raw_inputs


def may_finetune(settings: Settings, encoder: EncoderSpec | None) -> bool:
    """Whether there is anything to fine-tune. Raises if the settings demand it and there is not."""
    if settings.requires_finetuning and encoder is None:
        raise RecomboError(
            "model.finetune is set, but there is no pretrained encoder to train. It needs your "
            "own photos, recordings or texts, and an embed.model that can be loaded. Otherwise "
            "set model.finetune to auto or false."
        )
    if settings.model.finetune is False or encoder is None:
        return False
    is_usual_study = is_cross_validated(settings) and not needs_raw_inputs(settings)
    return settings.requires_finetuning or is_usual_study


@dataclass(frozen=True)
class Decision:
    """How many top layers are trained, and a sentence about that for the user."""

    description: str
    # 0 leaves the encoder frozen.
    layers: int = 0
    profile: EncoderProfile | None = None


def decide_finetuning(
    settings: Settings,
    encoder: EncoderSpec,
    dataset: Dataset,
    training_ids: np.ndarray,
    refit_rows: int,
    has_gpu: bool,
) -> Decision:
    """Resolves `model.finetune`. It looks at no input but those of `training_ids`."""
    assert dataset.originals is not None
    ids = training_ids[evenly_spaced(len(training_ids), SAMPLE_ROWS)]
    sample = [dataset.originals[row] for row in pd.Index(dataset.samples.ids).get_indexer(ids)]
    try:
        profile = profile_encoder(encoder, sample)
    except RecomboError as error:
        if settings.requires_finetuning:
            raise
        return Decision(f"The encoder stays frozen, because it cannot be fine-tuned. {error}")
    budget = Budget(profile, settings, len(training_ids), refit_rows)
    return Decision(budget.describe(has_gpu), budget.layers(has_gpu), profile)


@dataclass(frozen=True)
class FinetuningInputs:
    """Every row of a data set as the encoder trains on it, and the planner of the fits."""

    planner: FinetunePlanner
    file: RowFile
    # The id of each row of the file.
    ids: Sequence[str]

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.ids)

    def labelled(self, rows: Samples) -> LabelledRows:
        indices = self._index.get_indexer(rows.ids)
        return LabelledRows(self.file, self.planner.is_cached, indices, rows.labels)

    def features(
        self, encoder: FinetunedEncoder, ids: Sequence[str] | np.ndarray, backend: Backend
    ) -> Iterator[np.ndarray]:
        """Yields the encoder's features of these rows, in order, a chunk at a time."""
        planner, indices = self.planner, self._index.get_indexer(ids)
        arguments = (encoder, self.file, planner.is_cached, planner.micro_batch_size)
        size = ENCODERS[encoder.spec.kind].chunk_rows
        chunks = (indices[start : start + size] for start in range(0, len(indices), size))
        return backend.map(Call(make_feature_function, arguments), chunks)


def prepare_inputs(
    settings: Settings,
    decision: Decision,
    encoder: EncoderSpec,
    dataset: Dataset,
    folder: Storage,
    backend: Backend,
    progress: Progress,
) -> FinetuningInputs:
    """Decodes every input once, and runs the frozen layers on it if they can be cached.

    A complete file in `folder` is used as it is, so the folder's name must identify the inputs.
    """
    layers, profile, originals = decision.layers, decision.profile, dataset.originals
    assert originals is not None and profile is not None
    schema, ids, is_cached = (
        dataset.samples.schema,
        dataset.all_ids,
        profile.caches(layers, settings),
    )
    planner = FinetunePlanner(settings, schema, encoder, layers, profile.width, is_cached)

    def arrays() -> Iterator[np.ndarray]:
        arguments = (FinetunedEncoder(encoder, layers, {}), is_cached, planner.micro_batch_size)
        chunks, done = split_into_chunks(encoder, originals), 0
        for chunk in backend.map(Call(make_row_converter, arguments), chunks):
            done += len(chunk)
            progress(done, len(ids))
            yield from chunk

    return FinetuningInputs(planner, RowFile.find(folder) or RowFile.write(folder, arrays()), ids)
