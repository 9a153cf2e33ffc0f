"""A study's scores as rows of text, for the terminal and the report."""

from recombo.evaluation.headline import Metrics, combined_interval

Table = list[tuple[str, ...]]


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
    """Per-factor accuracy, and the share of errors on unseen rows that name a seen combination."""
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
