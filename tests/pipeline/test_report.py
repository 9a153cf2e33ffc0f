"""report.html: what it says, and that a browser can lay it out."""

import base64
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import recombo
from recombo.report import page as report_page
from recombo.report.breakdown import why_search_is_off
from recombo.report.charts import trade_off_chart, tuning_chart
from recombo.report.metrics import ordinary_method
from recombo.training.config import SearchSpec
from recombo.training.search import StoppingRule
from recombo.training.search_tuning import SearchChoice
from support import QUICK, additive_samples, command, study_in

# On a phone the later tables may scroll, but not the page or the two tables of scores.
MEASURE = """<iframe width="375" srcdoc="<!doctype html>"></iframe><script>
const cut = (page, boxes) => [page.documentElement, ...page.querySelectorAll(boxes)]
  .filter(box => box.scrollWidth > box.clientWidth + 1).length;
addEventListener("load", () => {
  const phone = document.querySelector("iframe").contentDocument;
  phone.documentElement.innerHTML = document.documentElement.innerHTML;
  phone.querySelector("iframe").remove();
  const count = cut(document, ".wide") + cut(phone, ".verdict .wide, .scores .wide");
  const broken = [...document.images].filter(image => !image.naturalWidth).length;
  document.title = `cut ${count}, broken ${broken}`;
});
</script></body>"""


def page_of(folder):
    return (folder / "outputs/report.html").read_text()


def test_the_report_opens_with_its_verdict_and_agrees_with_the_outputs(table_study):
    page, outputs = page_of(table_study), table_study / "outputs"
    metrics = json.loads((outputs / "metrics.json").read_text())
    assert f"{metrics['model']['unseen']:.1%}" in re.findall(r"<p.*?</p>", page, re.S)[1]
    assert "expected half of them to be of unseen" in page and "Unseen against seen" in page
    assert re.findall(r"<h2>(.*?)</h2>", page) == [
        *("Methods", "Combinations", "Imagined beside real", "How the model was chosen"),
        *("Inside g, h and f", "Latent search", "Tuning"),
        *("What the slots hold", "Provenance"),
    ]
    assert page.count('class="held"') == 4
    assert study_in(table_study).splits.facts()[0]["hashes"]["train"] in page
    opening = page[: page.index("<h2>")]
    assert "gain in area (95% interval)" in opening and "mean over the 4 held-out" in opening
    size, time = re.findall(r"model has ([\d.]+) MB, and took (\d+) ms", opening)[0]
    stored = sum(path.stat().st_size for path in (outputs / "model").iterdir())
    assert float(size) == pytest.approx(stored / 1e6, rel=0.05) and int(time) > 0


def test_without_a_refit_the_report_names_only_the_tested_model(tmp_path):
    rows = additive_samples((4, 4))
    rows = rows.take((rows.labels != 0).any(1))
    settings = QUICK | {"tune.trials": 0, "train.refit": False, "repeats": 2}
    metrics = recombo.run(tmp_path, settings, X=rows.inputs, y=rows.labels)
    page = page_of(tmp_path).partition("<h2>Provenance")[0]
    assert "lacks 1 of the" in page and "recombo predict outputs/model " in page
    assert not re.search("deploy|refit|all (the|your) (rows|data)", page)
    for seed, area in metrics["model"]["area_by_repeat"].items():
        assert re.search(rf"<th>{seed}</th><td>\w+</td><td>{100 * area:.1f}</td>", page)


def test_a_factor_may_have_the_name_of_another_column_of_predictions(tmp_path):
    rows = additive_samples()
    labels = pd.DataFrame(rows.labels, columns=["method", "confidence"])
    metrics = recombo.run(tmp_path, QUICK | {"tune.trials": 0}, X=rows.inputs, y=labels)
    tested = pd.read_parquet(tmp_path / "outputs/method_predictions.parquet")
    assert set(tested.method) == set(metrics)
    unseen = tested.query("method == 'model' and split == 'test_unseen'")
    for factor in labels:
        accuracy = (unseen[f"{factor}_level"] == unseen[f"{factor}_pred"]).mean()
        assert accuracy == pytest.approx(metrics["model"]["unseen_by_factor"][factor])
    assert unseen.confidence.between(0, 1).all()


@pytest.mark.parametrize("share", [0.5, 0.02])
def test_the_curves_have_the_reported_areas_and_pass_through_the_reported_points(
    tmp_path, monkeypatch, share
):
    samples, drawn = additive_samples((5, 4), noise=3), []
    monkeypatch.setattr(
        report_page, "trade_off_chart", lambda c: drawn.extend(c) or trade_off_chart(c)
    )
    settings = QUICK | {"tune.trials": 0, "predict.unseen_share": share}
    metrics = recombo.run(tmp_path, settings, X=samples.inputs, y=samples.labels)
    assert metrics["model"]["unseen_share"] == 0.5 and 0.05 < metrics["model"]["area"] < 0.95
    for curve, method in zip(drawn, ("model", ordinary_method(metrics)), strict=False):
        seen, unseen = (100 * metrics[method][kind] for kind in ("seen", "unseen"))
        assert curve.point == pytest.approx((seen, unseen))
        area = np.diff(curve.seen) @ curve.unseen[1:] / 1e4
        assert area == pytest.approx(metrics[method]["area"], abs=1e-3)
        at = np.flatnonzero(np.isclose(curve.seen, seen))[0]
        assert curve.unseen[at + 1] - 1e-6 <= unseen <= curve.unseen[at] + 1e-6
    assert len(drawn) >= 2


def test_the_searchs_fixes_and_steps_add_up(table_study, tmp_path):
    folder = shutil.copytree(table_study, tmp_path / "study")
    settings = {"tune.trials": 0, "tune.steps": 4, "train.steps": 12}
    settings |= {"search.steps": 20, "search.stride": 1, "model.composition": "sum"}
    metrics = recombo.run(folder, settings)
    (row,) = re.findall(r"<tr><th>unseen</th>(.*?)</tr>", page_of(folder))
    rows, fixed, broke, steps, _ = map(float, re.findall(r"<td>(.*?)</td>", row))
    assert fixed + broke > 0
    assert (fixed - broke) / rows == pytest.approx(
        metrics["slots"]["unseen"] - metrics["encoder_only"]["unseen"]
    )
    assert steps == metrics["slots"]["unseen_steps"] == 20
    assert set(pd.read_parquet(folder / "outputs/predictions.parquet").search_steps) == {20}


def test_a_search_that_the_folds_turn_off_is_explained_by_the_folds(tmp_path, monkeypatch):
    curve = [{"steps": 0, "unseen": 0.6, "seen": 0.9}, {"steps": 2, "unseen": 0.75, "seen": 0.9}]
    # A search that the tuning split prefers, but whose steps are far too large.
    choice = SearchChoice(StoppingRule(SearchSpec(steps=2, learning_rate=30)), curve=curve)
    monkeypatch.setattr("recombo.steps.slots.tune_search", lambda *_: choice)
    rows, settings = additive_samples((5, 4)), {"model.composition": "sum", "tune.trials": 1}
    recombo.run(tmp_path, QUICK | settings, X=rows.inputs, y=rows.labels)
    (sentence,) = re.findall("The search is off.*", page_of(tmp_path))
    with_search, without = map(float, re.findall(r"([\d.]+)%", sentence))
    assert "the folds decide" in sentence and with_search < without - 10
    assert "from 60.0% to 75.0% on unseen" in why_search_is_off(choice.describe())


@pytest.mark.parametrize(
    ("values", "ticks"),
    [((0.002, 0.05), {"0.003", "0.01", "0.03"}), (("sum", True), {"sum", "True"})],
)
def test_a_settings_chart_has_readable_ticks(values, ticks):
    trials = [{"is_winner": not n, "first_score": n / 2, "key": v} for n, v in enumerate(values)]
    drawn = base64.b64decode(tuning_chart(trials, "key").partition(",")[2]).decode()
    assert ticks <= set(re.findall(r">([\w.]+)</text>", drawn))


@pytest.mark.parametrize(
    "name",
    [
        "table_study",
        pytest.param("sequence_study", marks=pytest.mark.xdist_group("sequence_study")),
    ],
)
def test_the_reports_command_makes_the_same_study(request, tmp_path, name):
    folder = shutil.copytree(request.getfixturevalue(name), tmp_path / "study")
    script = html.unescape(re.findall(r"<pre>(.*?)</pre>", page_of(folder), re.S)[0])
    command("sh", "-c", script.removesuffix("&& recombo run"), cwd=folder)
    ours, again = (study_in(root).settings.to_params() for root in (folder, folder / "again"))
    for params, root in ((ours, folder), (again, folder / "again")):
        for key in ("path", "train", "test"):
            params["data"][key] = params["data"][key] and (root / params["data"][key]).resolve()
    assert again == ours


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(3, 3, 2, 3, 4), (100, 12), None], ids=str)
def test_a_browser_shows_every_picture_and_cuts_no_table(request, tmp_path, counts):
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    folder = tmp_path if counts else request.getfixturevalue("sequence_study")
    if counts:
        samples, factors = (
            additive_samples(counts, 6, noise=1),
            [f"factor{k}" for k in range(len(counts))],
        )
        frame = pd.DataFrame(samples.inputs).add_prefix("x")
        frame[factors] = pd.DataFrame(samples.labels).map("level_{}".format)
        frame.to_csv(tmp_path / "rows.csv", index=False)
        recombo.run(tmp_path, {**QUICK, "data.path": "rows.csv", "data.factors": factors})
    (tmp_path / "measured.html").write_text(page_of(folder).replace("</body>", MEASURE))
    options = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    options += ["--disable-background-networking", "--disable-component-update"]
    options += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path}/profile"]
    line = [browser, *options, "--window-size=1280,800", "--dump-dom", tmp_path / "measured.html"]
    shown = subprocess.run(line, capture_output=True, text=True, timeout=200).stdout
    assert re.findall(r"<title>(.*?)</title>", shown) == ["cut 0, broken 0"]
