"""What the command line says, and its exit status."""

import shutil
import sys

import pytest

from recombo.core.params import settings_from
from recombo.data.study import Study
from recombo.estimators.in_process import run_in_process
from recombo_stages.console import plain_console
from recombo_stages.reproduce import summarise
from recombo_stages.scaffold import prepare_repository
from support import SCRIPTS, command, refused, study_in, write_table


@pytest.fixture
def recombo(tmp_path, monkeypatch, typed):
    """Runs the command line in this process, in a new study of a table."""

    write_table(tmp_path / "rows.csv")
    monkeypatch.chdir(tmp_path)
    typed("init study --data rows.csv --factors shape,color")
    monkeypatch.chdir(tmp_path / "study")
    return typed


def test_check_shows_the_grid_and_saves_nothing(recombo, tmp_path):
    printed = recombo("check")
    assert (printed.count("20*"), printed.count("20v")) == (4, 2)
    for words in ("Duplicates: 0", "are connected", "Leaks: none"):
        assert words in printed
    assert not (tmp_path / "study/data").exists()


def test_check_describes_the_inputs_and_methods_that_a_run_would_have(recombo):
    printed = recombo("check -S methods.compare=sklearn.svm:LinearSVC")
    assert "On features, tuning searches" in printed and "raw inputs" not in printed
    assert "mixed_effects" in printed and "sklearn.svm:LinearSVC" in printed
    assert "On the raw inputs, tuning searches" in recombo("check -S model.inputs=raw")


@pytest.mark.parametrize("has_holes", [False, True])
def test_the_summary_names_the_model_to_use_and_the_holes(table_study, tmp_path, capsys, has_holes):
    folder = shutil.copytree(table_study, tmp_path / "study")
    if has_holes:
        shutil.copytree(folder / "outputs/model", folder / "outputs/deploy", dirs_exist_ok=True)
    (folder / "outputs/holes.csv").write_text("shape,color\n" + "star,red\n" * has_holes)
    summarise(study_in(folder), plain_console())
    printed = capsys.readouterr().out
    assert ("predict outputs/deploy" if has_holes else "predict outputs/model") in printed
    assert ("outputs/holes.csv" in printed) == has_holes


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run -S train.wrokers=2", "train.workers"),
        ("run -S train.steps=many", "'many'"),
        ("run -S model.alpha=-1", "model.alpha"),
        ("run -S train.workers=9999", "9999 CPU core"),
        ("run -S infer.actors=9999", "infer.actors"),
        ("run -S infer.gpus=99", "99 GPU"),
        ("run -S data.path=gone.csv", "gone.csv"),
        ("run -S data.path=.", "overlaps"),
        ("check -S model.composition=mask_color", "cannot produce table"),
        ("check -S methods.compare=forest", "forest is not a method"),
        ("run -S methods.compare=sklearn.svm:Nothing", "Cannot import"),
        ("run -S methods.compare=pathlib:Path", "gives no classifier"),
        ("run -S methods.choose=best", "seen_softmax"),
        ("check -S methods.choose=ceiling", "seen_softmax"),
        ("check -S embed.model=facebook/dinov2-small", "of the kind table"),
        ("init . --task colored-digits", "already holds a pipeline"),
        ("init other --task digits", "overlapping-digits"),
        ("init other --data ../rows.csv", "--factors"),
        ("init other --train ../rows.csv", "--test"),
        ("init other --task scan-jump -S model.encoder=conv", "does not apply to sequences"),
        ("check -S model.target=input -S model.level_prior=true", "without labels"),
        ("check -S cluster.address=ray://127.0.0.1:1", "ray job submit"),
        ("predict nowhere ../rows.csv -o out.csv", "not a recombo model"),
        ("predict nowhere ../rows.csv -o ../rows.csv", "would be lost"),
    ],
)
def test_a_mistake_exits_with_2_and_changes_nothing(recombo, tmp_path, line, words):
    def file_contents():
        files = (path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".log")
        return {path: path.read_bytes() for path in files}

    before = file_contents()
    assert words in recombo(line, status=2)
    assert file_contents() == before
    assert not (tmp_path / "study/other").exists()


def test_slurms_allocation_bounds_the_cores(recombo, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert "this machine has 1." in recombo("run -S train.workers=2", status=2)


def test_a_second_run_in_one_study_is_refused(recombo, tmp_path):
    study = study_in(tmp_path / "study")
    with study.locked():
        for line in ("run -S seed=5", "stage generate"):
            assert "Another run is in progress" in recombo(line, status=2)
        with refused("Another run is in progress"):
            run_in_process(study.folder, {"seed": 5})
    assert study_in(study.folder).settings.seed == 0 and not study.splits.folder.exists()


def test_help_imports_nothing_heavy(tmp_path):
    printed = command(
        sys.executable, "-X", "importtime", SCRIPTS / "recombo", "--help", cwd=tmp_path
    )
    imported = {line.rpartition("|")[2].strip() for line in printed.splitlines()}
    assert "typer" in imported and not imported & {"torch", "ray", "mlflow", "numpy", "pydantic"}


@pytest.mark.slow
def test_a_damaged_parquet_file_stops_the_run_with_2(tmp_path):
    (tmp_path / "rows.parquet").write_bytes(b"PAR1 cut short")
    command("recombo", "init", "study", "--data", "rows.parquet", "--factors", "a,b", cwd=tmp_path)
    printed = command("recombo", "run", cwd=tmp_path / "study", status=2)
    assert "rows.parquet is not a readable Parquet file" in printed
    assert not list((tmp_path / "study/data").iterdir())


@pytest.mark.parametrize("place", ["inside a repository", "copied without .git", "without git"])
def test_dvc_opens_a_study_wherever_it_lies(tmp_path, monkeypatch, typed, place):
    study = Study(tmp_path / "study", settings_from({}))
    if place == "inside a repository":
        command("git", "init", cwd=tmp_path)
    elif place == "without git":
        monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    typed("init study")
    assert (study.folder / ".git").exists() == (place == "copied without .git")
    if place == "copied without .git":
        shutil.rmtree(study.folder / ".git")
        prepare_repository(study)
    assert "recombo stage" in command("dvc", "repro", "--dry", "generate", cwd=study.folder)
