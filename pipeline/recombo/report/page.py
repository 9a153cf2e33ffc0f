"""Fills the templates of report.html and examples.html from stored results."""

import json
import platform
import re
import shlex
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from recombo import __version__
from recombo.core.params import dump_yaml, flatten_params, settings_from
from recombo.data.pretrained.store import FeatureStore
from recombo.data.study import Study
from recombo.report import breakdown, charts
from recombo.report.charts import compared_curves, imagined_examples, trade_off_chart
from recombo.report.metrics import Metrics
from recombo.report.scoring import Tests
from recombo.report.verdict import (
    detail_table,
    effect_table,
    factor_table,
    opening_table,
    percent,
    repeat_table,
    result_table,
    trial_table,
    tuning_verdict,
    verdict,
    world_table,
)

_SHOWN_TRIALS = 12
_PACKAGES = ("torch", "numpy", "pyarrow", "ray", "dvc", "mlflow")
# A string that needs no JSON quotes, because it cannot be parsed as another type.
_PLAIN_STRING = re.compile(r"(?!null|true|false)[a-z/][\w./-]*")


def _render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("recombo.report", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["percent"] = percent
    return environment.get_template(template).render(values)


def render_report(study: Study, metrics: Metrics, sections: dict[str, Any]) -> str:
    """report.html. `sections` has the values of the parts that depend on the kind of study."""
    return _render(
        "report.html.jinja",
        verdict=verdict(metrics),
        opening=opening_table(metrics),
        cost=study.load("infer/cost.json"),
        results=result_table(metrics),
        metrics=metrics,
        repeats=repeat_table(metrics, study.settings.seed),
        final_model="deploy" if study.has("deploy/model.json") else "model",
        seed=study.settings.seed,
        facts=study.splits.facts(),
        command=reproduction_commands(study),
        versions=versions(),
        tracked_run=study.tracked_run,
        settings=dump_yaml(study.settings.to_params()),
        **sections,
    )


def render_examples(study: Study) -> str:
    """examples.html, the only page that shows the user's own rows."""
    exhibits = study.load("infer/exhibits.json")
    for example in exhibits.get("maps", []):
        weights, words, symbols = example["attention"]
        example["chart"] = charts.attention_chart(np.array(weights), words, symbols)
    values = exhibits | {"imagined": imagined_examples(exhibits), "target": study.settings.target}
    return _render("examples.html.jinja", title="Examples", **values)


def label_sections(study: Study, metrics: Metrics, tests: Tests) -> dict[str, Any]:
    """The values of labels.html.jinja."""
    settings, facts, outputs = study.settings, study.splits.facts(), study.outputs
    searches = [repeat["model"] for repeat in study.load("infer/searches.json")]
    decisions = study.load("infer/choices.json")
    descriptions = {
        name: method["description"]
        for decision in reversed(decisions)
        for name, method in decision["methods"].items()
    }
    factors = tests[0]["test_unseen"].rows.schema.factors
    holes = study.load("infer/holes.json")["holes"]
    details: dict[str, Any] = study.load("infer/exhibits.json")
    details.setdefault("imagined", None)
    if factors:
        curve = searches[0]["curve"]
        details["combinations"] = breakdown.by_combination(facts[0]["cells"], holes, tests)
        details["why_off"] = breakdown.why_search_is_off(searches[0])
        details["effects"] = breakdown.search_effects(tests)
        details["steps_chart"] = (
            charts.steps_chart(curve, details["measure"])
            if len(curve) > 1 and not searches[0]["chosen"]["is_exact"]
            else None
        )
    else:
        details["sequences"] = breakdown.sequences(facts[0]["new_pairs"], tests)
    curves = compared_curves(metrics, tests[0])
    return details | {
        "title": settings.data.task or " × ".join(factors) or "sequence pairs",
        "target": settings.target,
        "trade_off_chart": trade_off_chart(curves) if curves else None,
        "worlds": world_table(metrics),
        "by_combination": detail_table(metrics),
        "by_factor": factor_table(metrics),
        "descriptions": {method: descriptions[method] for method in metrics},
        "factor_names": list(factors),
        "holes": holes,
        "decisions": decisions,
        "views": study.load("project/choices.json"),
        "encoder": FeatureStore(outputs / "embed").description,
        "plans": [study.load(f"tune/networks/config-{repeat}") for repeat in study.repeats],
        "tunings": [_tuning(s) for s in study.load("tune/choices.json") if s["repeat"] == 0],
        "tuning_metric": settings.tune.metric,
        "searches": searches,
    }


def _tuning(search: dict[str, Any]) -> dict[str, Any]:
    keys = [effect["setting"] for effect in search["effects"]]
    return {
        "title": "Fine-tuning" if search["search"] == "finetune" else "g, h and f",
        "verdict": tuning_verdict(search),
        "trials": trial_table(search, _SHOWN_TRIALS),
        "count": len(search["trials"]),
        "effects": effect_table(search),
        "charts": {key: charts.tuning_chart(search["trials"], key) for key in keys},
    }


def versions() -> dict[str, str]:
    """Return the versions of recombo, Python and the main dependencies that are installed."""
    installed = {"recombo": __version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            installed[name] = version(name)
    return installed


def reproduction_commands(study: Study) -> str:
    """Return the shell commands that reproduce the study when run in its folder.

    Cluster and tracking settings are omitted, because they do not affect the results.
    """
    defaults = flatten_params(settings_from({}).to_params())
    init_command = ["recombo init again"]
    for key, value in flatten_params(study.settings.to_params()).items():
        if value != defaults[key] and not key.startswith(("cluster.", "tracking.")):
            is_plain = isinstance(value, str) and _PLAIN_STRING.fullmatch(value)
            text = value if is_plain else json.dumps(value)
            init_command.append("-S " + shlex.quote(f"{key}={text}"))
    commands = [" \\\n    ".join(init_command)]
    plugins = [path.name for path in study.plugin_sources() if path.parent == study.folder]
    if plugins:
        commands.append(f"cp -r {shlex.join(plugins)} again")
    return "\n".join([*commands, "cd again && recombo run"])
