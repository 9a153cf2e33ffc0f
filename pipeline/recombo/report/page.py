"""Fills the template of report.html."""

from collections import defaultdict
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from recombo import __version__
from recombo.bundle import load_bundle
from recombo.config.params import dump_yaml
from recombo.data.schema import TESTS, Samples
from recombo.files import read_json
from recombo.predictions import Predictions
from recombo.report.grid import lay_out
from recombo.report.reconstructions import reconstructions
from recombo.report.verdict import Metrics, percent, result_table, verdict
from recombo.search import SearchSpec
from recombo.study import Study


def render_report(
    study: Study, metrics: Metrics, tests: dict[tuple[int, str], Samples], predictions: Predictions
) -> str:
    bundle, facts = load_bundle(study.outputs / "model"), study.splits.facts()[0]
    outcomes: dict[tuple[int, ...], list[bool]] = defaultdict(list)
    for split in TESTS:
        pairs = zip(
            tests[0, split].labels.tolist(), predictions["model", 0, split].tolist(), strict=True
        )
        for truth, found in pairs:
            outcomes[tuple(truth)].append(truth == found)
    cells: list[dict[str, Any]] = []
    for cell in facts["cells"]:
        own = outcomes[tuple(cell["levels"])]
        cells.append({**cell, "tested": len(own), "accuracy": sum(own) / len(own) if own else None})
    searches = read_json(study.outputs / "infer/searches.json")
    environment = Environment(
        loader=PackageLoader("recombo.report", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["percent"] = percent
    return environment.get_template("report.html.jinja").render(
        title=study.settings.data.task or " × ".join(bundle.schema.factors),
        verdict=verdict(metrics).replace("`", ""),
        results=result_table(metrics),
        metrics=metrics,
        seed=study.settings.seed,
        choices=read_json(study.outputs / "tune/choices.json"),
        searches=[SearchSpec(**search["model"]["chosen"]) for search in searches],
        grid=lay_out(bundle.schema, cells, most_rows=120, most_columns=40),
        examples=reconstructions(bundle, tests[0, "test_unseen"]),
        kind=bundle.schema.input.kind,
        facts=facts,
        settings=dump_yaml(study.settings.to_params()),
        version=__version__,
    )
