"""The result in a sentence or two, and as rows of a table."""

from typing import Any

from recombo.evaluation.headline import Metrics, best_rival, interval_of

HEADER = ("method", "unseen %", "95% interval", "seen %", "model's lead", "95% interval")
HEADER_OF_ERRORS = ("unseen error", "seen error")
# A test that cannot place the lead within this span has too few rows.
_WIDEST_USEFUL = 0.2


def verdict(metrics: Metrics) -> str:
    return " ".join(filter(None, (_of_tests(metrics), of_holes(metrics["model"].get("holes")))))


def of_holes(holes: dict[str, Any] | None) -> str:
    if not holes:
        return ""
    text = f"The data has no row of {holes['count']:,} of the combinations. "
    if holes["unreachable"]:
        text += (
            f"No model can reach {holes['unreachable']:,} of them, whose levels are not connected. "
        )
    if holes["expected"] is None:
        return text + "Too few combinations can be left out to estimate any accuracy on them."
    return text + (
        f"Fitted on everything, the model should get {holes['expected']:.0%} of "
        f"{'the others' if holes['unreachable'] else 'them'} right "
        f"(90% interval {100 * holes['low']:.0f} to {100 * holes['high']:.0f})."
    )


def _of_tests(metrics: Metrics) -> str:
    """Bad news comes first."""
    model, name = metrics["model"], best_rival(metrics)
    chosen = list(dict.fromkeys(model["chosen"]))
    handed = f"The method handed over is {chosen[0]}"
    handed += f" (other repeats chose {', '.join(chosen[1:])})" * (len(chosen) > 1)
    if name is None:
        text = f"Nothing was held out, so no test says how well the model does. {handed}."
        for side in ("seen", "unseen"):
            if (score := model.get(f"validation_{side}")) is not None:
                text += f" In cross-validation it got {score:.1%} of {side} combinations right."
        return text
    best, (low, high) = metrics[name], interval_of(metrics[name], "model_lead") or (-1, 1)
    rival = f"the best baseline, {name} ({best['unseen']:.1%})"
    score = (
        f"gets {model['unseen']:.1%} of unseen combinations right "
        f"(95% interval {span(interval_of(model, 'unseen'))})"
    )
    by_rows, points = best["model_lead_row_interval"], percent(abs(best["model_lead"]))
    by_seeds = best["model_lead_interval"] or by_rows
    if chosen == [name]:
        text = f"The best baseline, {name}, won: it {score}."
    elif len(model["chosen"]) == 2 and by_seeds[0] < 0 < by_seeds[1]:
        side = "more" if best["model_lead"] > 0 else "less"
        text = f"Two repeats are too few to tell: the model {score}, "
        text += f"{points} points {side} than {rival}."
    elif low > 0:
        text = f"The model {score}, {points} points more than {rival}."
    elif high < 0:
        text = f"The method does not beat {rival}: the model {score}, {points} points less."
    else:
        is_scant = by_rows[0] <= 0 <= by_rows[1] and by_rows[1] - by_rows[0] > _WIDEST_USEFUL
        opening = "Too few rows to tell" if is_scant else "No detectable benefit"
        relation = "does not beat" if best["model_lead"] <= 0 else "is not clearly ahead of"
        text = f"{opening}: the model {relation} {rival}, and {score}."
    if model["seen"] is not None:
        text += f" On seen combinations it gets {model['seen']:.1%}."
    text += f" {handed}." * (chosen != [name])
    if "ceiling" in metrics and metrics["ceiling"]["unseen"] > model["unseen"]:
        ceiling = metrics["ceiling"]["unseen"]
        text += f" The ceiling, a plain network that has seen them all, gets {ceiling:.1%}."
    return text


def percent(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{100 * value:{sign}z.1f}"


def span(bounds: list[float] | None, sign: str = "") -> str:
    return " to ".join(percent(bound, sign) for bound in bounds or [])


def result_table(metrics: Metrics) -> list[tuple[str, ...]]:
    is_untested = metrics["model"]["unseen"] is None
    rows = [
        (
            method + " (read test inputs)" * scores.get("read_test_inputs", False),
            percent(scores["unseen"]),
            span(interval_of(scores, "unseen")),
            percent(scores["seen"]),
            percent(scores.get("model_lead"), "+"),
            span(interval_of(scores, "model_lead"), "+"),
            *(
                f"{scores[key]:.2g}" if key in scores else ""
                for key in ("unseen_error", "seen_error")
            ),
            *(
                percent(scores.get(f"validation_{side}")) * is_untested
                for side in ("unseen", "seen")
            ),
        )
        for method, scores in metrics.items()
    ]
    return _without_empty_columns(
        [(*HEADER, *HEADER_OF_ERRORS, "validation: unseen %", "seen %"), *rows]
    )


def factor_table(metrics: Metrics) -> list[tuple[str, ...]]:
    """Each factor on its own, as unseen / seen, and the transfer error rate."""
    factors = list(metrics["model"]["unseen_by_factor"])

    def both(scores: dict[str, Any], factor: str) -> str:
        values = (scores[f"{side}_by_factor"][factor] for side in ("unseen", "seen"))
        return " / ".join(percent(value) or "–" for value in values)

    rows = [
        (method, *(both(own, factor) for factor in factors), percent(own["transfer_error_rate"]))
        for method, own in metrics.items()
    ]
    return _without_empty_columns([("method", *factors, "transfer error %"), *rows])


def _without_empty_columns(rows: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    return list(
        zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True)
    )
