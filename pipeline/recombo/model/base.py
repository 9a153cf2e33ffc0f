"""What the public classes of fitted models share: their pickled form, and their repr."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from textwrap import indent
from typing import Any

import pandas as pd

from recombo.core.errors import check_path, format_names
from recombo.data.schema import Schema
from recombo.methods.networks import SLOTS
from recombo.model.files import decode_model, encode_model, read_model
from recombo.model.model import Model, OutcomeModel, StoredModel
from recombo.model.outcomes import MEASURED_LEVELS

_TABLE_OPTIONS: dict[str, Any] = {"float_format": "{:.3f}".format, "na_rep": "-", "max_rows": 20}


@dataclass(frozen=True)
class Summary:
    """Labelled lines that describe a model, followed by a table of its validation scores."""

    facts: dict[str, str]
    scores: pd.DataFrame

    def text(self, title: str) -> str:
        lines = [f"{name}: {value}" for name, value in self.facts.items()]
        if not self.scores.empty:
            table = self.scores.to_string(**_TABLE_OPTIONS)
            lines.append(indent(table, "  "))
        return title + "\n" + indent("\n".join(lines), "  ")

    def html(self, title: str) -> str:
        lines = "".join(f"<br><b>{name}:</b> {escape(value)}" for name, value in self.facts.items())
        table = "" if self.scores.empty else self.scores.to_html(**_TABLE_OPTIONS)
        # The class stops Jupyter from reading "$" in a name as mathematics.
        return (
            f'<div class="tex2jax_ignore"><p><code>{escape(title)}</code>{lines}</p>{table}</div>'
        )


class FittedModel:
    """The base of `Predictor` and `OutcomePredictor`. It is pickled in the form of its files."""

    def __init__(self, source: Any, reads_paths: bool = True, plugins: Path | None = None) -> None:
        """`source` is a stored model or its folder. `reads_paths` lets inputs name files."""
        if not isinstance(source, StoredModel):
            folder = check_path(source, "The model's folder")
            source, plugins = read_model(folder), folder / "plugins"
        self.stored = source
        self._reads_paths = reads_paths
        self._plugins = plugins

    def __getstate__(self) -> dict[str, Any]:
        plugins = self._plugins and str(self._plugins)
        files = encode_model(self.stored)
        return {"files": files, "reads_paths": self._reads_paths, "plugins": plugins}

    def __setstate__(self, state: dict[str, Any]) -> None:
        (description, arrays), plugins = state["files"], state["plugins"]
        stored = decode_model(description, arrays, Path.cwd())
        type(self).__init__(self, stored, state["reads_paths"], plugins and Path(plugins))

    @property
    def method(self) -> str:
        """The name of the method that predicts, or their names if several outcomes differ."""
        return str(self.stored.method)

    def __repr__(self) -> str:
        return summarise(self.stored).text(type(self).__name__)

    def _repr_html_(self) -> str:
        return summarise(self.stored).html(type(self).__name__)


def summarise(model: Any) -> Summary:
    return (_summarise_classifier if isinstance(model, Model) else _summarise_regressor)(model)


def _summarise_classifier(model: Model) -> Summary:
    facts = {"method": _describe_method(model.method, model.calibration_or_identity.members)}
    if model.encoder:
        facts["encoder"] = model.encoder.name
    if model.schema.factors:
        count = len(model.grid.crossed.trained)
        facts["grid"] = _describe_grid(model.schema.crossed, count, "seen in training")
    scores = pd.DataFrame(model.validation or {}, dtype=float).T.dropna(axis=1, how="all")
    facts["validation"] = (
        "no scores are stored" if scores.empty else "accuracy on unseen and seen combinations"
    )
    return Summary(facts, scores)


def _summarise_regressor(model: OutcomeModel) -> Summary:
    fits, scores = model.outcomes, outcome_scores(model)
    members = [name for fit in fits for name in fit.averages[MEASURED_LEVELS].weights]
    count = len({tuple(row) for fit in fits for row in fit.combinations})
    facts = {
        "outcomes": format_names(model.design.outcomes),
        "method": model.method if len(fits) > 1 else _describe_method(model.method, members),
        "grid": _describe_grid(model.design.schema, count, "measured"),
        "validation": "scores on combinations that were left out",
    }
    return Summary(facts, scores)


def outcome_scores(model: OutcomeModel) -> pd.DataFrame:
    """Each method's validation scores. With several outcomes, the index is (outcome, method)."""
    frames = [pd.DataFrame(fit.validation, dtype=float).T for fit in model.outcomes]
    return frames[0] if len(frames) == 1 else pd.concat(frames, keys=model.design.outcomes)


def _describe_method(name: str, members: Sequence[str]) -> str:
    return (
        f"{name}, an ensemble of {', '.join(members)}"
        if name != SLOTS and len(members) > 1
        else name
    )


def _describe_grid(schema: Schema, filled: int, state: str) -> str:
    counts = zip(schema.factors, schema.level_counts, strict=True)
    factors = " × ".join(f"{name} ({count})" for name, count in counts)
    return f"{factors}, with {filled:,} of {schema.grid_size:,} combinations {state}"
