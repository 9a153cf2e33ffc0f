import pytest

from recombo.core.params import load_settings, parse_assignments, save_settings, settings_from
from recombo.data.levels import level_index
from support import CHECKOUT, refused

PARAMS = "seed: 3\nmodel:\n  alpha: 0.25  # café\ntrain:\n  learning_rate: 1e-05\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_params_read_the_same_however_they_were_saved(tmp_path, encoding, ending):
    path = tmp_path / "params.yaml"
    path.write_bytes(PARAMS.replace("\n", ending).encode(encoding))
    settings = load_settings(path)
    assert (settings.seed, settings.model.alpha, settings.train.learning_rate) == (3, 0.25, 1e-5)


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("train.wokers=2", ["train.wokers is not a setting", "train.workers"]),
        ("alpha=0.3", ["model.alpha"]),
        ("train.workers=two", ["train.workers", "'two'", "integer"]),
        ("train.workers=true", ["train.workers", "integer"]),
        ("model.alpha=-0.1", ["model.alpha", "-0.1", "greater than or equal to 0"]),
        ("model.lambda=.nan", ["model.lambda", "finite"]),
        ("repeats=0", ["repeats"]),
        ("data.task=digits", ["overlapping-digits"]),
        ("tune.alpha_range=[1, 0.1]", ["[lowest, highest]"]),
        ("split.share=0.5", ["built-in task"]),
        ("ablations=no_nose", ["no_noise"]),
        ("model.encoder=resnet", ["module:Class"]),
        ("data.train=a.txt", ["train and test together"]),
        ("tune.gpu_share=2", ["tune.gpu_share", "less than or equal to 1"]),
        ("seed", ["KEY=VALUE"]),
    ],
)
def test_a_bad_setting_is_named(assignment, words):
    with refused(*words):
        settings_from(parse_assignments([assignment]))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nseed: 2\n", ["line 2", "duplicate"]),
        ("train:\n\tsteps: 5\n", ["line 2", "spaces"]),
        ("train: 5\n", ["train should be a section"]),
        ("", ["key: value"]),
    ],
)
def test_broken_yaml_is_explained(tmp_path, text, words):
    (tmp_path / "params.yaml").write_text(text)
    with refused("params.yaml", *words):
        load_settings(tmp_path / "params.yaml")


def test_patterns_and_globs_are_taken_as_text():
    assignments = ["data.path=a", "data.factors=a,b", "data.pattern={a}_{b}", "data.features=*_N"]
    data = settings_from(parse_assignments(assignments)).data
    assert (data.task, data.factors, data.pattern, data.features) == (
        None,
        ["a", "b"],
        "{a}_{b}",
        ["*_N"],
    )


def test_saving_keeps_comments_and_gives_dvc_utf8(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text(PARAMS, encoding="utf-16")
    changed = load_settings(path, {"train.steps": 7})
    save_settings(path, changed)
    assert "# café" in path.read_text(encoding="utf-8")
    assert load_settings(path) == changed


def test_the_checkout_holds_the_default_study():
    assert load_settings(CHECKOUT / "params.yaml") == settings_from({})


@pytest.mark.parametrize(
    "level", ["01", "1.10", "TRUE", "null", "2024-01-31", "1e3", "1_000", "0x1F"]
)
def test_a_level_is_named_as_it_was_typed(tmp_path, level):
    path = tmp_path / "params.yaml"
    path.write_text(
        "data: {task: null, path: a, factors: [01, no]}\n"
        f"split:\n  holdout: list\n  combinations: [[{level}, dry]]\n"
    )
    settings = load_settings(path)
    assert (settings.split.combinations, settings.data.factors) == ([[level, "dry"]], ["01", "no"])
    assert (
        load_settings(path, parse_assignments([f"split.combinations=[[{level}, dry]]"])) == settings
    )
    save_settings(path, settings)
    assert load_settings(path) == settings


def test_a_level_that_lost_its_spelling_is_found_by_its_value():
    levels = ["01", "1.10", "TRUE", "007", "7.0"]
    assert [level_index(given, "a", levels, "key") for given in (1, 1.1, True, "007")] == [
        0,
        1,
        2,
        3,
    ]
    with refused("key: '7' is not a level of a"):
        level_index(7, "a", levels, "key")
