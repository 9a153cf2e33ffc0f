"""What a fitted model shows as its repr: its method, its grid and its validation scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from textwrap import indent
from typing import Any

import pandas as pd

from recombo.bundle import Bundle
from recombo.data.readers.table import format_names
from recombo.data.schema import Schema
from recombo.outcomes.bundle import MEASURED_LEVELS, OutcomeBundle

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


class SummaryRepr:
    """Gives a stored model a repr in text, and one in HTML for notebooks."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summary().text(type(self).__name__)

    def _repr_html_(self) -> str:
        return self._summary().html(type(self).__name__)


class FittedRepr:
    """For an estimator: scikit-learn's repr, and after `fit` the summary of its `model_` too."""

    model_: Any

    def __repr__(self, *arguments: Any, **options: Any) -> str:
        title = super().__repr__(*arguments, **options)
        return self.model_._summary().text(title) if hasattr(self, "model_") else title

    def _repr_html_(self) -> str:
        title = super().__repr__()
        if hasattr(self, "model_"):
            return str(self.model_._summary().html(title))
        return f"<pre>{escape(title)}</pre>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        if hasattr(self, "model_"):
            return {"text/plain": repr(self), "text/html": self._repr_html_()}
        return dict(super()._repr_mimebundle_(**options))  # type: ignore[misc]


def summarise_classifier(bundle: Bundle) -> Summary:
    facts = {"method": _describe_method(bundle.method, bundle.calibration_or_identity.members)}
    if bundle.encoder:
        facts["encoder"] = bundle.encoder.name
    if bundle.schema.factors:
        count = len(bundle.grid.crossed.trained)
        facts["grid"] = _describe_grid(bundle.schema.crossed, count, "seen in training")
    scores = pd.DataFrame(bundle.validation or {}, dtype=float).T.dropna(axis=1, how="all")
    facts["validation"] = (
        "no scores are stored" if scores.empty else "accuracy on unseen and seen combinations"
    )
    return Summary(facts, scores)


def summarise_regressor(bundle: OutcomeBundle) -> Summary:
    fits, scores = bundle.outcomes, outcome_scores(bundle)
    method = ", ".join(dict.fromkeys(fit.method for fit in fits))
    members = [name for fit in fits for name in fit.averages[MEASURED_LEVELS].weights]
    count = len({tuple(row) for fit in fits for row in fit.combinations})
    facts = {
        "outcomes": format_names(bundle.design.outcomes),
        "method": method if len(fits) > 1 else _describe_method(method, members),
        "grid": _describe_grid(bundle.design.schema, count, "measured"),
        "validation": "scores on combinations that were left out",
    }
    return Summary(facts, scores)


def outcome_scores(bundle: OutcomeBundle) -> pd.DataFrame:
    """Each method's validation scores. With several outcomes, the index is (outcome, method)."""
    frames = [pd.DataFrame(fit.validation, dtype=float).T for fit in bundle.outcomes]
    return frames[0] if len(frames) == 1 else pd.concat(frames, keys=bundle.design.outcomes)


def _describe_method(name: str, members: Sequence[str]) -> str:
    return f"{name}, an ensemble of {', '.join(members)}" if len(members) > 1 else name


def _describe_grid(schema: Schema, filled: int, state: str) -> str:
    counts = zip(schema.factors, schema.level_counts, strict=True)
    # A classifier of one factor has a constant second one.
    factors = " × ".join(f"{name} ({count})" for name, count in counts if count > 1)
    return f"{factors}, with {filled:,} of {schema.grid_size:,} combinations {state}"
