"""What the public classes of fitted models share: their pickled form, and their repr."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import indent
from typing import Any

import pandas as pd

from recombo.core.errors import check_path, format_names
from recombo.data.schema import Schema
from recombo.methods.networks import SLOTS
from recombo.model.files import decode_model, encode_model, read_model
from recombo.model.model import Model
from recombo.model.outcomes import MEASURED_LEVELS


class FittedModel:
    """The base of `Predictor` and `OutcomePredictor`. It is pickled in the form of its files."""

    def __init__(self, source: Any, reads_paths: bool = True, plugins: Path | None = None) -> None:
        """`source` is a stored model or its folder. `reads_paths` lets inputs name files."""
        if not isinstance(source, Model):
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
        return self.stored.method

    def __repr__(self) -> str:
        return describe(self.stored, type(self).__name__)


def describe(model: Model, title: str) -> str:
    """The title, some facts about a stored model, and the table of its validation scores."""
    facts, scores = (_regressor_facts if model.outcomes else _classifier_facts)(model)
    lines = [f"{name}: {value}" for name, value in facts.items()]
    if not scores.empty:
        table = scores.to_string(float_format="{:.3f}".format, na_rep="-", max_rows=20)
        lines.append(indent(table, "  "))
    return title + "\n" + indent("\n".join(lines), "  ")


def _classifier_facts(model: Model) -> tuple[dict[str, str], pd.DataFrame]:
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
    return facts, scores


def _regressor_facts(model: Model) -> tuple[dict[str, str], pd.DataFrame]:
    fits = model.outcomes
    members = [name for fit in fits for name in fit.averages[MEASURED_LEVELS].weights]
    count = len({tuple(row) for fit in fits for row in fit.combinations})
    facts = {
        "outcomes": format_names(model.design.outcomes),
        "method": model.method if len(fits) > 1 else _describe_method(model.method, members),
        "grid": _describe_grid(model.design.schema, count, "measured"),
        "validation": "scores on combinations that were left out",
    }
    return facts, outcome_scores(model)


def outcome_scores(model: Model) -> pd.DataFrame:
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
