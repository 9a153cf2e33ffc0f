"""A study's result as tables, and in words: against ordinary practice, then the best rival."""

from typing import Any, Literal

from recombo.report.metrics import (
    ORDINARY_METHODS,
    Metrics,
    best_rival,
    combined_interval,
    ordinary_method,
)

# Rows of text cells. The first row is the header.
Table = list[tuple[str, ...]]
MethodMetrics = dict[str, Any]
Standing = Literal["ahead", "behind", "unclear", "few rows", "few repeats"]

# A test that cannot place the lead within an interval of this width has too few rows.
_MAX_USEFUL_WIDTH = 0.2
# The headline mentions a difference in seen accuracy only if it is at least this large.
_NOTABLE_DIFFERENCE = 0.01
_HEADLINES: dict[Standing, str] = {
    "ahead": "Better than ordinary practice on unseen combinations",
    "behind": "Worse than ordinary practice on unseen combinations",
    "unclear": "No clear difference from ordinary practice on unseen combinations",
    "few rows": "Too few test rows to compare with ordinary practice on unseen combinations",
    "few repeats": "Two repeats are too few to compare with ordinary practice",
}
_TRANSFER_SUBJECTS = {
    "new_session": "a session that it was not trained on",
    "new_level": "levels of a known or nuisance factor that it was not trained on",
}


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
    ordered = list(metrics["model"].get("mean_error", ()))
    rows = [("method", *factors, *(f"{f}: levels off" for f in ordered), "transfer error %")]
    for method, scores in metrics.items():
        unseen, seen = scores["unseen_by_factor"], scores["seen_by_factor"]
        cells = [f"{percent(unseen[f]) or '–'} / {percent(seen[f]) or '–'}" for f in factors]
        errors = [scores["mean_error"][factor] for factor in ordered]
        cells += ["" if error is None else f"{error:.2f}" for error in errors]
        rows.append((method, *cells, percent(scores["transfer_error_rate"])))
    return without_empty_columns(rows)


def without_empty_columns(rows: Table) -> Table:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return list(zip(*columns, strict=True))


def verdict(metrics: Metrics) -> list[str]:
    """The paragraphs of the verdict. The first is one sentence."""
    model = metrics["model"]
    if model["unseen"] is None:
        paragraphs = [
            ["Nothing was held out, so there is no test score."],
            [_selected(model), *_validation_result(metrics)],
        ]
    else:
        paragraphs = [
            [_headline(metrics)],
            _against_ordinary(metrics),
            [_selected(model), *_against_rival(metrics)],
        ]
    paragraphs += [_assumptions(model), _holes(model["holes"]) if "holes" in model else []]
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def _compare(model: MethodMetrics, other: MethodMetrics) -> Standing:
    """Compares the model with another method on unseen rows, using the 95% intervals."""
    over_rows = other["model_lead_row_interval"]
    over_seeds = other["model_lead_interval"] or over_rows
    if len(model["chosen"]) == 2 and over_seeds[0] < 0 < over_seeds[1]:
        return "few repeats"
    low, high = combined_interval(other, "model_lead") or (-1, 1)
    if low > 0:
        return "ahead"
    if high < 0:
        return "behind"
    is_wide = over_rows[0] <= 0 <= over_rows[1] and over_rows[1] - over_rows[0] > _MAX_USEFUL_WIDTH
    return "few rows" if is_wide else "unclear"


def _headline(metrics: Metrics) -> str:
    model, ordinary = metrics["model"], metrics[ordinary_method(metrics)]
    comparison = _compare(model, ordinary)
    headline = _HEADLINES[comparison]
    if comparison in ("ahead", "behind", "unclear") and model["seen"] is not None:
        lead = model["seen"] - ordinary["seen"]
        if lead <= -_NOTABLE_DIFFERENCE:
            headline += f", {'but' if comparison == 'ahead' else 'and'} worse on seen ones"
        elif lead >= _NOTABLE_DIFFERENCE and comparison == "behind":
            headline += ", but better on seen ones"
    return f"{headline}."


def _against_ordinary(metrics: Metrics) -> list[str]:
    name = ordinary_method(metrics)
    model, ordinary = metrics["model"], metrics[name]
    sentences = [
        f"On unseen combinations, which were held out of training, the model gets "
        f"{model['unseen']:.1%} of the rows right and {ORDINARY_METHODS[name]} gets "
        f"{ordinary['unseen']:.1%}: {_difference(ordinary['model_lead'])} "
        f"(95% interval {span(combined_interval(ordinary, 'model_lead'), '+')})."
    ]
    if model["seen"] is not None:
        sentences.append(
            f"On seen combinations they get {model['seen']:.1%} and {ordinary['seen']:.1%}: "
            f"{_difference(model['seen'] - ordinary['seen'])}."
        )
    if model["area"] is not None and ordinary["area"] is not None:
        sentences.append(
            "Their areas under the seen-unseen curve, which covers every trade-off between the "
            f"two, are {percent(model['area'])} and {percent(ordinary['area'])}."
        )
    for other, title in ORDINARY_METHODS.items():
        if other != name and other in metrics:
            sentences.append(f"{title.capitalize()} gets {_accuracies(metrics[other])}.")
    return sentences


def _against_rival(metrics: Metrics) -> list[str]:
    model, name, sentences = metrics["model"], best_rival(metrics), []
    assert name is not None
    if set(model["chosen"]) == {name}:
        sentences.append("No other rival does better on unseen combinations.")
    elif name == ordinary_method(metrics):
        sentences.append(f"The strongest rival is {ORDINARY_METHODS[name]}.")
    else:
        lead = metrics[name]["model_lead"]
        is_clear = _compare(model, metrics[name]) in ("ahead", "behind")
        standing = f"{percent(abs(lead))} points {'ahead of' if lead > 0 else 'behind'} it"
        if not round(lead, 3):
            standing = "level with it"
        elif not is_clear:
            standing += ", which could be chance"
        sentences += [
            f"The strongest rival, {name}, gets {_accuracies(metrics[name])}.",
            f"On unseen combinations the model is {standing}.",
        ]
    if "ceiling" in metrics and metrics["ceiling"]["unseen"] > model["unseen"]:
        sentences.append(
            "An ordinary network that was also trained on the held-out combinations gets "
            f"{metrics['ceiling']['unseen']:.1%} of them right."
        )
    return sentences


def _validation_result(metrics: Metrics) -> list[str]:
    """Cross-validation scores, with no claim of a gain, since they also selected the model."""
    titles = {"model": "In cross-validation it"} | {
        name: title.capitalize() for name, title in ORDINARY_METHODS.items() if name in metrics
    }
    results = {title: _accuracies(metrics[name], "validation_") for name, title in titles.items()}
    return [f"{title} gets {result}." for title, result in results.items() if result]


def _accuracies(scores: MethodMetrics, prefix: str = "") -> str:
    parts = [
        f"{scores[prefix + kind]:.1%} on {kind}"
        for kind in ("unseen", "seen")
        if scores.get(prefix + kind) is not None
    ]
    area = scores.get(f"{prefix}area")
    ending = "" if area is None else f" (area {percent(area)})"
    return f"{' and '.join(parts)} combinations{ending}" if parts else ""


def _difference(lead: float) -> str:
    if not round(lead, 3):
        return "no difference"
    return f"a {'gain' if lead > 0 else 'loss'} of {percent(abs(lead))} points"


def _selected(model: MethodMetrics) -> str:
    first, *others = dict.fromkeys(model["chosen"])
    count = len(model["members"])
    name = f"an ensemble of {count} methods ({first})" if first.startswith("joined") else first
    if others:
        return f"The selected model is {name}. Other repeats selected {', '.join(others)}."
    return f"The selected model is {name}."


def _assumptions(model: MethodMetrics) -> list[str]:
    sentences = ["These figures assume that new rows are recorded as the training rows were."]
    if "unseen_share" in model:
        sentences.append(
            "In the test, the model expected half of them to be of unseen combinations. In use, it "
            "estimates that share from each batch, unless predict.unseen_share gives it."
        )
    if model.get("told_possible"):
        sentences.append("Every method was told which combinations can occur.")
    for key, subject in _TRANSFER_SUBJECTS.items():
        if key in model:
            sentences.append(f"In cross-validation it got {model[key]:.1%} right on {subject}.")
    return sentences


def _holes(holes: dict[str, Any]) -> list[str]:
    kind = "possible combinations" if holes.get("prior") == "possible" else "combinations"
    sentences = [f"Your data lacks {holes['count']:,} of the {kind}."]
    if holes["unreachable"]:
        sentences.append(
            f"No model can predict {holes['unreachable']:,} of them, because no chain of "
            "combinations in the data links their levels."
        )
    if holes["expected"] is None:
        sentences.append("Too few combinations can be left out to estimate any accuracy on them.")
    else:
        which = "the others" if holes["unreachable"] else "them"
        if holes.get("prior") == "learnt":
            which = f"those of {which} that occur"
        sentences.append(
            f"Judged by cross-validation, the model should get {holes['expected']:.0%} of "
            f"{which} right "
            f"(90% interval {100 * holes['low']:.0f} to {100 * holes['high']:.0f})."
        )
    return sentences
