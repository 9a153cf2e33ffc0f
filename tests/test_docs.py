"""The manual agrees with the code. `make docs` checks the links within the site."""

import json
import re
import runpy
import shlex
from itertools import pairwise, takewhile

import pytest
import typer

import recombo
from recombo.core.params import flatten_params, parse_assignments, settings_from
from recombo_stages.cli import app
from support import CHECKOUT, command, write_pairs

OUTSIDE_THE_SITE = [CHECKOUT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")]
PAGES = [*OUTSIDE_THE_SITE, *sorted(CHECKOUT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def shell_lines(page):
    return [
        line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()
    ]


@pytest.mark.parametrize("page", OUTSIDE_THE_SITE, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)(.*?)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_real_options_settings_and_targets(page):
    commands, makefile = typer.main.get_command(app).commands, (CHECKOUT / "Makefile").read_text()
    for line in shell_lines(page):
        words = shlex.split(line, comments=True)
        if "make" in words:
            assert f"\n{words[words.index('make') + 1]}:" in makefile
        for at, word in enumerate(words[:-1]):
            if word == "recombo" and words[at + 1] in commands:
                arguments = list(takewhile("&&".__ne__, words[at + 2 :]))
                commands[words[at + 1]].make_context(word, arguments)
        settings_from(parse_assignments([b for a, b in pairwise(words) if a == "-S"]))


def test_the_reference_gives_every_setting_its_default():
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", (CHECKOUT / "docs/settings.md").read_text(), re.M)
    given = {
        key: default.strip("`") for keys, default in rows for key in re.findall("`(.*?)`", keys)
    }
    for key, value in flatten_params(settings_from({}).to_params()).items():
        assert parse_assignments([f"{key}={given[key]}"]) == {key: value}


def test_every_function_that_the_papers_page_names_exists():
    named = re.findall(r"`([\w/]+\.py)`: `([\w.]+)`", (CHECKOUT / "docs/paper.md").read_text())
    assert len(named) > 10
    for module, name in named:
        source = (CHECKOUT / "pipeline/recombo" / module).read_text()
        assert all(re.search(rf"(def|class) {part}\b", source) for part in name.split(".")), name


def test_the_architecture_fits_a_screen_and_names_the_real_packages_and_files():
    text, library = (CHECKOUT / "docs/architecture.md").read_text(), CHECKOUT / "pipeline/recombo"
    assert len(text.splitlines()) <= 50
    packages = re.findall(r"^\| \d \| `(\w+)`", text, re.M)
    assert set(packages) == {path.parent.name for path in library.glob("*/__init__.py")}
    for module in re.findall(r"`([\w/]+\.py)`", text):
        assert (library / module).is_file(), module


def test_a_study_of_sequences_starts_as_the_manual_says(tmp_path):
    write_pairs(tmp_path)
    (block,) = [text for text in blocks(CHECKOUT / "docs/own-data.md", "sh") if "--train" in text]
    printed = command("sh", "-ec", block.removesuffix("recombo run\n"), cwd=tmp_path)
    assert "Word pairs new in the test file: after dax" in printed


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: recombo\.(.+)$", (CHECKOUT / "docs/api.md").read_text(), re.M)
    public = [*recombo.__all__, *(f"nn.{name}" for name in recombo.nn.__all__)]
    assert sorted(listed) == sorted(public)


def test_the_reference_names_every_metric(table_study):
    text = (CHECKOUT / "docs/pipeline.md").read_text()
    suffixes = "|".join(re.findall(r"`…(\w+)`", text))
    for scores in json.loads((table_study / "outputs/metrics.json").read_text()).values():
        for key in scores:
            assert f"`{re.sub(f'({suffixes})$', '', key)}`" in text, key


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_the_tables_are_those_of_the_recorded_figures(page):
    with_tables = runpy.run_path(CHECKOUT / "benchmarks/tables.py")["with_tables"]
    text = (CHECKOUT / page).read_text()
    assert (
        "<!-- table: " in text and with_tables(re.sub(r"(?<=-->\n\n)(\|.*\n)+", "", text)) == text
    )
