"""Samples rows of any combination from a stored model, in the format of the user's data."""

import math
from collections.abc import Mapping
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError, check_integer
from recombo.data.kinds import KINDS
from recombo.data.kinds.table import Rescaling
from recombo.data.lazy import AnyRows
from recombo.data.levels import level_index, normalize_text
from recombo.data.readers.features import Column, feature_names
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.model.imagining.column_means import ObservedMeans
from recombo.model.imagining.decoder import DecoderSampler, SlotExamples, encode_examples
from recombo.model.imagining.tabular import TabularSampler
from recombo.model.model import Model
from recombo.training.targets import TARGETS

_MAX_VALUES_PER_CALL = 1 << 26
_MAX_NUISANCE_SETTINGS = 50


def fit_sampler(model: Model, rows: Samples) -> TabularSampler | SlotExamples:
    """Fit what a model stores in order to sample rows. `rows` hold the projection's inputs."""
    kind, slots = KINDS[model.schema.input.kind], model.slots
    # Pixels and letters do not combine additively, but the decoder h has learnt how they do.
    is_drawn = kind.full_scale and kind.conv_domain and not model.is_projected
    if is_drawn and slots and slots.config.model.composition and not rows.schema.unordered:
        return encode_examples(slots.network(), rows.inputs, rows.labels)
    rows = rows.with_mirrors()
    groups = rows.sources[:, 0].astype(str)
    sources = groups if 2 * len(set(groups)) <= len(groups) else None
    return TabularSampler.fit(rows.inputs, rows.labels, rows.schema.level_counts, sources)


def imagined_feature_spec(model: Model) -> InputSpec | None:
    """The table that a model imagines if it cannot draw its inputs, or None if it can.

    The columns are an encoder's features or hashed word counts, which cannot be inverted.
    """
    spec = model.schema.input
    if model.layer_widths:
        blocks = [Column(f"layer{name}", width) for name, width in model.layer_widths.items()]
    elif KINDS[spec.kind].accepts_text and isinstance(model.sampler, TabularSampler):
        blocks = [Column("feature", math.prod(spec.shape))]
    else:
        return None
    columns = [Column(name).to_json() for block in blocks for name in block.feature_names]
    return InputSpec("table", (len(columns),), {"columns": columns})


class RowSampler:
    """Samples rows from a stored model, with either its decoder h or its tabular sampler."""

    def __init__(self, model: Model) -> None:
        TARGETS[model.target].require_levels("imagine a combination")
        self._model = model
        self._sampler: TabularSampler | DecoderSampler
        if isinstance(model.sampler, TabularSampler):
            self._sampler = model.sampler
        elif model.sampler and model.slots:
            self._sampler = DecoderSampler(model.slots.network(), model.sampler)
        else:
            raise RecomboError(
                "This model holds nothing to imagine with. If it was saved with "
                "training_rows=False, use the model that it was saved from."
            )

    def can_draw(self, labels: np.ndarray) -> np.ndarray:
        """A mask over the rows of `labels`. The decoder's examples may lack a rare level."""
        if isinstance(self._sampler, DecoderSampler):
            return np.array([self._sampler.can_draw(combination) for combination in labels])
        return ~self._model.grid.has_untrained_level(labels)

    def _check_can_draw(self, combination: np.ndarray) -> None:
        if not self.can_draw(combination[None]).all():
            raise RecomboError(
                "This model holds no training row for one of the levels in "
                f"{self._model.schema.describe(combination)}. Train it on rows that have it."
            )

    @property
    def uses_decoder(self) -> bool:
        return isinstance(self._sampler, DecoderSampler)

    @property
    def returns_features(self) -> bool:
        return imagined_feature_spec(self._model) is not None

    @property
    def caveat(self) -> str | None:
        """A warning for the user about what the sampled rows are, if one applies."""
        if isinstance(self._model.sampler, SlotExamples):
            return self._model.sampler.caveat
        if self._model.encoder:
            return (
                f"This model works on the features of {self._model.encoder.name} alone, so it "
                "cannot draw pixels, sound or words: these rows are those features. For pictures "
                "or spectrograms, run a study with embed.model: none."
            )
        if self.returns_features:
            return "This model cannot write words: these rows are the hashed counts that it reads."
        return None

    @property
    def column_names(self) -> list[str]:
        """A name for each value of a flattened row."""
        spec = imagined_feature_spec(self._model) or self._model.schema.input
        if "columns" in spec.options:
            return feature_names(spec)
        return Column("feature", math.prod(spec.shape)).feature_names

    def sample_flat(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw one flattened row for each row of the (rows, factors) `labels`."""
        rows = np.empty((len(labels), len(self.column_names)), np.float32)
        combinations, inverse = np.unique(labels, axis=0, return_inverse=True)
        for group, combination in enumerate(combinations):
            self._check_can_draw(combination)
            indices = np.flatnonzero(inverse == group)
            rows[indices] = self._sampler(combination, len(indices), rng).reshape(len(indices), -1)
        return rows

    def __call__(self, levels: Mapping[str, Any], count: int, seed: int) -> Any:
        """Draw `count` rows with these `levels`, as a data frame, an array or a list of words."""
        level_indices = parse_levels(self._model.schema, levels)
        rng = self._generator(count, seed)
        # A nuisance factor that is not named, such as a batch or a site, varies as in training.
        training_combinations = self._model.training_combinations
        labels = training_combinations[rng.integers(len(training_combinations), size=count)]
        labels[:, list(level_indices)] = list(level_indices.values())
        return self._to_user_format(self.sample_flat(labels, rng))

    def change(self, rows: AnyRows, sources: np.ndarray, targets: np.ndarray, seed: int) -> Any:
        """Change unprojected `rows` from their combinations to others, both (rows, factors)."""
        rng = self._generator(len(rows), seed)
        rows = np.asarray(rows)
        changed = rows.reshape(len(rows), -1).astype(np.float32)
        pairs, inverse = np.unique(np.stack([sources, targets], 1), axis=0, return_inverse=True)
        for group, (source, target) in enumerate(pairs):
            if (source != target).any():
                self._check_can_draw(target)
                mask = inverse.ravel() == group
                inputs = rows[mask] if self.uses_decoder else changed[mask]
                changed[mask] = self._sampler.change(inputs, source, target, rng).reshape(
                    len(inputs), -1
                )
        return self._to_user_format(changed)

    def effect(
        self, levels: Mapping[str, Any], versus: Mapping[str, Any], coverage: float
    ) -> pd.DataFrame:
        """The table of `Predictor.effect`."""
        sampler, schema = self._sampler, self._model.schema
        if not isinstance(sampler, TabularSampler) or sampler.observed is None:
            raise RecomboError(
                "This model draws whole pictures or words, and has no features to compare."
                if self.uses_decoder and not KINDS[schema.input.kind].has_units
                else "This model is from an earlier release, and lacks the statistics that "
                "`effect` needs. Run its study again."
            )
        first = parse_levels(schema, levels, "effect")
        second = first | parse_levels(schema, versus, "versus", is_partial=True)
        combinations, contrast = _contrast(sampler.observed, first, second)
        change, half_width, additive = sampler.observed.effect(
            combinations, contrast, schema.level_counts, sampler.marginals.is_count, coverage
        )
        low, high = change - half_width, change + half_width
        columns = {"change": change, "low": low, "high": high, "additive": additive}
        frame = pd.DataFrame(columns, pd.Index(self.column_names, name="feature"))
        if schema.input.options.get("scales"):
            frame = frame.mul(Rescaling.of(schema.input).scales, axis=0)
        return frame

    def _generator(self, count: int, seed: int) -> np.random.Generator:
        max_rows = max(1, _MAX_VALUES_PER_CALL // len(self.column_names))
        check_integer("The number of rows", count, minimum=1, maximum=max_rows)
        check_integer("The seed", seed, minimum=0, maximum=2**63 - 1)
        return np.random.default_rng(seed)

    def _to_user_format(self, rows: np.ndarray) -> Any:
        spec = self._model.schema.input
        if self.caveat:
            warn(self.caveat, stacklevel=4)
        if self.returns_features:
            return pd.DataFrame(rows, columns=self.column_names)
        return KINDS[spec.kind].to_user_format(rows.reshape(len(rows), *spec.shape), spec)


def _contrast(
    observed: ObservedMeans, first: dict[int, int], second: dict[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Distinct combinations, and the weights that give the mean of `first` minus that of `second`.

    Both sides average over the same levels of any nuisance factor that they do not name.
    """
    settings = observed.combinations.copy()
    settings[:, list(first)] = 0
    settings, inverse = np.unique(settings, axis=0, return_inverse=True)
    counts = np.bincount(inverse.ravel(), observed.counts)
    commonest = np.argsort(-counts, kind="stable")[:_MAX_NUISANCE_SETTINGS]
    sides = np.stack([settings[commonest]] * 2)
    for side, levels in zip(sides, (first, second), strict=True):
        side[:, list(levels)] = list(levels.values())
    shares = counts[commonest] / counts[commonest].sum()
    combinations, inverse = np.unique(np.vstack(list(sides)), axis=0, return_inverse=True)
    return combinations, np.bincount(inverse.ravel(), np.concatenate([shares, -shares]))


def parse_levels(
    schema: Schema, levels: Mapping[str, Any], argument: str = "imagine", is_partial: bool = False
) -> dict[int, int]:
    """Parse {factor: level} into {factor index: level index}.

    Every scored factor is required, unless `is_partial`.
    """
    factors = list(schema.factors)
    example = ", ".join(f"{name}={values[0]}" for name, values in schema.scored.factors.items())
    if not isinstance(levels, Mapping):
        raise RecomboError(f"Give a dict with a level for each factor, such as {example}.")
    indices = {}
    for key, level in levels.items():
        name = normalize_text(str(key))
        if name not in factors:
            raise RecomboError(
                f"{name!r} is not a factor. The model's factors are {', '.join(factors)}."
            )
        indices[factors.index(name)] = level_index(level, name, schema.factors[name], argument)
    missing = [name for factor, name in enumerate(schema.scored.factors) if factor not in indices]
    if missing and not (is_partial and indices):
        raise RecomboError(f"Name a level of {' and '.join(missing)} too, as in {example}.")
    return dict(sorted(indices.items()))
