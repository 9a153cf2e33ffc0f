"""Makes the tables of the README and of docs/results.md from docs/figures.

A table follows the comment `<!-- table: NAME -->`, where NAME is a key of `TABLES`.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/results.md")
# A table's rows, each with its cells by heading.
Rows = list[dict[str, str]]

SUITE = {
    "pacs": "photos and drawings",
    "set-cards": "photos of cards",
    "spoken": "spoken digits",
    "ravdess": "emotional speech",
    "gas-drift": "gas sensors",
    "activities": "body sensors",
    "kang": "single cells",
    "cebab": "restaurant reviews",
}
TASKS = (
    *("default", "default-paper", "mnist", "mnist-paper", "colored", "colored-unlabelled"),
    *("mnist-colored", "mnist-colored-unlabelled", "words"),
    *("scan-jump", "scan-turn-left", "scan-around-right", "scan-simple", "scan-length"),
)
IN_USE = (
    "validation minus test accuracy",
    "holes: the 90% interval holds",
    "holes: error of the estimate",
    "gain of `auto`, if 2% of 500 rows are unseen",
    "90% prediction sets hold unseen rows",
    "false drift warnings",
    "novelty: AUROC against foreign inputs",
    "accuracy with 50% of the cells empty",
    "accuracy with 50% of the cells mean-filled",
    "adapting to all the test rows: gain on unseen",
    "adapting to a narrow batch: gain",
    "new session: `logistic`",
    "new session: `model`",
    "new session: adapted",
    "new subjects: `logistic`",
    "new subjects: `model`",
    "new subjects: adapted",
)
IMAGINING = (
    "change explained by `imagine`",
    "change explained by adding the effects",
    "genes that `effect` calls with the right sign",
    "`effect`'s 95% interval holds",
)


@cache
def read(name: str) -> pd.DataFrame:
    return pd.read_csv(ROOT / f"docs/figures/{name}.csv", dtype={"run": str, "commit": str})


def runs(sets: str | Iterable[str], method: str) -> pd.DataFrame:
    table = read("studies")
    is_listed = table.set.isin([sets] if isinstance(sets, str) else list(sets))
    return table[is_listed & (table.method == method)]


def mean(values: pd.Series, digits: int = 1) -> str:
    return f"{values.mean():z.{digits}f}" if values.count() else ""


def extremes(values: pd.Series, digits: int = 1) -> str:
    return f"{values.min():z.{digits}f}–{values.max():z.{digits}f}"


def strongest_rival(sets: str | Iterable[str]) -> str:
    """The rival with the largest mean area or, where there is none, unseen accuracy."""
    rivals = read("studies").query("role == 'rival'").method.unique()
    means = pd.DataFrame({name: runs(sets, name)[["area", "unseen"]].mean() for name in rivals}).T
    return means.sort_values(["area", "unseen"], ascending=False).index[0]


def headline() -> Rows:
    rows = []
    for title, sets in {
        **{title: name for name, title in SUITE.items()},
        "**mean of the eight**": SUITE,
        "glyphs in fonts": "fonts",
        "product photos": "catalogue",
        "overlapping MNIST digits": "mnist",
    }.items():
        model, ordinary = runs(sets, "model"), runs(sets, "logistic")
        rows.append(
            {"data": title}
            | {key: mean(model[key]) for key in ("unseen", "seen", "area")}
            | {f"`logistic`: {key}": mean(ordinary[key]) for key in ("unseen", "seen", "area")}
            | {"best rival: area": mean(runs(sets, strongest_rival(sets)).area)}
        )
    return rows


def real_data() -> Rows:
    rows = []
    for title, sets in {**{name: name for name in SUITE}, "mean": SUITE, "fonts": "fonts"}.items():
        model, rival = runs(sets, "model"), strongest_rival(sets)
        rows.append(
            {"set": title}
            | {key: mean(model[key]) for key in ("unseen", "seen", "area")}
            | {"its range": extremes(model.area)}
            | {f"`{name}`": mean(runs(sets, name).area) for name in ("slots", "logistic")}
            | {"strongest rival": f"{mean(runs(sets, rival).area)} `{rival}`"}
        )
    return rows


def areas(sets: dict[str, tuple[str, str]], methods: Iterable[str]) -> Rows:
    """A row for each of `sets`, which gives the set and its column of areas by title."""
    return [
        {"area": title} | {f"`{method}`": mean(runs(name, method)[key]) for method in methods}
        for title, (name, key) in sets.items()
    ]


def finetuning() -> Rows:
    names = ("cebab", "pacs", "ravdess", "spoken", "set-cards")
    sets = {name: (f"{name}-finetuned", "area") for name in names}
    return areas(sets, ("model", "finetuned", "joined_frozen", "logistic"))


def tuning() -> Rows:
    rows = []
    for name in ("default", "default-paper", "colored", "gas-drift", "activities"):
        tuned, untuned = (
            runs(f"{name}-{kind}", "model").set_index("run").unseen for kind in ("tuned", "untuned")
        )
        gains = ", ".join(f"{gain:+z.1f}" for gain in tuned - untuned)
        rows.append({"study": name, "unseen": mean(tuned), "gain, each seed": gains})
    return rows


def tasks() -> Rows:
    rows = []
    for name in TASKS:
        model, rival = runs(name, "model"), strongest_rival(name)
        rows.append(
            {"study": name, "unseen": mean(model.unseen), "its range": extremes(model.unseen)}
            | {"area": mean(model.area), "`plain`: unseen": mean(runs(name, "plain").unseen)}
            | {"strongest rival: area": mean(runs(name, rival).area)}
        )
    return rows


def outcomes() -> Rows:
    rows = []
    for name, draws in read("outcomes").groupby("set"):
        rivals = {f"`{method}`": mean(draws[method], 2) for method in ("forest", "boosting")}
        model = {"`model`": mean(draws.model, 2), "its range": extremes(draws.model, 2)}
        rows.append({"R²": name, **model, **rivals, "90% interval holds": mean(draws.coverage)})
    return rows


def measures(names: Iterable[str]) -> Rows:
    rows = []
    for name in names:
        values = read("measures").groupby("measure").value.get_group(name)
        bounds = f"{values.min():z.0f} to {values.max():z.0f}"
        rows.append({"per cent, or points": name, "mean": mean(values), "range": bounds})
    return rows


def by_set(corner: str, names: dict[str, str]) -> Rows:
    """A row for each set, and a column for each of the measures that `names` gives by heading."""
    table = read("measures")
    means = table[table.measure.isin(names.values())].groupby(["set", "measure"]).value
    return [
        {corner: name} | {title: mean(means.get_group((name, m))) for title, m in names.items()}
        for name in dict.fromkeys(name for name, _ in means.groups)
    ]


TABLES: dict[str, Callable[[], Rows]] = {
    "headline": headline,
    "real data": real_data,
    "ablations": partial(
        areas,
        {"fonts": ("fonts", "area"), "default": ("default", "area")},
        ("slots", "no_norm", "no_noise", "no_memory", "no_search", "no_h"),
    ),
    "catalogue": partial(
        areas,
        {
            "open grid": ("catalogue", "area"),
            "told what is possible": ("catalogue", "closed_area"),
            "told, a tenth of the articles untrained": ("catalogue-named", "closed_area"),
        },
        ("model", "slots", "additive", "logistic", "zero_shot"),
    ),
    "finetuning": finetuning,
    "tuning": tuning,
    "tasks": tasks,
    "ordered": partial(
        by_set,
        "unseen",
        {f"{order} order": f"{order} order: unseen" for order in ("no", "true", "shuffled")},
    ),
    "outcomes": outcomes,
    "campaigns": partial(
        by_set,
        "points below the best yield",
        {name: f"campaign: {name.lower()}" for name in ("recombo", "BayBE", "random")},
    ),
    "in use": partial(measures, IN_USE),
    "imagining": partial(measures, IMAGINING),
}


def markdown(rows: Rows) -> str:
    lines = [f"| {' | '.join(cells)} |\n" for cells in [rows[0], *(row.values() for row in rows)]]
    return "".join([lines[0], "|---" * len(rows[0]) + "|\n", *lines[1:]])


def with_tables(page: str) -> str:
    pattern = r"(<!-- table: (.+) -->\n\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda found: found[1] + markdown(TABLES[found[2]]()), page)


def main() -> None:
    for path in PAGES:
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
