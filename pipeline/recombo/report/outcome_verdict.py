"""An outcome study's result in a few sentences, and as rows of a table."""

from typing import Any

from recombo.evaluation.headline import Metrics, best_rival
from recombo.evaluation.outcomes import ORDINARY_METHOD
from recombo.report.tables import Table, percent, without_empty_columns

# Below this R², the model explains too little to be of use.
_USEFUL_R2 = 0.1


def verdict(metrics: Metrics) -> list[str]:
    """Paragraphs that compare the model with a random forest, and then with the strongest rival."""
    model = metrics["model"]
    is_tested = model["r2"] is not None
    key = "r2" if is_tested else "validation_r2"
    if model[key] is None:
        return ["The outcome does not vary among the validation rows, so there is no score."]
    names = list(model["outcomes"])
    subject = names[0] if len(names) == 1 else f"{len(names)} outcomes, on average,"
    where = "on combinations that were held out of training" if is_tested else "in cross-validation"
    headline = f"The model predicts {subject} with an R² of {model[key]:z.2f} {where}."
    sentences = []
    if model[key] < _USEFUL_R2:
        sentences.append("That is too little to be of use: always predicting the mean gives 0.")
    sentences.append(_comparison("An ordinary random forest", metrics[ORDINARY_METHOD], key))
    rival = best_rival(metrics, key)
    if rival and rival != ORDINARY_METHOD:
        sentences.append(_comparison(f"The strongest rival, {rival},", metrics[rival], key))
    if is_tested:
        sentences.append(
            f"The 90% intervals held {model['coverage']:.0%} of the test measurements."
        )
    if (r2 := model.get("validation_new_level_r2")) is not None:
        sentences.append(f"For levels that were never measured, expect an R² of about {r2:z.2f}.")
    assumption = "These figures assume that new combinations are like the measured ones."
    return [headline, " ".join(sentences), assumption]


def _comparison(title: str, scores: dict[str, Any], key: str) -> str:
    sentence = f"{title} gets {scores[key]:z.2f}"
    interval = scores.get("model_lead_interval")
    if interval and interval[1] < 0:
        return f"{sentence}, which is better than the model."
    if interval and interval[0] <= 0:
        return f"{sentence}, and the difference could be chance."
    return f"{sentence}."


def result_table(metrics: Metrics, outcome: str | None = None) -> Table:
    """A header and a row for each method, for one outcome or for the study as a whole."""
    header = ("method", "R²", "model's lead", "95% interval", "rank correlation", "RMSE", "MAE")
    rows: Table = [(*header, "90% interval holds %", "validation R²", "on new levels")]
    for method, all_scores in metrics.items():
        scores = all_scores["outcomes"][outcome] if outcome else all_scores
        rows.append(
            (
                method,
                _number(scores["r2"]),
                _number(scores.get("model_lead"), "+z.3f"),
                " to ".join(_number(b, "+z.3f") for b in scores.get("model_lead_interval") or ()),
                _number(scores["spearman"]),
                *(_number(scores.get(key), ".3g") for key in ("rmse", "mae")),
                percent(scores.get("coverage")),
                _number(scores["validation_r2"]),
                _number(scores.get("validation_new_level_r2")),
            )
        )
    return without_empty_columns(rows)


def _number(value: float | None, specification: str = "z.3f") -> str:
    return "" if value is None else format(value, specification)
