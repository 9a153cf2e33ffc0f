"""Labelled samples in memory, and the description that gives their numbers meaning."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

# The five splits of the protocol. No source or duplicate row is in two of them.
SPLITS = ("train", "val_seen", "val_unseen", "test_seen", "test_unseen")
# Further rows from the training side: of the validation combinations, for the final fit,
# and of the held-out combinations, for the ceiling baseline alone.
EXTRAS = ("refit", "ceiling")
FINAL_FIT = ("train", "val_seen", "val_unseen", "refit")
TESTS = ("test_seen", "test_unseen")


@dataclass(frozen=True)
class InputSpec:
    """How raw files become rows.

    An image is uint8 (channels, height, width), audio float32 (mel bands, frames),
    text uint8 one-hot (alphabet, positions), and a table float32 (features,) with NaN for gaps.
    """

    kind: str
    shape: tuple[int, ...]
    # Kind-specific facts that prediction must repeat: columns, sample rate, alphabet.
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def dtype(self) -> type[np.generic]:
        return np.uint8 if self.kind in ("image", "text") else np.float32


@dataclass(frozen=True)
class Schema:
    factors: dict[str, tuple[str, ...]]
    input: InputSpec
    # Set by a built-in task, which knows how its parts compose.
    composition: str | None = None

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
        return {"factors": factors, "input": asdict(self.input), "composition": self.composition}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        factors = {factor["name"]: tuple(factor["levels"]) for factor in stored["factors"]}
        spec = stored["input"]
        return cls(
            factors,
            InputSpec(spec["kind"], tuple(spec["shape"]), spec["options"]),
            stored["composition"],
        )


@dataclass(frozen=True)
class Samples:
    schema: Schema
    ids: np.ndarray  # (rows,) of str
    sources: np.ndarray  # (rows, n) of str: the source images or the group behind each row
    labels: np.ndarray  # (rows, factors) of level indices
    inputs: np.ndarray  # (rows, *shape)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray | slice) -> "Samples":
        return Samples(
            self.schema, self.ids[rows], self.sources[rows], self.labels[rows], self.inputs[rows]
        )

    def at_most(self, count: int) -> "Samples":
        """Evenly spaced rows."""
        if len(self) <= count:
            return self
        return self.take(np.linspace(0, len(self) - 1, count).astype(np.int64))

    @staticmethod
    def joined(parts: Sequence["Samples"]) -> "Samples":
        filled = [part for part in parts if len(part)] or parts[:1]
        columns = ("ids", "sources", "labels", "inputs")
        merged = [np.concatenate([getattr(part, name) for part in filled]) for name in columns]
        return Samples(filled[0].schema, *merged)


def sorted_levels(levels: Iterable[str]) -> tuple[str, ...]:
    """Numbers by value, then text with its numbers by value: 2 before 10, s2 before s10."""

    def key(level: str) -> tuple[float, list[str], str]:
        value = float(level) if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", level) else np.inf
        words = [word.zfill(24) if word.isdigit() else word for word in re.split(r"(\d+)", level)]
        return value, words, level

    return tuple(sorted(set(levels), key=key))
