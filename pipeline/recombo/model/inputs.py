"""Converts new rows, and what the user says about them: shares, known levels and sessions."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple
from warnings import warn

import numpy as np
import pandas as pd
import torch

from recombo.core.errors import RecomboError, format_names, nfkc_casefold, similarity
from recombo.core.files import read_json
from recombo.core.precision import wants_bf16
from recombo.data.lazy import AnyRows, collect
from recombo.data.levels import find_level, level_index
from recombo.data.loading.files import Inputs, convert_inputs
from recombo.data.pretrained.base import Encoder
from recombo.data.pretrained.store import DESCRIPTION_FILE, FeatureStore, to_float16
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.readers.labels import factor_name
from recombo.data.readers.table import column_texts
from recombo.data.schema import Schema
from recombo.model.distribution import AUTO, NEW_LEVEL, NOT_GIVEN
from recombo.model.imagining.sampler import imagined_feature_spec
from recombo.model.inference import Batch, chunks_of
from recombo.model.model import Model
from recombo.training.embedding import load_encoder, split_into_chunks
from recombo.training.finetuning.features import FEATURE_LAYER, BackboneRunner

# An unknown level that is so similar to a known one, and has its digits, is taken for a typo.
_TYPO_SIMILARITY = 0.75


class NewRows(NamedTuple):
    """A user's inputs with their ids, what the model reads of them, and the given levels' names."""

    inputs: Inputs
    batch: Batch
    known: dict[str, np.ndarray]


class RowReader:
    """Converts inputs as a model's training rows were converted, through its encoder if any."""

    def __init__(self, model: Model, reads_paths: bool = True) -> None:
        self._model = model
        self._reads_paths = reads_paths

    @cached_property
    def _encoder(self) -> Encoder:
        spec = self._model.encoder
        assert spec is not None
        _warn_if_emulated(spec)
        return load_encoder(spec, "cpu")

    @cached_property
    def _finetuned_runner(self) -> BackboneRunner:
        encoder = self._model.finetuned
        assert encoder is not None
        _warn_if_emulated(encoder.spec)
        return encoder.runner("cpu")

    def read(self, source: Any, known: Any, reads_labels: bool = False) -> NewRows:
        """With `reads_labels`, every factor that the inputs have a column for counts as known."""
        model, (inputs, rows) = self._model, self.convert(source)
        if reads_labels and inputs.table:
            known = list(filter(inputs.table.find, model.schema.factors))
        names, is_incomplete = _known_names(known, inputs, model.schema), None
        if model.empty_cells:
            is_incomplete = np.concatenate(list(map(model.empty_cells.is_unusual, chunks_of(rows))))
        batch = Batch(
            rows=model.network_rows(rows),
            finetuned=self._finetuned_features(source, inputs),
            known=_known_indices(names, model.schema),
            is_blank=inputs.is_blank,
            is_incomplete=is_incomplete,
            unprojected=rows,
        )
        return NewRows(inputs, batch, names)

    def convert(self, source: Any) -> tuple[Inputs, AnyRows]:
        """The converted inputs with their ids, and the rows that the projection reads."""
        model = self._model
        try:
            inputs = convert_inputs(source, model.schema.input, self._reads_paths)
        except RecomboError:
            if features := self._imagined_features(source):
                return features, features.stored
            raise
        for note in inputs.notes:
            warn(note, stacklevel=4)
        if model.encoder is None or model.projection is None:
            return inputs, inputs.stored
        layers = model.projection.view.layers
        if inputs.originals is None:
            return inputs, self._features_of_split(source).rows(inputs.ids, layers)
        chunks = map(self._encoder, split_into_chunks(model.encoder, inputs.originals))
        return inputs, collect(
            np.hstack([to_float16(c[layer]) for layer in layers]) for c in chunks
        )

    def _finetuned_features(self, source: Any, inputs: Inputs) -> AnyRows | None:
        """The fine-tuned encoder's features, if the model has one and the inputs allow it."""
        if (encoder := self._model.finetuned) is None:
            return None
        if inputs.originals is not None:
            runner = self._finetuned_runner
            chunks = split_into_chunks(encoder.spec, inputs.originals)
            return collect(runner.features(runner.to_arrays(chunk)) for chunk in chunks)
        for folder in _parent_folders(source):
            for path in folder.glob(f"outputs/finetune/0/*/{DESCRIPTION_FILE}"):
                if read_json(path)["weights"] == encoder.digest:
                    return FeatureStore(path.parent).rows(inputs.ids, [FEATURE_LAYER])
        warn(
            "These inputs were converted already, so the fine-tuned encoder cannot read them. The "
            "best model without it predicts instead. Give the raw inputs to use the selected one.",
            stacklevel=5,
        )
        return None

    def _imagined_features(self, source: Any) -> Inputs | None:
        """Reads the features that `imagine` gives in place of photos, recordings or texts."""
        if spec := imagined_feature_spec(self._model):
            with suppress(RecomboError):
                return convert_inputs(source, spec, self._reads_paths)
        return None

    def _features_of_split(self, source: Any) -> FeatureStore:
        """A split's file has only small copies of the inputs, but its study has their features."""
        for folder in _parent_folders(source):
            store = FeatureStore(folder / "outputs/embed")
            if (store.folder / DESCRIPTION_FILE).is_file() and store.encoder == self._model.encoder:
                return store
        raise RecomboError(
            f"This model reads its inputs through {self._model.encoder}, and these were "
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


def check_unseen_share(share: Any) -> float | str:
    if isinstance(share, str) and share == AUTO:
        return AUTO
    if not (_is_number(share) and 0 <= share <= 1):
        raise RecomboError(
            f"unseen_share should be a number from 0 to 1, such as 0.02 for 2%, or {AUTO}. "
            f"It is {share!r:.60}."
        )
    return float(share)


def check_coverage(coverage: Any) -> float:
    if not (_is_number(coverage) and 0 < coverage < 1):
        raise RecomboError(
            "coverage should be a number above 0 and below 1, such as 0.9 for 90%. "
            f"It is {coverage!r:.60}."
        )
    return float(coverage)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _known_names(known: Any, inputs: Inputs, schema: Schema) -> dict[str, np.ndarray]:
    """Each given factor's (rows,) of level names. The factors of `data.known` need not be named.

    `known` is None, a frame, a dict, a named series, or the names of columns.
    """
    if isinstance(known, pd.Series) and known.name is not None:
        known = known.to_frame()
    if isinstance(known, pd.DataFrame | Mapping):
        pairs = [(name, np.nan if values is None else values) for name, values in known.items()]
    else:
        names = [known] if isinstance(known, str) else [] if known is None else known
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise RecomboError(
                'known should be a frame or a dict of levels, such as {"subject": subjects}, or '
                f"the names of columns of the input. It is a {type(known).__name__}."
            )
        pairs = [(name, None) for name in dict.fromkeys(names)]
    values = {factor_name(name, list(schema.factors), "known"): column for name, column in pairs}
    if len(values) < len(pairs):
        raise RecomboError("known names a factor twice. Give each one once.")
    for factor in schema.known_names:
        if factor not in values and inputs.table and inputs.table.find(factor):
            values[factor] = None
        elif factor not in values:
            warn(
                f"This model expects each row's {factor}, and is less accurate without it. Add a "
                f"column {factor} to the input, or give it as `known`.",
                stacklevel=5,
            )
    return {factor: _texts(column, factor, inputs, "known") for factor, column in values.items()}


def _known_indices(names: Mapping[str, np.ndarray], schema: Schema) -> np.ndarray | None:
    """The result of `_known_names` as (rows, factors), as `model.distribution` takes it."""
    if not names:
        return None
    known = np.full((len(next(iter(names.values()))), len(schema.factors)), NOT_GIVEN)
    for factor, texts in names.items():
        known[:, list(schema.factors).index(factor)] = _level_indices(texts, factor, schema)
    is_given = known[:, list(schema.unordered.factors)] != NOT_GIVEN
    if (is_given.any(1) & ~is_given.all(1)).any():
        raise RecomboError(
            f"known: {' and '.join(schema.unordered_names)} have no order, so give a row's level "
            "for all of them or for none."
        )
    return known


def session_names(sessions: Any, inputs: Inputs, schema: Schema) -> np.ndarray | None:
    """(rows,) of names, from values or a column's name. By default, from `data.session`."""
    if sessions is None:
        if not (schema.session and inputs.table and inputs.table.find(schema.session)):
            return None
        sessions = schema.session
    if isinstance(sessions, str):
        return _texts(None, sessions, inputs, "sessions")
    return _texts(sessions, "sessions", inputs, "sessions")


def _texts(values: Any, name: str, inputs: Inputs, argument: str) -> np.ndarray:
    """(rows,) of labels, with None for a missing one. A single value counts for every row.

    Without `values`, they are read from the input's column `name`.
    """
    count = len(inputs.ids)
    if values is None:
        if inputs.table is None:
            raise RecomboError(
                f"{argument}: the input has no named columns, so none is {name}. Give a table "
                "that has it beside the features or file names, or in Python a value for each row."
            )
        return inputs.table.texts(inputs.table.require(name, f"named in {argument}"))
    if not isinstance(values, pd.Series):
        values = values if isinstance(values, np.ndarray) else np.array(values, object)
    if values.ndim > 1 or (values.ndim and len(values) != count):
        raise RecomboError(
            f"{argument}: the input has {count:,} row(s), and {name} has shape {values.shape}. "
            "Give a value for each row."
        )
    column = values if isinstance(values, pd.Series) else pd.Series(values.reshape(-1))
    return np.broadcast_to(column_texts(column, name), count)


def _level_indices(texts: np.ndarray, factor: str, schema: Schema) -> np.ndarray:
    levels, new_levels = schema.factors[factor], []
    indices: dict[str | None, int] = {None: NOT_GIVEN}
    for text in dict.fromkeys(filter(None, texts)):
        if factor in schema.scored.factors or find_level(text, levels) is not None:
            indices[text] = level_index(text, factor, levels, "known")
        elif meant := _misspelt_level(text, levels):
            raise RecomboError(
                f"known: {text!r} is not a level of {factor}. Did you mean {meant}? If it is a new "
                "one, give it a name that is less alike."
            )
        else:
            indices[text] = NEW_LEVEL
            new_levels.append(text)
    if new_levels:
        warn(
            f"Training had no {factor} called {format_names(new_levels, 5)}, so each counts as a "
            f"new {factor}. Training had {format_names(levels, 10)}.",
            stacklevel=6,
        )
    return np.array([indices[text] for text in texts], np.int64)


def _misspelt_level(text: str, levels: Sequence[str]) -> str | None:
    """Numbered names such as p7 and p8 are alike, and still differ on purpose."""

    def numbers(name: str) -> list[str]:
        return [digits.lstrip("0") for digits in re.findall(r"\d+", nfkc_casefold(name))]

    scores = {level: similarity(text, level) for level in levels if numbers(level) == numbers(text)}
    best = max([_TYPO_SIMILARITY, *scores.values()])
    nearest = [level for level, score in scores.items() if score == best]
    # A name that is equally like two levels follows a pattern, as site_c does site_a and site_b.
    return nearest[0] if len(nearest) == 1 else None
