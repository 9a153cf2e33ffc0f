"""A hyperparameter search in words and tables, from its entry in tune/choices.json."""

from typing import Any

from recombo.report.verdict import percent

SearchSummary = dict[str, Any]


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
