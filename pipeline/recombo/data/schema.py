"""Labelled samples in memory, and the description that gives their numbers meaning."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from recombo.data.lazy import AnyRows

# The five splits of the protocol. No source or duplicate row is in two of them.
SPLITS = ("train", "val_seen", "val_unseen", "test_seen", "test_unseen")
# Further rows from the training side: of the validation combinations, for the final fit,
# and of the held-out combinations, for the ceiling baseline alone.
EXTRAS = ("refit", "ceiling")
FINAL_FIT = ("train", "val_seen", "val_unseen", "refit")
TESTS = ("test_seen", "test_unseen")
# Rows that lack a label. They could be of any combination, so no model that is tested sees them.
PARTLY_LABELLED = "partly_labelled"


@dataclass(frozen=True)
class InputSpec:
    """How raw files become rows. Each kind's module says what a row holds."""

    kind: str
    shape: tuple[int, ...]
    # Kind-specific facts that prediction must repeat: columns, sample rate, alphabet, words.
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def dtype(self) -> type[np.generic]:
        from recombo.data.kinds import KINDS

        return KINDS[self.kind].dtype

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "InputSpec":
        return cls(stored["kind"], tuple(stored["shape"]), stored["options"])


@dataclass(frozen=True)
class Schema:
    factors: dict[str, tuple[str, ...]]
    input: InputSpec
    # Set by a built-in task, which knows how its parts compose.
    composition: str | None = None
    # An entangled output, where the data has one: an image or a sequence.
    target: InputSpec | None = None
    # So many of the last factors are modelled and not scored.
    nuisance: int = 0

    @property
    def scored(self) -> "Schema":
        factors = dict(list(self.factors.items())[: len(self.factors) - self.nuisance])
        return replace(self, factors=factors, nuisance=0)

    @property
    def level_counts(self) -> tuple[int, ...]:
        return tuple(len(levels) for levels in self.factors.values())

    def names_of(self, combination: Iterable[int]) -> list[str]:
        return [levels[i] for levels, i in zip(self.factors.values(), combination, strict=True)]

    def describe(self, combination: Iterable[int]) -> str:
        pairs = zip(self.factors, self.names_of(combination), strict=True)
        return ", ".join(f"{factor}={level}" for factor, level in pairs)

    def to_json(self) -> dict[str, Any]:
        factors = [{"name": name, "levels": list(levels)} for name, levels in self.factors.items()]
        stored: dict[str, Any] = {
            "factors": factors,
            "input": asdict(self.input),
            "composition": self.composition,
        }
        stored |= {"nuisance": self.nuisance} if self.nuisance else {}
        return stored | ({"target": asdict(self.target)} if self.target else {})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        factors = {factor["name"]: tuple(factor["levels"]) for factor in stored["factors"]}
        target = InputSpec.from_json(stored["target"]) if "target" in stored else None
        spec = InputSpec.from_json(stored["input"])
        return cls(factors, spec, stored["composition"], target, stored.get("nuisance", 0))


@dataclass(frozen=True)
class Samples:
    schema: Schema
    ids: np.ndarray  # (rows,) of str
    sources: np.ndarray  # (rows, n) of str: the source images or the group behind each row
    labels: np.ndarray  # (rows, factors) of level indices
    inputs: AnyRows  # (rows, *shape)
    targets: AnyRows = None  # (rows, *shape) of an image, or (rows,) of str for a sequence

    def _columns(self) -> list[AnyRows]:
        columns = [self.ids, self.sources, self.labels, self.inputs]
        return columns if self.targets is None else [*columns, self.targets]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def scored(self) -> "Samples":
        """Without the nuisance factors."""
        schema = self.schema.scored
        return replace(self, schema=schema, labels=self.labels[:, : len(schema.factors)])

    def sample(self) -> "Samples":
        """As `Shards.sample`: here, all the rows."""
        return self.at_most(len(self))

    def label_blocks(self) -> list[np.ndarray]:
        return [self.labels]

    def take(self, rows: np.ndarray | slice) -> "Samples":
        return Samples(self.schema, *(column[rows] for column in self._columns()))

    def at_most(self, count: int) -> "Samples":
        """Evenly spaced rows, in memory."""
        chosen = self.take(evenly_spaced(len(self), count))
        return Samples(self.schema, *map(np.asarray, chosen._columns()))

    @staticmethod
    def joined(parts: Sequence["Samples"]) -> "Samples":
        filled = [part for part in parts if len(part)] or parts[:1]
        if len(filled) == 1:
            return filled[0]
        columns = zip(*(part._columns() for part in filled), strict=True)
        return Samples(filled[0].schema, *map(np.concatenate, columns))


def evenly_spaced(rows: int, count: int) -> np.ndarray | slice:
    return slice(None) if rows <= count else np.linspace(0, rows - 1, count).astype(np.int64)


def sorted_levels(levels: Iterable[str]) -> tuple[str, ...]:
    """Numbers by value, then text with its numbers by value: 2 before 10, s2 before s10."""

    def key(level: str) -> tuple[float, list[str], str]:
        value = float(level) if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", level) else np.inf
        words = [word.zfill(24) if word.isdigit() else word for word in re.split(r"(\d+)", level)]
        return value, words, level

    return tuple(sorted(set(levels), key=key))
