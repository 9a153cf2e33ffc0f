"""Samples rows of any combination from a stored model, in the format of the user's data."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast
from warnings import warn

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from recombo.bundle import Bundle
from recombo.core.arguments import check_integer
from recombo.core.errors import RecomboError
from recombo.core.journal import Arrays, Result
from recombo.data.kinds import KINDS
from recombo.data.kinds.table import Rescaling
from recombo.data.lazy import AnyRows, blocks
from recombo.data.leaks import secret_generator
from recombo.data.levels import level_index, normalize_text
from recombo.data.readers.features import Column, feature_names
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.imagining.column_means import ObservedMeans
from recombo.imagining.tabular import TabularSampler
from recombo.models.compositions import swap_slots
from recombo.models.optimizer import AdamW
from recombo.models.slot_model import SlotModel
from recombo.models.targets import TARGETS

_MAX_EXAMPLES = 1000
_BATCH_SIZE = 64
_SLOT_STEPS = 40
_SLOT_LEARNING_RATE = 0.02
_MAX_VALUES_PER_CALL = 1 << 26
_MAX_NUISANCE_SETTINGS = 50
# The note "by" of a model whose sampler was removed.
NO_SAMPLER = "nothing"


def encode_examples(model: SlotModel, inputs: AnyRows, labels: np.ndarray) -> Arrays:
    """The `slots` and `labels` of some rows, with at least one of every level.

    Each factor's column is shuffled on its own, so that no row can be decoded.
    """
    order = np.random.default_rng(0).permutation(len(labels))
    one_per_level = [order[np.unique(column, return_index=True)[1]] for column in labels[order].T]
    rows = np.unique(np.concatenate([order[:_MAX_EXAMPLES], *one_per_level]))
    inputs, labels = np.asarray(inputs[rows]), labels[rows]
    slots = _encode(model, inputs)
    if KINDS[model.spec.kind].accepts_text:
        slots = _fit_level_slots(model, slots, labels, inputs)
    donors = secret_generator(inputs).permuted(np.indices(labels.shape)[0], axis=0)
    shuffled = swap_slots(_by_slot(model, donors), slots)
    return {"slots": shuffled.numpy(), "labels": np.take_along_axis(labels, donors, 0)}


def _encode(model: SlotModel, inputs: np.ndarray) -> Tensor:
    return torch.cat([model.g(model.preprocess(batch)) for batch in blocks(inputs, _BATCH_SIZE)])


def _by_slot(model: SlotModel, by_factor: np.ndarray) -> Tensor:
    """Reorders (rows, factors) columns. Without labels, a factor may have ended up in any slot."""
    slot_of_factor = getattr(model.f, "slot_of", torch.arange(model.spec.slots))
    return torch.from_numpy(by_factor)[:, slot_of_factor.argsort()]


def _fit_level_slots(
    model: SlotModel, slots: Tensor, labels: np.ndarray, inputs: np.ndarray | None
) -> Tensor:
    """The slots, tied within each level and optimised for h, because a word has one spelling."""
    slot_labels, embeddings = _by_slot(model, labels).T, []
    for slot, levels in enumerate(slot_labels):
        membership = one_hot(levels).float()
        counts = membership.sum(0).clamp(min=1)
        embeddings.append(nn.Parameter(membership.T @ slots[:, slot] / counts[:, None]))

    def tied_slots() -> Tensor:
        pairs = zip(embeddings, slot_labels, strict=True)
        return torch.stack([embedding[levels] for embedding, levels in pairs], 1)

    if inputs is not None and model.h is not None:
        optimizer, scaled = AdamW(embeddings, weight_decay=0.0), model.preprocess(inputs)
        for _ in range(_SLOT_STEPS):
            for embedding in embeddings:
                embedding.grad = None
            with torch.enable_grad():
                model.h.error(tied_slots(), scaled).mean().backward()
            optimizer.step(_SLOT_LEARNING_RATE)
    return tied_slots().detach()


class DecoderSampler:
    """Decodes slots that come from different rows. `stored` is what `encode_examples` gave."""

    def __init__(self, model: SlotModel, stored: Arrays) -> None:
        assert model.h is not None
        self._model, self._decoder = model, model.h
        self._is_text = KINDS[model.spec.kind].accepts_text
        # Formats 3 and 4 hold the examples themselves, and earlier ones only the memory.
        if "examples" in stored:
            stored = encode_examples(model, stored["examples"], stored["labels"])
        if stored:
            self._slots, self._labels = torch.tensor(stored["slots"]), stored["labels"]
        else:
            self._slots, self._labels = model.memory, model.predict(model.memory)[0].numpy()
            if self._is_text:
                self._slots = _fit_level_slots(model, self._slots, self._labels, None)

    def can_draw(self, combination: np.ndarray) -> bool:
        """Whether every level of the combination has a slot."""
        return bool((self._labels == combination).any(0).all())

    def __call__(self, combination: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw (count, *input shape) rows of the combination, in the input's original units."""
        slots = self._draw_slots(combination, count, rng)
        return self._unscale(torch.cat(list(map(self._decoder, slots.split(_BATCH_SIZE)))))

    def change(
        self, rows: np.ndarray, source: np.ndarray, target: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Swap those slots of (rows, *input shape) in which the two combinations differ."""
        if self._is_text:
            return self(target, len(rows), rng)
        model, changed = self._model, []
        is_swapped = _by_slot(model, (source != target)[None])
        for batch in blocks(rows, _BATCH_SIZE):
            inputs, drawn = model.preprocess(batch), self._draw_slots(target, len(batch), rng)
            # `recombine` swaps within a batch, so the drawn rows follow the given ones.
            slots = torch.cat([model.g(inputs), drawn])
            inputs = torch.cat([inputs, self._decoder(drawn)])
            donors = torch.arange(len(slots))[:, None] % len(batch) + len(batch) * is_swapped
            changed.append(self._decoder.recombine(inputs, slots, donors)[: len(batch)])
        return self._unscale(torch.cat(changed))

    def _draw_slots(self, combination: np.ndarray, count: int, rng: np.random.Generator) -> Tensor:
        """(count, slots, slot size), each of which has its factor's level."""
        matches = self._labels == combination
        donors = np.stack([rng.choice(np.flatnonzero(mask), count) for mask in matches.T], 1)
        return swap_slots(_by_slot(self._model, donors), self._slots)

    def _unscale(self, decoded: Tensor) -> np.ndarray:
        scaler = self._model.scaler
        if KINDS[self._model.spec.kind].full_scale:
            decoded = decoded.clamp(0, 1)
        return (decoded * scaler.scale + scaler.offset).numpy()


def fit_sampler(bundle: Bundle, rows: Samples, layer_widths: dict[str, int]) -> Result:
    """Fit what a model stores in order to sample rows. The note "by" says which sampler reads it.

    `rows` hold the inputs of the projection. If those are a pretrained encoder's features,
    `layer_widths` gives the width of each of its layers.
    """
    kind = KINDS[bundle.schema.input.kind]
    # Pixels and letters do not combine additively, but the decoder h has learnt how they do.
    if (
        kind.full_scale
        and kind.conv_domain
        and bundle.plan.model.composition
        and not bundle.reads_features
        and not rows.schema.unordered
    ):
        model = cast(SlotModel, bundle.model())
        return Result(encode_examples(model, rows.inputs, rows.labels), {"by": "h"})
    rows = rows.with_mirrors()
    groups = rows.sources[:, 0].astype(str)
    sources = groups if 2 * len(set(groups)) <= len(groups) else None
    fitted = TabularSampler.fit(
        rows.inputs, rows.labels, rows.schema.level_counts, sources
    ).stored()
    return replace(fitted, notes={**fitted.notes, "by": "columns", "layers": layer_widths})


def imagined_feature_spec(bundle: Bundle) -> InputSpec | None:
    """The table that a model imagines if it cannot draw its inputs, or None if it can.

    The columns are an encoder's features or hashed word counts, which cannot be inverted.
    """
    spec = bundle.schema.input
    notes = bundle.parts["imagination"].notes if "imagination" in bundle.parts else {}
    if notes.get("layers"):
        blocks = [Column(f"layer{name}", width) for name, width in notes["layers"].items()]
    elif KINDS[spec.kind].accepts_text and notes.get("by") == "columns":
        blocks = [Column("feature", math.prod(spec.shape))]
    else:
        return None
    columns = [Column(name).to_json() for block in blocks for name in block.feature_names]
    return InputSpec("table", (len(columns),), {"columns": columns})


class RowSampler:
    """Samples rows from a stored model, with either its decoder h or its tabular sampler."""

    def __init__(self, bundle: Bundle) -> None:
        TARGETS[bundle.plan.model.target].require_levels("imagine a combination")
        stored = bundle.parts.get("imagination")
        if stored and stored.notes["by"] == NO_SAMPLER:
            raise RecomboError(
                "This model was saved with training_rows=False, so it cannot imagine. "
                "Use the model that it was saved from."
            )
        self._bundle = bundle
        self._sampler: TabularSampler | DecoderSampler
        if stored and stored.notes["by"] != "h":
            self._sampler = TabularSampler.from_stored(stored)
        else:
            model = bundle.model()
            if not isinstance(model, SlotModel) or model.h is None or bundle.reads_features:
                raise RecomboError("This model holds nothing to imagine with. Run its study again.")
            self._sampler = DecoderSampler(model, stored.arrays if stored else {})

    def can_draw(self, labels: np.ndarray) -> np.ndarray:
        """A mask over the rows of `labels`. The decoder's examples may lack a rare level."""
        if isinstance(self._sampler, DecoderSampler):
            return np.array([self._sampler.can_draw(combination) for combination in labels])
        return np.ones(len(labels), bool)

    def _check_can_draw(self, combination: np.ndarray) -> None:
        if not self.can_draw(combination[None]).all():
            raise RecomboError(
                "This model holds no training row for one of the levels in "
                f"{self._bundle.schema.describe(combination)}. "
                "Run its study again to get a model that does."
            )

    @property
    def uses_decoder(self) -> bool:
        return isinstance(self._sampler, DecoderSampler)

    @property
    def returns_features(self) -> bool:
        return imagined_feature_spec(self._bundle) is not None

    @property
    def caveat(self) -> str | None:
        """A warning for the user about what the sampled rows are, if one applies."""
        if "imagination" not in self._bundle.parts:
            return (
                "This model is from an earlier release, so its rows come from the decoder alone "
                "and vary less than real ones. Run its study again to get realistic variation."
            )
        if self._bundle.encoder:
            return (
                f"This model works on the features of {self._bundle.encoder.name} alone, so it "
                "cannot draw pixels, sound or words: these rows are those features. For pictures "
                "or spectrograms, run a study with embed.model: none."
            )
        if self.returns_features:
            return "This model cannot write words: these rows are the hashed counts that it reads."
        return None

    @property
    def column_names(self) -> list[str]:
        """A name for each value of a flattened row."""
        spec = imagined_feature_spec(self._bundle) or self._bundle.schema.input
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
        level_indices = parse_levels(self._bundle.schema, levels)
        rng = self._generator(count, seed)
        # A nuisance factor that is not named, such as a batch or a site, varies as in training.
        training_combinations = self._bundle.training_combinations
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
        sampler, schema = self._sampler, self._bundle.schema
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
        effect = sampler.observed.effect(
            combinations, contrast, schema.level_counts, sampler.marginals.is_count, coverage
        )
        if effect.assumes_additivity:
            warn(
                "The data cannot show how these levels interact, so this is the plain sum of their "
                "effects. The interval allows for sampling noise, and for no interaction.",
                stacklevel=3,
            )
        frame = pd.DataFrame(
            {
                "change": effect.change,
                "low": effect.change - effect.half_width,
                "high": effect.change + effect.half_width,
                "additive": effect.additive,
            },
            pd.Index(self.column_names, name="feature"),
        )
        if schema.input.options.get("scales"):
            frame = frame.mul(Rescaling.of(schema.input).scales, axis=0)
        return frame

    def _generator(self, count: int, seed: int) -> np.random.Generator:
        max_rows = max(1, _MAX_VALUES_PER_CALL // len(self.column_names))
        check_integer("The number of rows", count, minimum=1, maximum=max_rows)
        check_integer("The seed", seed, minimum=0, maximum=2**63 - 1)
        return np.random.default_rng(seed)

    def _to_user_format(self, rows: np.ndarray) -> Any:
        spec = self._bundle.schema.input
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
