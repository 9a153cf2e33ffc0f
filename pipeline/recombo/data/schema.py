"""Labelled samples, the schema that describes them, and the names of the splits."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from recombo.core.serialization import Storable
from recombo.data.grid import Unordered
from recombo.data.lazy import AnyRows

# The five splits of the protocol. No source or duplicate row is in two of them. "Seen" splits have
# combinations that are trained on, and "unseen" splits have combinations that `train` lacks.
SPLITS = ("train", "val_seen", "val_unseen", "test_seen", "test_unseen")
# Further rows that may share sources with `train`. `refit` has the validation combinations, for
# the final fit. `ceiling` has the held-out combinations, and only the ceiling baseline uses it.
EXTRAS = ("refit", "ceiling")
# The splits that the final model is trained on.
FINAL_FIT = ("train", "val_seen", "val_unseen", "refit")
TESTS = ("test_seen", "test_unseen")
# Rows that lack a label. They could be of any combination, so no tested model is trained on them.
PARTLY_LABELLED = "partly_labelled"
# Rows whose group or duplicate is in a split that may not hold their combination.
UNUSED = "unused"
# The limit for the levels of a factor, and for the words of a vocabulary.
MAX_LEVELS = 2000
# Fields of `Schema` that are stored only where they are set.
_OPTIONAL_KEYS = ("nuisance", "known", "session", "ordered", "prompt")
_DTYPES: dict[str, type[np.generic]] = {
    "image": np.uint8,
    "text": np.uint8,
    "sequence": np.int32,
    "outcomes": np.float64,
}

# One loader per row, small enough to send to a worker. Calling it decodes the input at full
# quality: an 8-bit RGB PIL image, a (mono float32 waveform, sample rate) pair, or a text.
Originals = Sequence[Callable[[], Any]]


@dataclass(frozen=True)
class InputSpec:
    """The kind, row shape and conversion options of an input. `data/kinds` defines the kinds."""

    kind: str
    shape: tuple[int, ...]
    # Conversion options that prediction must reuse: columns, sample rate, alphabet, words.
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def dtype(self) -> type[np.generic]:
        """The type in which a split stores inputs of this kind."""
        return _DTYPES.get(self.kind, np.float32)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "InputSpec":
        return cls(stored["kind"], tuple(stored["shape"]), stored["options"])


@dataclass(frozen=True)
class Schema(Storable):
    """Describes a data set: each factor's level names, the input, and any target."""

    factors: dict[str, tuple[str, ...]]
    input: InputSpec
    # How the factors combine into an input. Only the built-in tasks know this.
    composition: str | None = None
    # The output to predict, if it is an image or a sequence rather than the labels.
    target: InputSpec | None = None
    # This many of the last factors are modelled but not scored.
    nuisance: int = 0
    # This many of those, the first ones, are given for each new row.
    known: int = 0
    # The name of the column that held the training rows' sessions.
    session: str | None = None
    unordered: Unordered = Unordered()
    # For each factor whose levels have an order, each level's place in it.
    ordered: dict[str, list[int]] | None = None
    # The text of a combination, for an image-text encoder. Its factors may have levels with no row.
    prompt: str | None = None

    @property
    def scored(self) -> "Schema":
        """The schema without the known and the nuisance factors."""
        return self._first(len(self.factors) - self.nuisance)

    @property
    def crossed(self) -> "Schema":
        """The factors whose combinations are held out, and are either seen or holes.

        They are the scored and the known ones. A single factor has no combinations, so it is
        crossed with the first nuisance factor.
        """
        return self._first(crossed_count(len(self.factors), self.nuisance, self.known))

    def _first(self, count: int) -> "Schema":
        nuisance = self.nuisance - (len(self.factors) - count)
        factors = dict(list(self.factors.items())[:count])
        return replace(self, factors=factors, nuisance=nuisance, known=min(self.known, nuisance))

    @property
    def known_names(self) -> list[str]:
        return list(self.factors)[len(self.factors) - self.nuisance :][: self.known]

    @property
    def level_counts(self) -> tuple[int, ...]:
        return tuple(len(levels) for levels in self.factors.values())

    @property
    def grid_size(self) -> int:
        """The number of combinations. Mirrors count once."""
        return self.unordered.grid_size(self.level_counts)

    @property
    def unordered_names(self) -> list[str]:
        return [list(self.factors)[factor] for factor in self.unordered.factors]

    @property
    def prompted(self) -> list[int]:
        """The indices of the factors that `prompt` names."""
        return [k for k, name in enumerate(self.factors) if f"{{{name}}}" in (self.prompt or "")]

    def names_of(self, combination: Iterable[int]) -> list[str]:
        """The level names of a combination of level indices."""
        return [levels[i] for levels, i in zip(self.factors.values(), combination, strict=True)]

    def describe(self, combination: Iterable[int]) -> str:
        """Formats a combination, as in "shape=star, color=red"."""
        pairs = zip(self.factors, self.names_of(combination), strict=True)
        return ", ".join(f"{factor}={level}" for factor, level in pairs)

    def describe_level(self, factor: int, level: int) -> str:
        """Formats one level, given by indices, as in "color=red"."""
        name = list(self.factors)[factor]
        return f"{name}={self.factors[name][level]}"

    def to_json(self) -> dict[str, Any]:
        factors = [{"name": name, "levels": list(levels)} for name, levels in self.factors.items()]
        stored: dict[str, Any] = {
            "factors": factors,
            "input": asdict(self.input),
            "composition": self.composition,
        }
        stored |= {key: getattr(self, key) for key in _OPTIONAL_KEYS if getattr(self, key)}
        if self.unordered:
            stored["unordered"] = asdict(self.unordered)
        if self.target:
            stored["target"] = asdict(self.target)
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        factors = {factor["name"]: tuple(factor["levels"]) for factor in stored["factors"]}
        target = InputSpec.from_json(stored["target"]) if "target" in stored else None
        spec = InputSpec.from_json(stored["input"])
        optional = {key: stored[key] for key in _OPTIONAL_KEYS if key in stored}
        optional["unordered"] = Unordered(
            **{k: tuple(v) for k, v in stored.get("unordered", {}).items()}
        )
        return cls(factors, spec, stored["composition"], target, **optional)


def crossed_count(factors: int, nuisance: int, known: int) -> int:
    """The number of factors in `Schema.crossed`."""
    return min(max(factors - nuisance + known, 2), factors)


@dataclass(frozen=True)
class Samples:
    """Labelled rows as parallel arrays. The inputs and targets may be lazy."""

    schema: Schema
    ids: np.ndarray  # (rows,) of str
    sources: np.ndarray  # (rows, n) of str: the source images or the group behind each row
    labels: np.ndarray  # (rows, factors) of level indices
    inputs: AnyRows  # (rows, *shape)
    targets: AnyRows = None  # (rows, *shape) of an image, or (rows,) of str for a sequence
    sessions: np.ndarray | None = None  # (rows,) of str: the day, batch or site of recording

    def _columns(self) -> dict[str, AnyRows]:
        return {
            k: column for k, column in vars(self).items() if k != "schema" and column is not None
        }

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def scored(self) -> "Samples":
        """The same rows with the labels of `Schema.scored` alone."""
        return self._with_factors(self.schema.scored)

    @property
    def crossed(self) -> "Samples":
        """The same rows with the labels of `Schema.crossed` alone."""
        return self._with_factors(self.schema.crossed)

    def _with_factors(self, schema: Schema) -> "Samples":
        return replace(self, schema=schema, labels=self.labels[:, : len(schema.factors)])

    def with_mirrors(self) -> "Samples":
        """Each row once for each order of its unordered levels, so that a fit learns no order."""
        if not self.schema.unordered:
            return self
        labels, rows = self.schema.unordered.mirrors(self.labels)
        return replace(self.take(rows), labels=labels)

    def sample(self) -> "Samples":
        """Loads all rows into memory. This and `label_blocks` mirror the methods of `Shards`."""
        return self.subsample(len(self))

    def label_blocks(self) -> list[np.ndarray]:
        return [self.labels]

    def take(self, rows: np.ndarray | slice) -> "Samples":
        """Selects rows by indices, a boolean mask or a slice."""
        return Samples(self.schema, **{k: column[rows] for k, column in self._columns().items()})

    def subsample(self, count: int) -> "Samples":
        """Loads up to `count` evenly spaced rows into memory."""
        subset = self.take(evenly_spaced(len(self), count))
        return Samples(self.schema, **{k: np.asarray(c) for k, c in subset._columns().items()})

    @staticmethod
    def concatenate(parts: Sequence["Samples"]) -> "Samples":
        """Concatenates the rows of one or more parts."""
        nonempty = [part for part in parts if len(part)] or parts[:1]
        if len(nonempty) == 1:
            return nonempty[0]
        columns = {
            name: np.concatenate([getattr(part, name) for part in nonempty])
            for name in nonempty[0]._columns()
        }
        return Samples(nonempty[0].schema, **columns)


def evenly_spaced(rows: int, count: int) -> np.ndarray | slice:
    """An index that selects up to `count` evenly spaced rows out of `rows`."""
    return slice(None) if rows <= count else np.linspace(0, rows - 1, count).astype(np.int64)


def sorted_levels(levels: Iterable[str]) -> tuple[str, ...]:
    """The distinct levels in natural sort order, numbers first: 2 before 10, s2 before s10."""

    def key(level: str) -> tuple[float, list[str], str]:
        value = float(level) if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", level) else np.inf
        words = [word.zfill(24) if word.isdigit() else word for word in re.split(r"(\d+)", level)]
        return value, words, level

    return tuple(sorted(set(levels), key=key))


@dataclass(frozen=True)
class Dataset:
    """Labelled rows, with everything else that was learned while loading them."""

    # A row's source is its group, or its id if there are no groups.
    samples: Samples
    # "train", "val" or "test" for each row, from the user's split column.
    split_column: np.ndarray | None = None
    # Messages about what was skipped, imputed or looks wrong. Always shown to the user.
    notes: list[str] = field(default_factory=list)
    # The inputs for a pretrained encoder. None if the input kind has no such encoder.
    originals: Originals | None = None
    # Rows that have some labels but not all. A missing label is -1.
    # With outcomes, the runs that have no result yet.
    partly_labelled: Samples | None = None

    @property
    def all_ids(self) -> list[str]:
        """The id of each of `originals`: the labelled rows, and then the partly labelled ones."""
        return [*self.samples.ids, *(self.partly_labelled.ids if self.partly_labelled else ())]
