"""The result in a sentence or two, and as rows of a table."""

from typing import Any

Metrics = dict[str, dict[str, Any]]
RIVALS = ("plain", "linear", "plain_seen_softmax")
HEADER = ("method", "unseen %", "95% interval", "seen %", "model's lead", "95% interval")


def verdict(metrics: Metrics) -> str:
    """Bad news comes first."""
    ours = metrics["model"]["unseen"]
    name = max((name for name in RIVALS if name in metrics), key=lambda n: metrics[n]["unseen"])
    rival = f"the best baseline, {name} ({metrics[name]['unseen']:.1%})"
    lead, interval = metrics[name]["model_lead"], metrics[name]["model_lead_interval"]
    score = f"gets {ours:.1%} of unseen combinations right"
    if lead <= 0:
        text = f"The method does not beat {rival}. The model {score}."
    elif interval and interval[0] <= 0:
        text = f"The lead over {rival}, is within the noise between repeats. The model {score}."
    else:
        text = f"The model {score}, {100 * lead:.1f} points more than {rival}."
    if "ceiling" in metrics:
        text += f" A plain network that has seen them gets {metrics['ceiling']['unseen']:.1%}."
    if interval is None:
        text += " This is one repeat; set `repeats` for an interval."
    return text


def percent(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{100 * value:{sign}z.1f}"


def result_rows(metrics: Metrics) -> list[tuple[str, ...]]:
    def span(bounds: list[float] | None, sign: str = "") -> str:
        return " to ".join(percent(bound, sign) for bound in bounds or [])

    return [
        (
            method,
            percent(scores["unseen"]),
            span(scores["unseen_interval"]),
            percent(scores["seen"]),
            percent(scores.get("model_lead"), "+"),
            span(scores.get("model_lead_interval"), "+"),
        )
        for method, scores in metrics.items()
    ]


def result_table(metrics: Metrics) -> list[tuple[str, ...]]:
    """The header and the rows, without the columns that are empty."""
    columns = zip(HEADER, *result_rows(metrics), strict=True)
    return list(zip(*(column for column in columns if any(column[1:])), strict=True))
