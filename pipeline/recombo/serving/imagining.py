"""A stored model's rows of any combination, in the user's own form."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError
from recombo.core.journal import Result
from recombo.data.kinds import KINDS
from recombo.data.levels import level_index, tidy
from recombo.data.schema import Samples, Schema
from recombo.methods.imagination import Imagination
from recombo.methods.painting import Painter, examples_of
from recombo.models.slot_model import SlotModel
from recombo.models.targets import TARGETS
from recombo.serving.bundle import Bundle

MOST_VALUES = 1 << 26
Drawer = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]


def fit_imagination(bundle: Bundle, rows: Samples, layers: dict[str, int]) -> Result:
    """`rows` hold what the projection reads, and `layers` the widths of an encoder's."""
    kind = KINDS[bundle.schema.input.kind]
    # Pixels and letters do not add up, and h knows how they do combine.
    if (
        kind.full_scale
        and kind.convolved
        and bundle.plan.model.composition
        and not bundle.reads_features
    ):
        return replace(examples_of(rows), notes={"by": "h"})
    fitted = Imagination.fit(rows.inputs, rows.labels, rows.schema.level_counts).stored()
    return replace(fitted, notes={**fitted.notes, "by": "columns", "layers": layers})


class Imaginer:
    def __init__(self, bundle: Bundle) -> None:
        target, stored = TARGETS[bundle.plan.model.target], bundle.parts.get("imagination")
        if not target.names_levels:
            raise RecomboError(
                f"This model gives a whole {target.name} and names no levels, so it cannot "
                "imagine a combination. That needs a study with model.target: labels."
            )
        self._bundle, self.is_painted = bundle, not stored or stored.notes["by"] == "h"
        self._layers: dict[str, int] = stored.notes.get("layers", {}) if stored else {}
        self._knows: Callable[[np.ndarray], np.ndarray] = np.ones_like
        self._draw: Drawer = (
            Imagination.from_stored(stored) if stored and not self.is_painted else self._painter()
        )

    def _painter(self) -> Drawer:
        model, schema = self._bundle.model(), self._bundle.schema
        if not isinstance(model, SlotModel) or model.h is None or self._bundle.reads_features:
            raise RecomboError("This model holds nothing to imagine with. Run its study again.")
        painter = Painter(model, self._bundle.parts.get("imagination"))
        self._knows = painter.knows

        def draw(combination: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
            if not painter.knows(combination).all():
                raise RecomboError(
                    f"This model remembers no row with one of {schema.describe(combination)}. "
                    "Run its study again, and the new model will."
                )
            return painter(combination, count, random)

        return draw

    def can_draw(self, labels: np.ndarray) -> np.ndarray:
        """For each row. h paints from remembered rows, among which a rare level may be missing."""
        return np.array([self._knows(own).all() for own in labels])

    @property
    def gives_features(self) -> bool:
        """Neither an encoder's layers nor hashed words can be turned back."""
        return bool(self._layers) or (
            KINDS[self._bundle.schema.input.kind].is_written and not self.is_painted
        )

    @property
    def caveat(self) -> str | None:
        if "imagination" not in self._bundle.parts:
            return (
                "This model is of an earlier release, so its rows are h's alone and vary less "
                "than real ones. Run its study again for their natural spread."
            )
        if self._bundle.encoder:
            return (
                f"This model works on the features of {self._bundle.encoder.name} alone, so it "
                "cannot draw pixels, sound or words: these rows are those features. For pictures "
                "or spectrograms, run a study with embed.model: none."
            )
        if self.gives_features:
            return "This model cannot write words: these rows are the hashed counts that it reads."
        return None

    @property
    def column_names(self) -> list[str]:
        """Of a flattened row."""
        spec = self._bundle.schema.input
        widths = {f"layer{name}": width for name, width in self._layers.items()}
        widths = widths or {own["name"]: own["width"] for own in spec.options.get("columns") or ()}
        return [
            name if width == 1 else f"{name}_{at}"
            for name, width in (widths or {"feature": math.prod(spec.shape)}).items()
            for at in range(width)
        ]

    def rows(self, labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A flat row for each row of `labels`."""
        found = np.empty((len(labels), len(self.column_names)), np.float32)
        combinations, which = np.unique(labels, axis=0, return_inverse=True)
        for number, combination in enumerate(combinations):
            places = np.flatnonzero(which == number)
            found[places] = self._draw(combination, len(places), random).reshape(len(places), -1)
        return found

    def __call__(self, levels: Mapping[str, Any], count: int, seed: int) -> Any:
        spec, names = self._bundle.schema.input, self.column_names
        named = levels_of(self._bundle.schema, levels)
        _check_whole("The number of rows", count, 1, max(1, MOST_VALUES // len(names)))
        _check_whole("The seed", seed, 0, 2**63 - 1)
        # Each row is from one of the batches or sites that training had, unless it is named.
        random, trained = np.random.default_rng(seed), self._bundle.training_combinations
        labels = trained[random.integers(len(trained), size=count)]
        labels[:, list(named)] = list(named.values())
        rows = self.rows(labels, random)
        if self.caveat:
            warn(self.caveat, stacklevel=3)
        if self.gives_features:
            return pd.DataFrame(rows, columns=names)
        return KINDS[spec.kind].rendered(rows.reshape(count, *spec.shape), spec)


def levels_of(schema: Schema, given: Mapping[str, Any]) -> dict[int, int]:
    """The level of each factor that is named, by the factor's place."""
    factors = list(schema.factors)
    example = ", ".join(f"{name}={own[0]}" for name, own in schema.scored.factors.items())
    if not isinstance(given, Mapping):
        raise RecomboError(f"Give a dict with a level for each factor, such as {example}.")
    found = {}
    for name, level in given.items():
        if (name := tidy(str(name))) not in factors:
            raise RecomboError(f"{name!r} is no factor. The model's are {', '.join(factors)}.")
        found[factors.index(name)] = level_index(level, name, schema.factors[name], "imagine")
    if missing := [name for k, name in enumerate(schema.scored.factors) if k not in found]:
        raise RecomboError(f"Name a level of {' and '.join(missing)} too, as in {example}.")
    return dict(sorted(found.items()))


def _check_whole(name: str, value: Any, least: int, most: int) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise RecomboError(
            f"{name} must be a whole number from {least} to {most:,}, not {value!r}."
        )
