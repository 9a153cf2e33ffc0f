"""From a user's inputs to rows before any projection: stored inputs, or an encoder's layers."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from warnings import warn

import numpy as np
import torch

from recombo.bundle import FINETUNED_PART, Bundle
from recombo.core.errors import RecomboError
from recombo.core.files import read_json
from recombo.core.precision import wants_bf16
from recombo.data.dataset import Inputs
from recombo.data.lazy import AnyRows, collect
from recombo.data.loading.files import convert_inputs
from recombo.data.pretrained.base import Encoder
from recombo.data.pretrained.store import DESCRIPTION_FILE, FeatureStore, to_float16
from recombo.data.pretrained.weights import EncoderSpec
from recombo.execution.embedding import load_encoder, split_into_chunks
from recombo.finetuning.features import FEATURE_LAYER, BackboneRunner, FinetunedEncoder
from recombo.imagining.sampler import imagined_feature_spec


class RowReader:
    """Converts inputs as a model's training rows were converted, through its encoder if any."""

    def __init__(self, bundle: Bundle, reads_paths: bool = True) -> None:
        self._bundle = bundle
        self._reads_paths = reads_paths

    @cached_property
    def _encoder(self) -> Encoder:
        spec = self._bundle.encoder
        assert spec is not None
        _warn_if_emulated(spec)
        return load_encoder(spec, "cpu")

    @cached_property
    def _finetuned_encoder(self) -> FinetunedEncoder:
        return FinetunedEncoder.from_stored(self._bundle.parts[FINETUNED_PART])

    @cached_property
    def _finetuned_runner(self) -> BackboneRunner:
        _warn_if_emulated(self._finetuned_encoder.spec)
        return self._finetuned_encoder.runner("cpu")

    def __call__(self, source: Any) -> tuple[Inputs, AnyRows]:
        """The converted inputs with their ids, and the rows that the projection reads."""
        bundle = self._bundle
        try:
            inputs = convert_inputs(source, bundle.schema.input, self._reads_paths)
        except RecomboError:
            if features := self._imagined_features(source):
                return features, features.stored
            raise
        for note in inputs.notes:
            warn(note, stacklevel=3)
        if bundle.encoder is None or bundle.projection is None:
            return inputs, inputs.stored
        layers = bundle.projection.view.layers
        if inputs.originals is None:
            return inputs, self._features_of_split(source).rows(inputs.ids, layers)
        chunks = map(self._encoder, split_into_chunks(bundle.encoder, inputs.originals))
        return inputs, collect(
            np.hstack([to_float16(c[layer]) for layer in layers]) for c in chunks
        )

    def finetuned_features(self, source: Any, inputs: Inputs) -> AnyRows | None:
        """The fine-tuned encoder's features, if the model has one and the inputs allow it."""
        if FINETUNED_PART not in self._bundle.parts:
            return None
        encoder = self._finetuned_encoder
        if inputs.originals is not None:
            runner, chunks = (
                self._finetuned_runner,
                split_into_chunks(encoder.spec, inputs.originals),
            )
            return collect(runner.features(runner.to_arrays(chunk)) for chunk in chunks)
        for folder in _parent_folders(source):
            for path in folder.glob(f"outputs/finetune/0/*/{DESCRIPTION_FILE}"):
                if read_json(path)["weights"] == encoder.digest:
                    return FeatureStore(path.parent).rows(inputs.ids, [FEATURE_LAYER])
        warn(
            "These inputs were converted already, so the fine-tuned encoder cannot read them. The "
            "best model without it predicts instead. Give the raw inputs to use the selected one.",
            stacklevel=4,
        )
        return None

    def _imagined_features(self, source: Any) -> Inputs | None:
        """Reads the features that `imagine` gives in place of photos, recordings or texts."""
        if spec := imagined_feature_spec(self._bundle):
            with suppress(RecomboError):
                return convert_inputs(source, spec, self._reads_paths)
        return None

    def _features_of_split(self, source: Any) -> FeatureStore:
        """A split's file has only small copies of the inputs, but its study has their features."""
        for folder in _parent_folders(source):
            store = FeatureStore(folder / "outputs/embed")
            if (
                store.folder / DESCRIPTION_FILE
            ).is_file() and store.encoder == self._bundle.encoder:
                return store
        raise RecomboError(
            f"This model reads its inputs through {self._bundle.encoder}, and these were "
            "converted already. Give it the raw files, or a split that lies in its study."
        )


def _parent_folders(source: Any) -> Sequence[Path]:
    return Path(source).absolute().parents if isinstance(source, str | os.PathLike) else ()


def _warn_if_emulated(spec: EncoderSpec) -> None:
    if spec.options["precision"] == "bf16" and not wants_bf16("auto", torch.device("cpu")):
        warn(
            "This model's encoder computes in bf16, as it did in training. This CPU has to emulate "
            "bf16, which is several times slower. To avoid that, train the model with "
            "embed.precision: fp32.",
            stacklevel=2,
        )
