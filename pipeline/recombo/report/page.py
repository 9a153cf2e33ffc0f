"""Fills the template of report.html."""

from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from recombo.core.files import read_json
from recombo.core.params import dump_yaml
from recombo.data.schema import TESTS
from recombo.evaluation.predictions import Predictions
from recombo.evaluation.scoring import Tests
from recombo.experiment.study import Study
from recombo.models.plugins import importable_from
from recombo.models.slot_model import SlotModel
from recombo.report import breakdown, charts, claims, pictures, provenance
from recombo.report.verdict import RIVALS, Metrics, factor_table, percent, result_table, verdict
from recombo.search.objective import SearchSpec
from recombo.serving.bundle import Bundle, load_bundle

_MEASURES = {"labels": "accuracy", "sequence": "exact match"}


def render_report(
    study: Study,
    metrics: Metrics,
    tests: Tests,
    predictions: Predictions,
    steps: Predictions,
    tracked_run: str | None,
) -> str:
    settings, facts = study.settings, study.splits.facts()
    bundle = load_bundle(study.outputs / "model")
    choices = read_json(study.outputs / "tune/choices.json")
    searches = [own["model"] for own in read_json(study.outputs / "infer/searches.json")]
    measure = _MEASURES.get(settings.target, "variance explained")
    with importable_from(study.plugin_folders):
        trials = claims.measured_trials(study, choices[0]["trials"])
        details = _details(study, bundle, tests, predictions)
    if steps:
        curve = searches[0]["curve"]
        details["effects"] = breakdown.search_effects(tests, predictions, steps)
        details["steps_chart"] = charts.steps_chart(curve, measure) if len(curve) > 1 else None
        details["cost"] = read_json(study.outputs / "infer/cost.json")
    environment = Environment(
        loader=PackageLoader("recombo.report", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["percent"] = percent
    return environment.get_template("report.html.jinja").render(
        title=settings.data.task or " × ".join(bundle.schema.factors) or "sequence pairs",
        target=settings.target,
        kind=bundle.schema.input.kind,
        measure=measure,
        verdict=verdict(metrics),
        results=result_table(metrics),
        by_factor=factor_table(metrics),
        metrics=metrics,
        compared=[name for name in ("model", *RIVALS[:2]) if name in metrics],
        seed=settings.seed,
        choices=choices,
        searches=[SearchSpec(**search["chosen"]) for search in searches],
        trials=trials,
        tuning_chart=charts.tuning_chart(trials) if len(trials) > 1 else None,
        facts=facts,
        command=provenance.repeating_command(study),
        versions=provenance.versions(),
        tracked_run=tracked_run,
        settings=dump_yaml(study.shown_params()),
        **details,
    )


def _details(
    study: Study, bundle: Bundle, tests: Tests, predictions: Predictions
) -> dict[str, Any]:
    model, facts = bundle.model(), study.splits.facts()[0]
    unseen = study.splits.read(0, ["test_unseen"])
    if not isinstance(model, SlotModel):
        return {
            "sequences": breakdown.sequences(facts["new_pairs"], tests, predictions),
            "maps": pictures.attention_maps(bundle, model, unseen),
        }
    shares = claims.information_of(bundle, study.splits.read(0, TESTS))
    familiar = study.splits.read(0, ["test_seen" if len(tests[0, "test_seen"]) > 1 else "train"])
    return {
        "combinations": breakdown.by_combination(facts["cells"], tests, predictions),
        "factors": list(bundle.schema.factors)[: claims.MOST_FACTORS],
        "information": [[None if np.isnan(v) else v for v in row] for row in shares.tolist()],
        "fits": claims.measured_fits(study),
        "examples": pictures.reconstructions(bundle, model, unseen),
        "swaps": pictures.slot_swaps(bundle, model, familiar.at_most(500)),
    }
