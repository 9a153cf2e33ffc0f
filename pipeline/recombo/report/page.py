"""Fills the template of report.html from stored results."""

import math
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from recombo.core.files import read_json
from recombo.core.params import dump_yaml
from recombo.data.pretrained.store import FeatureStore
from recombo.evaluation.headline import Metrics, best_rival
from recombo.evaluation.scoring import Tests
from recombo.experiment.study import Study
from recombo.report import breakdown, charts, provenance
from recombo.report.glossary import meaning_of
from recombo.report.imagined import imagined_section
from recombo.report.verdict import factor_table, percent, result_table, verdict


def render_report(study: Study, metrics: Metrics, tests: Tests, tracked_run: str | None) -> str:
    settings, facts, outputs = study.settings, study.splits.facts(), study.outputs
    searches = [own["model"] for own in read_json(outputs / "infer/searches.json")]
    details: dict[str, Any] = read_json(outputs / "infer/exhibits.json")
    factors, curve = tests[0]["test_unseen"].rows.schema.factors, searches[0]["curve"]
    holes = read_json(outputs / "infer/holes.json")["holes"]
    details["imagined"] = imagined_section(details)
    if factors:
        details["combinations"] = breakdown.by_combination(facts[0]["cells"], holes, tests)
        details["effects"] = breakdown.search_effects(tests)
        details["steps_chart"] = (
            charts.steps_chart(curve, details["measure"]) if curve[1:] else None
        )
    else:
        details["sequences"] = breakdown.sequences(facts[0]["new_pairs"], tests)
        for own in details["maps"]:
            own["chart"] = charts.attention_chart(
                np.array(own["attention"][0]), *own["attention"][1:]
            )
    environment = Environment(
        loader=PackageLoader("recombo.report", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["percent"] = percent
    return environment.get_template("report.html.jinja").render(
        title=settings.data.task or " × ".join(factors) or "sequence pairs",
        target=settings.target,
        verdict=verdict(metrics),
        results=result_table(metrics),
        by_factor=factor_table(metrics),
        metrics=metrics,
        meanings={method: meaning_of(method) for method in metrics},
        chance=1 / math.prod(map(len, factors.values())) if factors else None,
        factor_names=list(factors),
        holes=holes,
        final_model="deploy" if (outputs / "deploy/model.json").exists() else "model",
        decisions=read_json(outputs / "infer/choices.json"),
        views=read_json(outputs / "project/choices.json"),
        encoder=FeatureStore(outputs / "embed").description,
        compared=list(filter(None, ("model", "slots", best_rival(metrics)))),
        seed=settings.seed,
        choices=read_json(outputs / "tune/choices.json"),
        searches=searches,
        tuning_chart=charts.tuning_chart(details["trials"]) if details["trials"][1:] else None,
        facts=facts,
        command=provenance.repeating_command(study),
        versions=provenance.versions(),
        tracked_run=tracked_run,
        settings=dump_yaml(study.shown_params()),
        **details,
    )
