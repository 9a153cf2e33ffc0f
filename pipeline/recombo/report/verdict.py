"""Formats the saved metrics and hyperparameter search results as tables and sentences."""

from collections.abc import Callable
from typing import Any, Literal

from recombo.report.metrics import (
    LEADS,
    ORDINARY_METHODS,
    Metrics,
    best_rival,
    combined_interval,
    main_score,
    ordinary_method,
    wilson_interval,
)

# Rows of text cells. The first row is the header.
Table = list[tuple[str, ...]]
MethodMetrics = dict[str, Any]
Standing = Literal["better", "worse", "unclear", "few rows"]

# A test that cannot place the lead within an interval of this width has too few rows.
_MAX_USEFUL_WIDTH = 0.2
# Below this R², the model explains too little to be of use.
_USEFUL_R2 = 0.1
_HEADLINES: dict[Standing, str] = {
    "better": "Better than ordinary practice",
    "worse": "Worse than ordinary practice",
    "unclear": "No clear difference from ordinary practice",
    "few rows": "Too few independent test rows to compare with ordinary practice",
}
_GAIN_TITLES = {"area": "in area", "unseen": "on unseen", "r2": "in R²"}
_TRANSFER_SUBJECTS = {
    "new_session": "a session that it was not trained on",
    "new_level": "levels of a known or nuisance factor that it was not trained on",
}

SearchSummary = dict[str, Any]


def percent(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{100 * value:{sign}z.1f}"


def _decimal(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign}z.3f}"


def _significant(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def _with_interval(scores: MethodMetrics, key: str, show: Callable[..., str], sign: str) -> str:
    bounds = " to ".join(show(bound, sign) for bound in combined_interval(scores, key) or ())
    return show(scores.get(key), sign) + (f" ({bounds})" if bounds else "")


def _main_cells(scores: MethodMetrics, key: str | None) -> dict[str, str]:
    """A method's main scores, by column. `key` is the study's `main_score`."""
    if key not in LEADS:
        return {
            "validation: unseen %": percent(scores.get("validation_unseen")),
            "validation: seen %": percent(scores.get("validation_seen")),
            "validation R²": _decimal(scores.get("validation_r2")),
        }
    gain = _with_interval(scores, LEADS[key], _decimal if key == "r2" else percent, "+")
    return {
        **{f"{name} %": percent(scores.get(name)) for name in ("unseen", "seen", "area")},
        "R²": _decimal(scores.get("r2")),
        "RMSE": _significant(scores.get("rmse")),
        f"model's gain {_GAIN_TITLES[key]} (95% interval)": (
            "is the model" if scores.get("is_model") else gain
        ),
    }


def _table(rows: dict[str, dict[str, str]], corner: str = "method") -> Table:
    """A table of the cells, which are given by row and then by column, without empty columns."""
    titles = dict.fromkeys(title for cells in rows.values() for title in cells)
    shown = [title for title in titles if any(cells.get(title) for cells in rows.values())]
    body = [(name, *(cells.get(title, "") for title in shown)) for name, cells in rows.items()]
    return [(corner, *shown), *body]


def compared_methods(metrics: Metrics) -> dict[str, str]:
    """The model, ordinary practice and the strongest rival, each with its title."""
    titles = {"model": "the model"}
    ordinary, rival = ordinary_method(metrics), best_rival(metrics)
    if ordinary:
        titles[ordinary] = f"ordinary practice: {ordinary}"
    if rival == ordinary and rival:
        titles[rival] = f"ordinary practice, and strongest rival: {rival}"
    elif rival:
        titles[rival] = f"strongest rival: {rival}"
    return titles


def opening_table(metrics: Metrics) -> Table:
    """The main scores of the `compared_methods`. Empty if the study has no score."""
    key, titles = main_score(metrics), compared_methods(metrics)
    return _table({titles[name]: _main_cells(metrics[name], key) for name in titles}) if key else []


def result_table(metrics: Metrics, outcome: str | None = None) -> Table:
    """A row for each method, for the whole study or for one of its outcomes."""
    rows, key = {}, main_score(metrics)
    for method, all_scores in metrics.items():
        scores = all_scores["outcomes"][outcome] if outcome else all_scores
        title = f"{method} (read test inputs)" if scores.get("read_test_inputs") else method
        rows[title] = _main_cells(scores, key) | {
            "unseen error": _significant(scores.get("unseen_error")),
            "seen error": _significant(scores.get("seen_error")),
            "MAE": _significant(scores.get("mae")),
            "rank correlation": _decimal(scores.get("spearman")),
            "validation R²": _decimal(scores.get("validation_r2")),
            "on new levels": _decimal(scores.get("validation_new_level_r2")),
        }
    return _table(rows)


def repeat_table(metrics: Metrics, seed: int) -> Table:
    """Each repeat's selected method, and the main test score of the `compared_methods`."""
    key, rows = main_score(metrics), {}
    show = _decimal if key == "r2" else percent
    for repeat, chosen in enumerate(metrics["model"]["chosen"]):
        rows[str(seed + repeat)] = {"selected": chosen} | {
            f"{name}: {key}": show(metrics[name].get(f"{key}_by_repeat", {}).get(str(repeat)))
            for name in compared_methods(metrics)
        }
    return _table(rows, "seed")


def world_table(metrics: Metrics) -> Table:
    """Each method's scores in the closed and the open world. Empty if the two are the same."""
    if metrics["model"].get("closed_world") == metrics["model"].get("open_world"):
        return []
    rows = {
        method: {
            f"{world}: {key.replace('_', ' ')}": percent(value)
            for world in ("closed", "open")
            for key, value in scores[f"{world}_world"].items()
        }
        for method, scores in metrics.items()
    }
    return _table(rows)


def detail_table(metrics: Metrics) -> Table:
    """Each method's accuracy by combination and by factor, and the kinds of its errors."""
    rows = {}
    for method, scores in metrics.items():
        cells = rows[method] = {
            "unseen % (95% interval)": _with_interval(scores, "unseen", percent, ""),
            "mean over combinations %": percent(scores["unseen_by_combination"]),
            "worst combination %": percent(scores["worst_combination"]),
            "transfer error %": percent(scores["transfer_error_rate"]),
        }
        for factor, error in scores.get("mean_error", {}).items():
            cells[f"{factor}: levels off"] = "" if error is None else f"{error:.2f}"
    return _table(rows)


def factor_table(metrics: Metrics) -> Table:
    """Each method's unseen and seen accuracy on each factor alone."""
    rows = {
        method: {
            factor: f"{percent(unseen) or '–'} / {percent(scores['seen_by_factor'][factor]) or '–'}"
            for factor, unseen in scores["unseen_by_factor"].items()
        }
        for method, scores in metrics.items()
    }
    return _table(rows)


def verdict(metrics: Metrics) -> list[str]:
    """The paragraphs of the verdict. The first is its headline."""
    model = metrics["model"]
    if main_score(metrics) in LEADS:
        paragraphs = [_headline(metrics), _test_results(metrics), _evidence(model)]
    elif model["unseen_rows"]:
        paragraphs = [["The outcome does not vary among the test rows, so there is no test score."]]
    else:
        paragraphs = [["Nothing was held out, so there is no test score."]]
    paragraphs.append([_selected(model), *_validation_results(model), *_assumptions(model)])
    if "expected" in model.get("holes", {}):
        paragraphs.append(_holes(model["holes"]))
    return [" ".join(sentences) for sentences in paragraphs]


def _compare(other: MethodMetrics, key: str) -> Standing:
    """How the model stands against another method in the score `key`.

    A lead must exceed the sampling error of the test rows, and have the same sign in every repeat.
    """
    if not (bounds := other.get(f"{LEADS[key]}_row_interval")):
        return "few rows"
    values = [*bounds, *other[f"{LEADS[key]}_by_repeat"].values()]
    if min(values) > 0:
        return "better"
    if max(values) < 0:
        return "worse"
    low, high = bounds
    return "few rows" if low <= 0 <= high and high - low > _MAX_USEFUL_WIDTH else "unclear"


def _against_ordinary(ordinary: MethodMetrics, key: str) -> list[str]:
    if ordinary.get("is_model"):
        return ["Validation found nothing better than ordinary practice."]
    standing = _compare(ordinary, key)
    by_kind = {kind: _compare(ordinary, kind) for kind in ("unseen", "seen") if key != "r2"}
    exceptions = [
        f"{found} on {kind} combinations"
        for kind, found in by_kind.items()
        if found in ("better", "worse") and found != standing
    ]
    headline = _HEADLINES["unclear" if standing == "few rows" and exceptions else standing]
    sentence = f"{headline} {'overall' if key == 'area' else 'on unseen combinations'}"
    sentences = [f"{sentence}, but {' and '.join(exceptions)}." if exceptions else f"{sentence}."]
    low, high = combined_interval(ordinary, LEADS[key]) or (0, 0)
    if standing in ("better", "worse") and low < 0 < high:
        sentences.append("Every repeat agrees on that, but the margin varies widely between them.")
    return sentences


def _headline(metrics: Metrics) -> list[str]:
    model, key = metrics["model"], main_score(metrics)
    ordinary, rival = ordinary_method(metrics), best_rival(metrics)
    assert key and ordinary
    sentences = _against_ordinary(metrics[ordinary], key)
    if rival and rival != ordinary and _compare(metrics[rival], key) == "worse":
        sentences.append("The strongest rival does better than the model.")
    if key == "r2" and model[key] < _USEFUL_R2:
        sentences.append("The model explains too little to be of use.")
    found = model.get("combinations")
    at_most = wilson_interval(found["worst_accuracy"], found["worst_rows"])[1] if found else 1
    if found and at_most < model["unseen"] / 2:
        sentences.append("The model fails on at least one held-out combination.")
    return sentences


def _test_results(metrics: Metrics) -> list[str]:
    model, ordinary, rival = metrics["model"], ordinary_method(metrics), best_rival(metrics)
    assert ordinary
    key, style = ("r2", "z.2f") if "r2" in model else ("unseen", ".1%")
    result = f"gets {model[key]:{style}} of the rows right"
    if names := list(model.get("outcomes", ())):
        subject = names[0] if len(names) == 1 else f"{len(names)} outcomes, on average,"
        result = f"predicts {subject} with an R² of {model[key]:{style}}"
    sentences = [f"On combinations that were held out of training, the model {result}."]
    titles = {rival: f"The strongest rival, {rival},"} if rival and rival != ordinary else {}
    for name, title in ({ordinary: ORDINARY_METHODS[ordinary].capitalize()} | titles).items():
        if not metrics[name].get("is_model"):
            sentences.append(f"{title} gets {metrics[name][key]:{style}}.")
    if "unseen_chance" in model:
        sentences.append(
            f"Guessing among the unseen ones gets {100 * model['unseen_chance']:.3g}%."
        )
    if "ceiling" in metrics and metrics["ceiling"]["unseen"] > model["unseen"]:
        sentences.append(
            "An ordinary network that was also trained on the held-out combinations gets "
            f"{metrics['ceiling']['unseen']:.1%}."
        )
    if "coverage" in model:
        sentences.append(f"The 90% intervals held {model['coverage']:.0%} of the measurements.")
    return sentences


def _evidence(model: MethodMetrics) -> list[str]:
    """How evenly the model does over the combinations, and how much data its scores rest on."""
    sentences, repeats = [], len(model["chosen"])
    if (found := model.get("combinations")) and found["count"] > 1:
        sentences.append(
            f"The mean over the {found['count']:,} held-out combinations is "
            f"{model['unseen_by_combination']:.1%}. The worst{' of any repeat' * (repeats > 1)}, "
            f"{found['worst']}, gets {found['worst_accuracy']:.1%} of "
            f"{_count(found['worst_rows'], 'row')} right."
        )
        if 3 * (count := found["count_for_most_rows"]) <= found["count"]:
            sentences.append(f"Most of the rows are of only {count:,} of the combinations.")
    rows, units = model["unseen_rows"], model["unseen_units"]
    evidence = _count(rows, "independent row")
    if units < rows:
        evidence = f"{rows:,.0f} rows, in {_count(units, 'independent group')}"
    splits = "from one split" if repeats == 1 else f"in each of {repeats} repeats"
    return [*sentences, f"The scores on unseen combinations rest on {evidence}, {splits}."]


def _selected(model: MethodMetrics) -> str:
    first, *others = dict.fromkeys(model["chosen"])
    count = len(model["members"])
    name = f"an ensemble of {count} methods ({first})" if "joined" in first and count > 1 else first
    if others:
        return f"The selected model is {name}. Other repeats selected {', '.join(others)}."
    return f"The selected model is {name}."


def _validation_results(model: MethodMetrics) -> list[str]:
    """The validation scores. They selected the model, so no rival is compared with them."""
    results = [
        f"{model[key]:.1%} on {kind} combinations"
        for kind in ("unseen", "seen")
        if model.get(key := f"validation_{kind}") is not None
    ]
    results += [
        f"{model[key]:.1%} on {subject}"
        for key, subject in _TRANSFER_SUBJECTS.items()
        if key in model
    ]
    if model.get("validation_r2") is not None:
        results.append(f"an R² of {model['validation_r2']:z.2f}")
    if (r2 := model.get("validation_new_level_r2")) is not None:
        results.append(f"{r2:z.2f} for levels that were never measured")
    return [f"In validation it got {', and '.join(results)}."] if results else []


def _assumptions(model: MethodMetrics) -> list[str]:
    if "outcomes" in model:
        return ["These figures assume that new combinations are like the measured ones."]
    sentences = ["These figures assume that new rows are recorded as the training rows were."]
    if "unseen_share" in model and model["unseen_rows"]:
        sentences.append(
            "In the test, the model expected half of them to be of unseen combinations. In use, it "
            "estimates that share from each batch, unless predict.unseen_share gives it."
        )
    if model.get("told_possible"):
        sentences.append("Every method was told which combinations can occur.")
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


def _shown(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def trial_table(search: SearchSummary, limit: int) -> list[list[str]]:
    """The start, the winner, and the other trials that came furthest and scored best."""
    keys = list(search["values"])
    ranked = sorted(
        search["trials"],
        key=lambda t: (t["is_winner"], not t["trial"], t["rungs"], t["score"] or 0),
        reverse=True,
    )
    rows = [["trial", *keys, "steps", "validation %"]]
    for trial in ranked[:limit]:
        notes = ["start"] * (not trial["trial"]) + ["chosen"] * trial["is_winner"]
        notes += [trial["outcome"]] * (trial["outcome"] != "finished")
        name, values = ", ".join([str(trial["trial"]), *notes]), [_shown(trial[k]) for k in keys]
        rows.append([name, *values, str(trial["steps"] or ""), percent(trial["score"])])
    return rows


def effect_table(search: SearchSummary) -> list[list[str]]:
    rows = [["setting", "importance %", "better", "effect, points", "noise, points"]]
    for e in search["effects"]:
        effect, noise = percent(e["effect"]), f"±{percent(e['noise'])}"
        rows.append([e["setting"], f"{100 * e['importance']:.0f}", e["better"], effect, noise])
    return rows


def tuning_verdict(search: SearchSummary) -> str:
    """Says what was chosen, and on what evidence."""
    start, *others = search["trials"]
    finished = [trial for trial in others if trial["outcome"] == "finished"]
    if not finished:
        return "The starting values stay, since no other trial finished."
    best = max(finished, key=lambda trial: (trial["is_winner"], trial["score"]))
    if start["outcome"] == "diverged":
        return f"Trial {best['trial']} replaces the starting values, which diverged."
    lead = best["score"] - start["score"]
    evidence = f"{percent(abs(lead))} points, where chance could give {percent(best['noise'])}."
    if best["is_winner"]:
        return f"Trial {best['trial']} replaces the starting values. It leads them by {evidence}"
    relation = "leads" if lead >= 0 else "trails"
    return f"The starting values stay. The best other trial {relation} them by {evidence}"
