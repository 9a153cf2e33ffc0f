"""A study run from an installed wheel, outside the checkout, through DVC, Ray and MLflow."""

import json
import re
from contextlib import contextmanager

import pandas as pd
import pytest
from ruamel.yaml import YAML

import recombo
from recombo.core.params import flatten_params, load_settings, save_settings
from recombo.data.schema import SPLITS
from recombo.report.metrics import SCORES
from recombo.steps import STAGES


@contextmanager
def restored(path):
    content = path.read_bytes()
    try:
        yield path
    finally:
        path.write_bytes(content)


def stale_stages(finished):
    return set(json.loads(finished.dvc("status", "--json")))


def test_the_run_leaves_every_output_and_a_short_summary(finished):
    assert {path.stem for path in (finished.folder / "data/splits").iterdir()} == set(SPLITS)
    outputs = finished.folder / "outputs"
    metrics = json.loads((outputs / "metrics.json").read_text())
    assert list(metrics) == [
        *("model", "slots", "encoder_only", "mixed_effects", "seen_softmax", "additive"),
        *("plain", "linear", "logistic", "plain_seen_softmax", "ceiling", "adapted"),
    ]
    assert metrics["model"]["chosen"] == ["slots"]
    assert {path.suffix for path in (outputs / "model").glob("*.*")} == {".json", ".safetensors"}
    columns = ["id", "split", "repeat", "digit", "digit_pred", "color", "color_pred"]
    assert list(pd.read_parquet(outputs / "predictions.parquet")) == [
        *columns,
        "search_steps",
        "confidence",
    ]
    assert not re.search(r"""(src|href)=["'](?!data:|#)""", (outputs / "report.html").read_text())
    lines = [line for line in finished.printed.splitlines() if line and "% after" not in line]
    assert (
        len(lines) - len(STAGES) - len(metrics) < 11 and "outputs/report.html" in finished.printed
    )
    assert "mlflow ui --backend-store-uri sqlite:///mlflow.db" in finished.printed
    assert re.search(rf"^model +{100 * metrics['model']['unseen']:.1f}", finished.printed, re.M)


def test_the_run_stays_on_loopback(finished):
    calls = finished.network_calls.read_text() if finished.network_calls.exists() else ""
    if not calls:
        pytest.skip("needs strace, ip and a network namespace")
    listeners = set(re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.+?)\]?:\d+\]>", calls))
    loopback = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert listeners and listeners <= loopback
    contacts = [line for line in calls.splitlines() if " bind(" not in line]
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', "\n".join(contacts))
    assert addresses and set(addresses) <= loopback


def test_training_never_waits_for_the_dashboard(finished):
    log = (finished.folder / ".recombo/logs/train.log").read_text()
    assert "Started training worker group" in log and "PlacementGroupCleaner" not in log


def test_ray_starts_once_for_all_the_stages(finished):
    logs = "".join(log.read_text() for log in (finished.folder / ".recombo/logs").glob("*.log"))
    assert logs.count("Started a local Ray instance") == 1


def test_a_second_repro_does_nothing(finished):
    assert stale_stages(finished) == set()
    assert "Running stage" not in finished.dvc("repro")
    assert str(finished.package) not in (finished.folder / "dvc.lock").read_text()


def test_dvc_shows_the_metrics_and_the_plots(finished):
    header, row = (line.split() for line in finished.dvc("metrics", "show").strip().splitlines())
    shown = dict(zip(header, row, strict=True))
    metrics = json.loads((finished.folder / "outputs/metrics.json").read_text())
    assert float(shown["model.unseen"]) == pytest.approx(metrics["model"]["unseen"], abs=1e-5)
    finished.dvc("plots", "show")
    assert (finished.folder / "dvc_plots/index.html").read_text().count("vegaEmbed(") == 3


@pytest.mark.parametrize(
    ("setting", "stale"),
    [
        ({"search.steps": 3}, {"infer", "evaluate"}),
        # The report prints every setting, and the paper's ablations start from this one.
        ({"model.alpha": 0.5}, {"tune", "train", "evaluate"}),
        ({"train.checkpoint_every": 9}, {"train", "evaluate"}),
        ({"data.rows": 2000}, {"generate", "embed", "tune", "finetune", "evaluate"}),
    ],
)
def test_a_setting_touches_only_the_stages_that_use_it(finished, setting, stale):
    with restored(finished.folder / "params.yaml") as params:
        save_settings(params, load_settings(params, setting))
        assert stale_stages(finished) == stale


def test_a_new_plugin_touches_only_the_stages_that_use_it(finished):
    with restored(finished.folder / "plugins/gain_decoder.py") as module:
        module.write_text(module.read_text() + "# A later version.\n")
        assert stale_stages(finished) == {"tune", "train", "infer", "baselines"}


@pytest.mark.parametrize(
    ("file", "stale"),
    [
        ("nn/layers.py", set(STAGES) - {"generate"}),
        ("report/head.html.jinja", {"evaluate"}),
    ],
)
@pytest.mark.slow
def test_an_upgrade_touches_only_the_stages_that_use_the_new_code(finished, file, stale):
    with restored(finished.package / file) as module, restored(finished.folder / "dvc.yaml"):
        module.write_text(module.read_text() + "# A later version.\n")
        command = YAML().load(finished.folder / "dvc.yaml")["stages"]["evaluate"]["cmd"]
        assert "Run `recombo check`" in finished.command(*command.split(), status=2)
        finished.command("recombo", "check")
        assert stale_stages(finished) == stale


def test_predict_repeats_the_studys_own_predictions(finished):
    split = "data/splits/test_unseen.parquet"
    finished.command("recombo", "predict", "outputs/model", split, "-o", "new.csv")
    found = pd.read_csv(finished.folder / "new.csv", dtype=str).set_index("id")
    stored = pd.read_parquet(finished.folder / "outputs/predictions.parquet").set_index("id")
    columns = ["digit_pred", "color_pred"]
    # The infer stage may have used bf16.
    assert (found[columns] == stored.loc[found.index, columns]).all(axis=1).mean() > 0.97
    loaded = recombo.load(finished.folder / "outputs/model").predict(finished.folder / split)
    assert list(loaded.digit_pred) == list(found.digit_pred)


@pytest.mark.slow
def test_an_experiment_on_the_search_reruns_infer_and_evaluate_alone(finished):
    printed = finished.dvc("exp", "run", "--temp", "-S", "search.steps=3")
    assert re.findall(r"Running stage '(\w+)'", printed) == ["infer", "evaluate"]
    assert "3 search steps" in printed
    finished.dvc("exp", "run", "--temp", "-S", "search.steps=0")
    shown = finished.dvc("exp", "show", "--only-changed", "--drop", ".*/", "--md")
    columns = [name.strip() for name in shown.splitlines()[0].strip("| ").split("|")]
    settings = flatten_params(load_settings(finished.folder / "params.yaml").to_params())
    assert {"model.unseen", "search.steps"} <= set(columns) and "seed" not in columns
    assert set(columns) - set(settings) == {
        *(
            "Experiment",
            "Created",
            "plugins",
            "model.unseen_by_combination",
            "model.worst_combination",
        ),
        *(f"best_rival.{key}" for key in ("name", "unseen", "seen", "area")),
        *(f"{method}.{key}" for method in ("model", "slots") for key in SCORES),
        *("model.chosen", "model.lead", "model.calibration_error", "tuning.networks_score"),
        *(f"tuned.{key}" for key in ("model.lambda", "model.alpha", "train.learning_rate")),
    }
