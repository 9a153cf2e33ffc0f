"""Where runs go when a study has an odd path, moves, or runs as a DVC experiment."""

import subprocess
import sys
from importlib.metadata import packages_distributions

import grimp
import pytest

from recombo.backends.tracking.logged_model import requirements
from recombo.backends.tracking.store import Store
from recombo.core.params import settings_from
from recombo.data.study import Study
from support import command, write_table


def opened(folder):
    folder.mkdir(exist_ok=True)
    return Store.of(Study(folder, settings_from({}))).open("recombo")


def test_runs_stay_in_a_study_that_has_an_odd_name_moves_or_loses_its_experiment(tmp_path):
    first, second = tmp_path / "why? 100%41", tmp_path / "a%20b#1"
    client, experiment = opened(first)
    old = client.create_run(experiment).info.run_id
    client.log_text(old, "kept", "old.txt")
    first.rename(second)

    client, experiment = opened(second)
    client.log_text(client.create_run(experiment).info.run_id, "new", "new.txt")
    assert [item.path for item in client.list_artifacts(old)] == ["old.txt"]
    assert list(tmp_path.iterdir()) == [second] and len(list(second.rglob("*.txt"))) == 2

    client.delete_experiment(experiment)
    client, experiment = opened(second)
    new = client.create_run(experiment).info.run_id
    assert [run.info.run_id for run in client.search_runs([experiment])] == [new]


@pytest.mark.slow
def test_studies_may_start_together_on_one_new_file(tmp_path):
    program = (
        "from pathlib import Path; from recombo.backends.tracking.store import Store\n"
        "print(Store('sqlite:///shared.db', Path('shared.db').absolute()).open('runs')[1])"
    )
    arguments = [sys.executable, "-c", program]
    started = [subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(3)]
    assert [process.communicate()[0] for process in started] == [b"1\n"] * 3


@pytest.mark.slow
def test_a_temporary_experiment_finds_the_data_beside_a_moved_study_and_keeps_its_runs(tmp_path):
    (tmp_path / "old").mkdir()
    write_table(tmp_path / "old/cost${seed}.csv")
    init = ["recombo", "init", "study", "--data", "cost${seed}.csv", "--factors", "shape,color"]
    command(*init, cwd=tmp_path / "old")
    study = (tmp_path / "old").rename(tmp_path / "new") / "study"
    command("dvc", "exp", "run", "--temp", "--name", "first-try", "generate", cwd=study)
    client, experiment = opened(study)
    runs = client.search_runs([experiment])
    assert [run.data.tags["dvc.experiment"] for run in runs] == ["first-try"] * 2
    assert all(run.info.artifact_uri.startswith((study / "mlruns").as_uri()) for run in runs)


def test_a_logged_model_requires_all_that_prediction_imports():
    graph = grimp.build_graph("recombo", include_external_packages=True, cache_dir=None)
    # The package names its entry points, and imports them only when they are called.
    for entry in graph.find_modules_directly_imported_by("recombo"):
        graph.remove_import(importer="recombo", imported=entry)
    imported = graph.find_upstream_modules("recombo.model.predictor")
    outside = {name for name in imported if "." not in name} - {"recombo", *sys.stdlib_module_names}
    known = packages_distributions()
    needs = {name.replace("-", "_") for name in requirements()}
    lacking = [
        name
        for name in outside
        if needs.isdisjoint(package.lower().replace("-", "_") for package in known[name])
    ]
    assert "torch" in outside and not lacking
