"""The result in a sentence or two, and as rows of a table."""

from typing import Any

from recombo.evaluation.headline import Metrics, best_rival, combined_interval

# A test that cannot place the lead within an interval of this width has too few rows.
_MAX_USEFUL_WIDTH = 0.2
_TRANSFER_SUBJECTS = {
    "new_session": "a session that it was not trained on",
    "new_level": "levels of a known or nuisance factor that it was not trained on",
}
Table = list[tuple[str, ...]]


def verdict(metrics: Metrics) -> str:
    """The study's result in a few sentences. Bad news comes first."""
    model, rival = metrics["model"], best_rival(metrics)
    sentences = _test_result(metrics, rival) if rival else _validation_result(model)
    if rival and model.get("told_possible"):
        sentences.append("Every method was told which combinations can occur.")
    for key, subject in _TRANSFER_SUBJECTS.items():
        if key in model:
            sentences.append(f"In cross-validation it got {model[key]:.1%} right on {subject}.")
    if holes := model.get("holes"):
        sentences += _holes_result(holes)
    return " ".join(sentences)


def _validation_result(model: dict[str, Any]) -> list[str]:
    sentences = ["Nothing was held out, so no test says how well the model does.", _selected(model)]
    for kind in ("seen", "unseen"):
        if (score := model.get(f"validation_{kind}")) is not None:
            sentences.append(
                f"In cross-validation it got {score:.1%} of {kind} combinations right."
            )
    return sentences


def _test_result(metrics: Metrics, rival: str) -> list[str]:
    model = metrics["model"]
    sentences = [_comparison(model, rival, metrics[rival])]
    if model["seen"] is not None:
        sentences.append(f"On seen combinations it gets {model['seen']:.1%}.")
    if set(model["chosen"]) != {rival}:
        sentences.append(_selected(model))
    if "ceiling" in metrics and metrics["ceiling"]["unseen"] > model["unseen"]:
        sentences.append(
            "An ordinary network that was also trained on the held-out combinations gets "
            f"{metrics['ceiling']['unseen']:.1%} of them."
        )
    return sentences


def _comparison(model: dict[str, Any], name: str, scores: dict[str, Any]) -> str:
    """Compares the model with the best rival, which has this `name` and these `scores`."""
    result = (
        f"gets {model['unseen']:.1%} of unseen combinations right "
        f"(95% interval {span(combined_interval(model, 'unseen'))})"
    )
    if set(model["chosen"]) == {name}:
        return f"The best baseline, {name}, won: it {result}."
    rival = f"the best baseline, {name} ({scores['unseen']:.1%})"
    lead, points = scores["model_lead"], percent(abs(scores["model_lead"]))
    over_rows = scores["model_lead_row_interval"]
    over_seeds = scores["model_lead_interval"] or over_rows
    if len(model["chosen"]) == 2 and over_seeds[0] < 0 < over_seeds[1]:
        direction = "more" if lead > 0 else "less"
        return (
            f"Two repeats are too few to tell: the model {result}, {points} points {direction} "
            f"than {rival}."
        )
    low, high = combined_interval(scores, "model_lead") or (-1, 1)
    if low > 0:
        return f"The model {result}, {points} points more than {rival}."
    if high < 0:
        return f"The method does not beat {rival}: the model {result}, {points} points less."
    is_wide = over_rows[0] <= 0 <= over_rows[1] and over_rows[1] - over_rows[0] > _MAX_USEFUL_WIDTH
    opening = "Too few rows to tell" if is_wide else "No detectable benefit"
    relation = "does not beat" if lead <= 0 else "is not clearly ahead of"
    return f"{opening}: the model {relation} {rival}, and {result}."


def _selected(model: dict[str, Any]) -> str:
    first, *others = dict.fromkeys(model["chosen"])
    name = f"an ensemble of several methods ({first})" if first.startswith("joined") else first
    if others:
        return f"The selected model is {name}. Other repeats chose {', '.join(others)}."
    return f"The selected model is {name}."


def _holes_result(holes: dict[str, Any]) -> list[str]:
    kind = "possible combinations" if holes.get("prior") == "possible" else "combinations"
    sentences = [f"The data has no row of {holes['count']:,} of the {kind}."]
    if holes["unreachable"]:
        sentences.append(
            f"No model can reach {holes['unreachable']:,} of them, whose levels are not connected."
        )
    if holes["expected"] is None:
        sentences.append("Too few combinations can be left out to estimate any accuracy on them.")
    else:
        model = "a model without fine-tuning" if holes.get("without_finetuning") else "the model"
        which = "the others" if holes["unreachable"] else "them"
        if holes.get("prior") == "learnt":
            which = f"the likeliest of {which}"
        sentences.append(
            f"Fitted on everything, {model} should get {holes['expected']:.0%} of "
            f"{which} right "
            f"(90% interval {100 * holes['low']:.0f} to {100 * holes['high']:.0f})."
        )
    return sentences


def percent(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{100 * value:{sign}z.1f}"


def span(bounds: list[float] | None, sign: str = "") -> str:
    return " to ".join(percent(bound, sign) for bound in bounds or [])


def result_table(metrics: Metrics) -> Table:
    """A header and a row for each method. Validation scores stand in where nothing was tested."""
    header = ["method", "unseen %", "95% interval", "seen %", "area %", "model's lead"]
    header += ["95% interval", "unseen error", "seen error", "validation: unseen %", "seen %"]
    rows = [tuple(header)]
    is_tested = metrics["model"]["unseen"] is not None
    for method, scores in metrics.items():
        errors = [scores.get(key) for key in ("unseen_error", "seen_error")]
        validation = [scores.get(key) for key in ("validation_unseen", "validation_seen")]
        rows.append(
            (
                f"{method} (read test inputs)" if scores.get("read_test_inputs") else method,
                percent(scores["unseen"]),
                span(combined_interval(scores, "unseen")),
                percent(scores["seen"]),
                percent(scores["area"]),
                percent(scores.get("model_lead"), "+"),
                span(combined_interval(scores, "model_lead"), "+"),
                *("" if error is None else f"{error:.2g}" for error in errors),
                *("" if is_tested else percent(score) for score in validation),
            )
        )
    return without_empty_columns(rows)


def world_table(metrics: Metrics) -> Table:
    """Each method's scores in the closed and the open world. Empty if the two are the same."""
    model = metrics["model"]
    if model.get("closed_world") == model.get("open_world"):
        return []
    worlds, names = ("closed", "open"), ("best seen", "best unseen", "best harmonic mean", "area")
    rows = [("method", *(f"{world}: {name}" for world in worlds for name in names))]
    for method, scores in metrics.items():
        cells = [scores[f"{w}_world"][name.replace(" ", "_")] for w in worlds for name in names]
        rows.append((method, *map(percent, cells)))
    return rows


def factor_table(metrics: Metrics) -> Table:
    """Each factor's own accuracy, as unseen / seen, and the transfer error rate."""
    factors = list(metrics["model"]["unseen_by_factor"])
    rows = [("method", *factors, "transfer error %")]
    for method, scores in metrics.items():
        unseen, seen = scores["unseen_by_factor"], scores["seen_by_factor"]
        cells = [f"{percent(unseen[f]) or '–'} / {percent(seen[f]) or '–'}" for f in factors]
        rows.append((method, *cells, percent(scores["transfer_error_rate"])))
    return without_empty_columns(rows)


def without_empty_columns(rows: Table) -> Table:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return list(zip(*columns, strict=True))
