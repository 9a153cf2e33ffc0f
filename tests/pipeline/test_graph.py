"""dvc.yaml, held against what each stage really imports and reads."""

import ast
import json
import shutil
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest
from pydantic import BaseModel
from ruamel.yaml import YAML

from reactions import write_reactions
from recombo.backends.local import InProcessBackend
from recombo.core.files import PACKAGE
from recombo.core.params import flatten_params, settings_from
from recombo.core.progress import no_progress
from recombo.core.sections import Section
from recombo.core.settings import Settings
from recombo.data import shards
from recombo.data.study import Study
from recombo.estimators.in_process import run_in_process
from recombo.steps import STAGES, load_step
from recombo_stages.graph import stage_definitions
from support import CHECKOUT, QUICK, write_encoder, write_images, write_pairs, write_table

BRIEF = {**QUICK, "train.steps": 4, "tune.steps": 4, "tune.trials": 1}
# They say where and how fast the work is done, and no result depends on them.
HARDWARE_KEYS = ("cluster.", "tune.workers", "train.workers", "train.gpu_share")
HARDWARE_KEYS += ("train.checkpoint_every",)
TABLE_DATA = {"data.path": "rows.csv", "data.factors": "shape,color"}


def a_table_with_a_hole(folder):
    write_table(folder / "rows.csv").iloc[20:].to_csv(folder / "rows.csv", index=False)
    more = {"ablations": "no_noise,no_memory", "methods.compare": "sklearn.svm:LinearSVC"}
    return TABLE_DATA | more


def photos(folder):
    write_encoder(folder / "encoder", "image")
    finetuned = {"model.finetune": 1, "finetune.epochs": 1, "methods.choose": "joined"}
    names = {"data.path": "files", "embed.model": "encoder"}
    return write_images(folder / "files") | names | finetuned


def outcomes(folder):
    write_reactions(folder / "rows.csv", rows=30)
    write_reactions(folder / "possible.csv")
    data = {"data.path": "rows.csv", "data.factors": "ligand,base,heat", "data.outcome": "yield"}
    return data | {"predict.possible": "possible.csv"}


def sequences(folder):
    return {key: Path(path).name for key, path in write_pairs(folder).items()}


def a_task(folder):
    return {"data.task": "colored-digits", "data.rows": 200, "model.encoder": "mlp"}


@dataclass
class Trace:
    code: set[Path] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    # By the function's name, and the file and row groups that it was given.
    calls: Counter = field(default_factory=Counter)


@contextmanager
def traced(settings):
    trace, root = Trace(), str(PACKAGE)
    prefixes = {id(getattr(settings, name)): f"{name}." for name in Settings.model_fields}
    prefixes[id(settings)], every_key = "", set(flatten_params(settings.to_params()))

    def on_call(frame, event, argument):
        code = frame.f_code
        if code.co_filename.startswith(root) and code.co_name != "<module>":
            trace.code.add(Path(code.co_filename))
            given = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if code.co_name in ("file_hash", "read_samples"):
                groups = frame.f_locals.get("groups")
                trace.calls[code.co_name, given, groups and tuple(groups)] += 1

    def on_read(self, name):
        if (prefix := prefixes.get(id(self))) is not None:
            definition = type(self).model_fields.get(name)
            key = prefix + ((definition and definition.alias) or name)
            trace.keys |= every_key & {key} if name not in replaced.get(id(self), ()) else set()
            if name == "model_dump":
                trace.keys |= {key for key in every_key if key.startswith(prefix)}
        return object.__getattribute__(self, name)

    def on_copy(self, update):
        """A copy's values are the user's too, but for those that it replaces."""
        copies.append(copy := BaseModel.model_copy(self, update=update))
        if id(self) in prefixes:
            prefixes[id(copy)] = prefixes[id(self)]
            replaced[id(copy)] = {*replaced.get(id(self), ()), *update}
        return copy

    before, copies, replaced = sys.gettrace(), [], {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Section, "__getattribute__", on_read)
        patch.setattr(Section, "model_copy", on_copy)
        threading.settrace(on_call)
        sys.settrace(on_call)
        try:
            yield trace
        finally:
            sys.settrace(before)
            threading.settrace(None)


def outputs_of(stage):
    """A persistent output is a mapping from its path to its options."""
    outputs = [*stage["outs"], *stage.get("metrics", [])]
    return [next(iter(output)) if isinstance(output, dict) else output for output in outputs]


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, target)


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def is_under(path, places):
    return any(path.is_relative_to(place) for place in places)


@dataclass
class IsolatedRun:
    folder: Path
    settings: Settings
    stages: dict
    traces: dict[str, Trace]
    undeclared: set[Path]


@pytest.fixture(
    scope="module",
    params=[
        a_table_with_a_hole,
        photos,
        outcomes,
        *(pytest.param(write, marks=pytest.mark.slow) for write in (sequences, a_task)),
    ],
)
def isolated(request, tmp_path_factory):
    """A study whose every stage ran in a folder that held its declared deps and nothing else."""
    folder, alone = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("alone")
    settings = settings_from(BRIEF | request.param(folder))
    stages, traces, undeclared = stage_definitions(Study(folder, settings), "code"), {}, set()
    for name, stage in stages.items():
        shutil.rmtree(alone)
        alone.mkdir()
        for dep in stage["deps"]:
            if (folder / dep).exists() and not Path(dep).is_absolute():
                copy(folder / dep, alone / dep)
        step = load_step(name, settings)
        study, given = Study(alone, settings), files_in(alone)
        backend = InProcessBackend(study)
        # As in a process of its own.
        shards._read_split_cached.cache_clear()
        with traced(settings) as traces[name]:
            step(study, backend, no_progress)
        undeclared |= {
            f for f in files_in(alone) - given if not is_under(f, [".recombo", *outputs_of(stage)])
        }
        for output in outputs_of(stage):
            copy(alone / output, folder / output)
    return IsolatedRun(folder, settings, stages, traces, undeclared)


def test_the_declared_files_are_all_that_a_stage_reads_and_writes(isolated):
    """A stage that looks for a file and does without it would give other results."""
    assert not isolated.undeclared
    outputs = isolated.folder / "outputs"
    results = json.loads((outputs / "metrics.json").read_text()), files_in(outputs)
    shutil.rmtree(outputs)
    shutil.rmtree(isolated.folder / "data")
    metrics = run_in_process(isolated.folder, flatten_params(isolated.settings.to_params()))
    assert (metrics, files_in(outputs)) == results


@cache
def imported_by(module):
    """At its top. A later import counts where its code is run."""
    names = []
    for node in ast.parse(module.read_text()).body:
        if isinstance(node, ast.ImportFrom):
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    places = [PACKAGE.joinpath(*n.split(".")[1:]) for n in names if n.startswith("recombo.")]
    found = (file for path in places for file in (path.with_suffix(".py"), path / "__init__.py"))
    return set(filter(Path.is_file, found))


def with_imports(modules):
    # The package's own module has only the version and the entry points.
    modules = {path for path in modules if path.suffix == ".py"} - {PACKAGE / "__init__.py"}
    while more := set().union(*map(imported_by, modules)) - modules:
        modules |= more
    return {"code" / module.relative_to(PACKAGE) for module in modules}


def test_a_stage_depends_on_all_the_code_that_it_imports_or_runs(isolated):
    missing = {}
    for name, trace in isolated.traces.items():
        used = with_imports(trace.code)
        assert Path("code/core/files.py") in used
        missing[name] = {str(f) for f in used if not is_under(f, isolated.stages[name]["deps"])}
    assert not any(missing.values()), missing


def depends_on(stage, key):
    return bool({key, key.partition(".")[0]} & set(stage["params"]))


def test_a_stage_depends_on_all_the_settings_that_it_reads(isolated):
    missing = {}
    for name, trace in isolated.traces.items():
        assert trace.keys
        read = (key for key in trace.keys if not key.startswith(HARDWARE_KEYS))
        missing[name] = sorted(key for key in read if not depends_on(isolated.stages[name], key))
    assert not any(missing.values()), missing


def test_a_stage_reads_and_hashes_a_split_once(isolated):
    for name, trace in isolated.traces.items():
        again = [call for call, n in trace.calls.items() if ".parquet" in str(call[1]) and n > 1]
        assert not again, name
    assert {"file_hash", "read_samples"} <= {
        name for trace in isolated.traces.values() for name, *_ in trace.calls
    }


def test_evaluate_loads_no_model_and_does_not_search(isolated):
    computing = [PACKAGE / name for name in ("nn", "model", "training", "methods")]
    assert any(is_under(module, computing) for module in isolated.traces["infer"].code)
    scoring = {PACKAGE / "training/targets.py", PACKAGE / "model/outcomes.py"}
    used = isolated.traces["evaluate"].code - scoring
    assert not [module for module in used if is_under(module, computing)]


@pytest.fixture(scope="module")
def default_stages():
    return stage_definitions(Study(CHECKOUT, settings_from({})), "pipeline/recombo")


def with_later_stages(stages, stale):
    for name, stage in stages.items():
        made = [output for earlier in stale for output in outputs_of(stages[earlier])]
        stale |= {name} if any(is_under(Path(dep), made) for dep in stage["deps"]) else set()
    return stale


@pytest.mark.parametrize(
    ("key", "stale"),
    [
        # Each of finetune and train reruns only if its own part of tune's output changes.
        ("model.alpha", {"tune", "finetune", "train", "infer", "evaluate"}),
        ("model.finetune", {"tune", "finetune", "train", "infer", "evaluate"}),
        ("search.steps", {"infer", "evaluate"}),
        ("methods.compare", {"baselines", "infer", "evaluate"}),
        ("train.checkpoint_every", {"train", "infer", "evaluate"}),
        ("tracking.experiment", {"evaluate"}),
        ("cluster.address", set()),
    ],
)
def test_a_setting_reruns_few_stages(default_stages, key, stale):
    touched = {name for name, stage in default_stages.items() if depends_on(stage, key)}
    assert with_later_stages(default_stages, touched) == stale


def test_embed_depends_on_neither_the_seed_nor_the_split(default_stages):
    embed = default_stages["embed"]
    assert not any(depends_on(embed, key) for key in ("seed", "repeats", "split.share"))
    assert set(embed["deps"]) & set(outputs_of(default_stages["generate"])) == {
        "outputs/inputs.json"
    }


def test_editing_a_method_leaves_the_embed_stage_fresh(default_stages):
    modules = [path.relative_to(PACKAGE) for path in (PACKAGE / "methods").glob("*.py")]
    assert modules
    for module in modules:
        path = "pipeline/recombo" / module
        touched = {name for name, stage in default_stages.items() if is_under(path, stage["deps"])}
        stale = with_later_stages(default_stages, touched)
        assert stale == set(STAGES) - {"generate", "embed"}, module


def test_the_reports_code_reruns_evaluate_alone(default_stages):
    page = Path("pipeline/recombo/report/page.py")
    touched = [name for name, stage in default_stages.items() if is_under(page, stage["deps"])]
    assert touched == ["evaluate"]


def test_an_edit_of_any_code_but_the_reports_renames_finished_work(tmp_path, monkeypatch):
    package = shutil.copytree(PACKAGE, tmp_path / "recombo")
    monkeypatch.setattr("recombo.data.study.PACKAGE", package)
    study = Study(tmp_path, settings_from({}))
    for module in [*package.glob("*/__init__.py"), *package.glob("*.py")]:
        before = study.code_hash()
        module.write_text("# Edited.")
        assert (study.code_hash() == before) == (module.parent.name == "report"), module


def test_the_checkouts_pipeline_is_up_to_date(default_stages):
    stages = YAML(typ="safe").load(CHECKOUT / "dvc.yaml")["stages"]
    assert tuple(stages) == STAGES
    assert stages == default_stages
