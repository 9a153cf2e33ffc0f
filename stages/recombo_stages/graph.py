"""A study's dvc.yaml. Each stage names only the params, data and code that it uses."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedSeq

from recombo.core.errors import RecomboError
from recombo.core.files import PACKAGE, code_hash, write_text
from recombo.core.params import dump_yaml
from recombo.core.plugins import is_import_path
from recombo.core.sections import ModelSettings
from recombo.core.settings import Settings
from recombo.data.loading.files import extra_dependencies
from recombo.data.study import Study
from recombo.steps import STAGES

_CHECKOUT_CODE = "pipeline/recombo"

_SPLITS = ["data/splits", "data/repeats"]
_PROJECTED = [*_SPLITS, "outputs/project"]
_RESULTS = [
    *("metrics.json", "report.html", "predictions.parquet", "method_predictions.parquet"),
    *("plots", "holes.csv"),
]

# Code, by its path in the package. Each list adds the layers above the one before.
_READING_CODE = ["core", "data", "steps/prepare.py"]
_EMBEDDING_CODE = [
    *_READING_CODE,
    "nn",
    "training",
    "backends/cluster",
    "backends/local.py",
    "backends/resources.py",
]
_FITTING_CODE = [
    *(path for path in _EMBEDDING_CODE if "steps" not in path),
    "methods",
    "model",
    "steps",
]
_CODE = {
    "generate": _READING_CODE,
    "embed": _EMBEDDING_CODE,
    "evaluate": [*_FITTING_CODE, "report"],
}

_SEEDS = ["seed", "repeats"]
# What decides which rows are fitted on, and how they are validated.
_ROWS = [
    *_SEEDS,
    *("data.task", "data.path", "data.train", "data.outcome"),
    *("split.holdout", "train.memory_mib"),
]
_NETWORK_INPUTS = [
    *(f"model.{key}" for key in ("target", "inputs", "encoder", "decoder", "composition")),
    "train.augment",
]
# All that a plan for the networks depends on, but for λ and α.
_PLAN = [
    *_ROWS,
    *(
        f"model.{key}"
        for key in ModelSettings.model_fields
        if key not in ("alpha", "norm_weight", "inputs", "finetune")
    ),
    *(f"train.{key}" for key in ("steps", "batch_size", "learning_rate", "weight_decay")),
    *("train.augment", "train.precision", "tune.trials", "tune.steps"),
]
_LAMBDA_AND_ALPHA = ["model.alpha", "model.lambda"]
# The report prints all the settings, but where a study runs changes nothing.
_REPORTED_SETTINGS = [name for name in Settings.model_fields if name != "cluster"]
_OUTCOME_PLOTS = [
    {"outputs/plots/methods.csv": {"template": "bar_horizontal", "x": "r2", "y": "method"}},
]
_PLOTS = [
    {"outputs/plots/methods.csv": {"template": "bar_horizontal", "x": "unseen", "y": "method"}},
    {"outputs/plots/loss.csv": {"x": "step", "y": "loss"}},
    {"outputs/plots/search.csv": {"x": "steps", "y": "val_unseen"}},
]


def code_version(stage: str) -> str:
    """A hash of the code that a stage uses."""
    return code_hash([PACKAGE / path for path in _CODE.get(stage, _FITTING_CODE)])


def stage_definitions(study: Study, code_folder: str | None) -> dict[str, dict[str, Any]]:
    """The `stages` of dvc.yaml.

    Where recombo's code is not in the study's folder, each command has its hash. An upgrade then
    reruns what it affects, and no tracked file holds a path of any one machine.
    """
    data = data_dependencies(study)
    encoder_folder = Path(study.settings.embed.model).expanduser()
    is_local_encoder = (study.folder / encoder_folder / "config.json").is_file()
    raw_inputs = [*data, *([str(encoder_folder)] if is_local_encoder else [])]
    plugins = [
        str(path.relative_to(study.folder) if path.is_relative_to(study.folder) else path)
        for path in study.plugin_sources()
    ]
    if is_import_path(study.settings.embed.model):
        raw_inputs += plugins
    stages: dict[str, dict[str, Any]] = {}

    def add(name: str, params: list[str], inputs: list[str], outs: list[Any]) -> None:
        deps, command = list(inputs), f"recombo stage {name}"
        if code_folder:
            deps += [f"{code_folder}/{path}" for path in _CODE.get(name, _FITTING_CODE)]
        else:
            command += f" --code {code_version(name)}"
        if name in ("tune", "train", "baselines", "infer"):
            deps += plugins
        # A whole section covers its keys.
        keys = [key for key in params if "." not in key or key.partition(".")[0] not in params]
        stages[name] = {
            "cmd": command,
            "params": _yaml_list(list(dict.fromkeys(keys))),
            "deps": deps,
            "outs": _yaml_list(outs),
        }

    # With a prompt, the table of what is possible can add levels.
    has_prompt = study.settings.embed.prompt is not None
    add(
        "generate",
        params=[*_SEEDS, "data", "split", "embed.prompt", *["predict.possible"] * has_prompt],
        inputs=[*data, *possible_dependencies(study) * has_prompt],
        outs=[*_SPLITS, "data/audit.json", "outputs/inputs.json"],
    )
    if study.settings.data.outcome:
        _add_outcome_stages(add, study)
    else:
        _add_prediction_stages(add, study, raw_inputs)
    stages["evaluate"]["metrics"] = _yaml_list(["outputs/summary.json"])
    return stages


def _add_outcome_stages(add: Callable[..., None], study: Study) -> None:
    rows = [*_SEEDS, "data.path", "data.outcome", "data.bounds", "split.holdout", "train.refit"]
    add(
        "train",
        params=[*rows, "methods.compare", "methods.folds"],
        inputs=[*_SPLITS, "data/audit.json"],
        outs=["outputs/train"],
    )
    add(
        "infer",
        params=[*rows, "methods", "predict"],
        inputs=[*_SPLITS, "data/audit.json", "outputs/train", *possible_dependencies(study)],
        outs=["outputs/infer", _persistent("model"), _persistent("deploy")],
    )
    add(
        "evaluate",
        params=_REPORTED_SETTINGS,
        inputs=[*_SPLITS, "data/audit.json", "outputs/infer", "outputs/model", "outputs/deploy"],
        outs=list(map(_persistent, _RESULTS)),
    )


def _add_prediction_stages(add: Callable[..., None], study: Study, raw_inputs: list[str]) -> None:
    """The stages of a study that predicts levels, images or sequences from inputs."""
    add(
        "embed",
        params=["data", "embed.model", "embed.precision"],
        inputs=[*raw_inputs, "outputs/inputs.json"],
        outs=["outputs/embed"],
    )
    add(
        "project",
        params=[*_ROWS, *_NETWORK_INPUTS, "methods.folds"],
        inputs=[*_SPLITS, "outputs/embed"],
        outs=["outputs/project"],
    )
    finetuning = [*_ROWS, *_NETWORK_INPUTS, "data", "model.memory", "finetune", "methods.folds"]
    finetuning += ["tune.space", "train.weight_decay", "train.precision", "train.refit"]
    encoder_inputs = [*raw_inputs, *_PROJECTED, "data/audit.json", "outputs/embed"]
    add(
        "tune",
        params=[*_PLAN, *_LAMBDA_AND_ALPHA, "tune", *finetuning, "model.finetune"],
        inputs=encoder_inputs,
        outs=["outputs/tune"],
    )
    add(
        "finetune",
        params=finetuning,
        inputs=[*encoder_inputs, "outputs/tune/encoder"],
        outs=["outputs/finetune"],
    )
    add(
        "train",
        params=[*_PLAN, *_LAMBDA_AND_ALPHA, "train", "ablations"],
        inputs=[*_PROJECTED, "data/audit.json", "outputs/tune/networks"],
        outs=["outputs/train"],
    )
    add(
        "baselines",
        params=[*_PLAN, "tune.metric", "methods", "ablations", "embed.prompt"],
        inputs=[*_PROJECTED, "outputs/embed"],
        outs=["outputs/baselines"],
    )
    fitted = [*_PROJECTED, "data/audit.json", "outputs/embed", "outputs/tune", "outputs/train"]
    add(
        "infer",
        params=[
            *_PLAN,
            "search",
            "infer",
            "predict",
            "methods",
            "train.refit",
            "ablations",
            *("embed.level_names", "embed.prompt"),
        ],
        inputs=[*fitted, "outputs/baselines", "outputs/finetune", *possible_dependencies(study)],
        outs=["outputs/infer", _persistent("model"), _persistent("deploy")],
    )
    add(
        "evaluate",
        params=_REPORTED_SETTINGS,
        inputs=[*fitted, "outputs/infer", "outputs/model", "outputs/deploy"],
        outs=list(map(_persistent, [*_RESULTS, "examples.html"])),
    )


def _persistent(name: str) -> dict[str, Any]:
    """An output that DVC keeps while the stage runs, so that a failure cannot lose it."""
    return {f"outputs/{name}": {"persist": True}}


def _yaml_list(items: list[Any]) -> CommentedSeq:
    """A list that is written on one line if it is short."""
    sequence = CommentedSeq(items)
    if len(", ".join(map(str, items))) <= 85:
        sequence.fa.set_flow_style()
    return sequence


def refresh_graph(study: Study) -> None:
    """Brings recombo's stages up to date, and leaves all that the user added alone."""
    path = study.folder / "dvc.yaml"
    try:
        document = (YAML().load(path) if path.exists() else None) or {}
        stages = document.setdefault("stages", {})
    except (YAMLError, AttributeError):
        raise RecomboError(f"{path} is not a valid pipeline. Delete it; it is made anew.") from None
    is_checkout = (study.folder / _CHECKOUT_CODE).resolve() == PACKAGE.resolve()
    current = stage_definitions(study, _CHECKOUT_CODE if is_checkout else None)
    # A study that gains or loses data.outcome has other stages and plots.
    obsolete = [name for name in STAGES if name in stages and name not in current]
    if obsolete or any(stages.get(name) != stage for name, stage in current.items()):
        for name in obsolete:
            del stages[name]
        stages.update(current)
        # Of the stages that are ready, DVC runs the one that is listed first.
        for name in [*current, *(name for name in list(stages) if name not in current)]:
            stages[name] = stages.pop(name)
        if document.get("plots", _PLOTS) in (_PLOTS, _OUTCOME_PLOTS):
            document["plots"] = _OUTCOME_PLOTS if study.settings.data.outcome else _PLOTS
        write_text(path, dump_yaml(document))


def portable_path(study_folder: Path, path: Path) -> str:
    """Make a path relative if it is in or beside the study, so that both can move together."""
    is_beside = path.is_relative_to(study_folder.parent) and not study_folder.is_symlink()
    if is_beside or path.is_relative_to(study_folder):
        return os.path.relpath(path, study_folder)
    return str(path)


def data_paths(study: Study) -> list[str]:
    """List the data files that the settings name, and those reached by a manifest or symlink."""
    data = study.settings.data
    named_paths = [Path(path).expanduser() for path in data.files.values()]
    keep_absolute = any(path.is_absolute() for path in named_paths)
    paths = [str(path) for path in named_paths]
    for path in extra_dependencies(data, study.folder):
        paths.append(str(path) if keep_absolute else portable_path(study.folder, path))
    return paths


def data_dependencies(study: Study) -> list[str]:
    """Return `data_paths`, escaped so that DVC does not interpolate text such as ${seed}."""
    return list(map(_escape, data_paths(study)))


def possible_dependencies(study: Study) -> list[str]:
    """Return the path of `predict.possible`, escaped in the same way, or nothing."""
    path = study.settings.predict.possible
    return [_escape(str(Path(path).expanduser()))] if path else []


def _escape(path: str) -> str:
    return path.replace("${", r"\${")
