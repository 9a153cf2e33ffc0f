"""A study's dvc.yaml. Each stage names only the params, data and code that it uses."""

import os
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
from recombo.steps import STAGES, stage_names

_CHECKOUT_CODE = "pipeline/recombo"

# Code, by its path in the package. Every other stage depends on _FITTING_CODE.
_BACKEND_CODE = ["backends/cluster", "backends/local.py", "backends/resources.py"]
_FITTING_CODE = ["core", "data", "nn", "training", *_BACKEND_CODE, "methods", "model", "steps"]
_CODE = {
    "generate": ["core", "data", "steps/prepare.py"],
    "embed": ["core", "data", "steps/prepare.py", "nn", "training", *_BACKEND_CODE],
    "evaluate": [*_FITTING_CODE, "report"],
}

# What decides which rows are fitted on, and how they are validated.
_ROWS = [
    *("seed", "repeats", "data.task", "data.path", "data.train", "data.outcome"),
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
_FINETUNING = [
    *(*_ROWS, *_NETWORK_INPUTS, "data", "model.memory", "finetune", "methods.folds"),
    *("tune.space", "train.weight_decay", "train.precision", "train.refit"),
]
_PARAMS = {
    "generate": ["seed", "repeats", "data", "split", "embed.prompt"],
    "embed": ["data", "embed.model", "embed.precision"],
    "project": [*_ROWS, *_NETWORK_INPUTS, "methods.folds"],
    "tune": [*_PLAN, "model.alpha", "model.lambda", "tune", *_FINETUNING, "model.finetune"],
    "finetune": _FINETUNING,
    "train": [*_PLAN, "model.alpha", "model.lambda", "train", "ablations"],
    "baselines": [*_PLAN, "tune.metric", "methods", "ablations", "embed.prompt"],
    "infer": [
        *(*_PLAN, "search", "infer", "predict", "methods", "train.refit", "ablations"),
        *("embed.level_names", "embed.prompt"),
    ],
    # The report prints all the settings, but where a study runs changes nothing.
    "evaluate": [name for name in Settings.model_fields if name != "cluster"],
}
_OUTCOME_ROWS = ["seed", "repeats", "data.path", "data.outcome", "data.bounds", "split.holdout"]
_OUTCOME_PARAMS = _PARAMS | {
    "train": [*_OUTCOME_ROWS, "train.refit", "methods.compare", "methods.folds"],
    "infer": [*_OUTCOME_ROWS, "train.refit", "methods", "predict"],
}

# What each stage reads of earlier stages' outputs.
_SPLITS = ["data/splits", "data/repeats"]
_AUDITED = [*_SPLITS, "data/audit.json"]
_FEATURES = [*_AUDITED, "outputs/embed", "outputs/project"]
_FITS = [*_FEATURES, "outputs/tune", "outputs/train"]
_INFERRED = ["outputs/infer", "outputs/model", "outputs/deploy"]
_INPUTS = {
    "embed": ["outputs/inputs.json"],
    "project": [*_SPLITS, "outputs/embed"],
    "tune": _FEATURES,
    "finetune": [*_FEATURES, "outputs/tune/encoder"],
    "train": [*_AUDITED, "outputs/project", "outputs/tune/networks"],
    "baselines": [*_SPLITS, "outputs/embed", "outputs/project"],
    "infer": [*_FITS, "outputs/baselines", "outputs/finetune"],
    "evaluate": [*_FITS, *_INFERRED],
}
_OUTCOME_INPUTS = {
    "train": _AUDITED,
    "infer": [*_AUDITED, "outputs/train"],
    "evaluate": [*_AUDITED, *_INFERRED],
}

_RESULTS = [
    *("metrics.json", "report.html", "predictions.parquet", "method_predictions.parquet"),
    *("plots", "holes.csv"),
]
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
    settings, user_files, stages = study.settings, _user_files(study), {}
    is_outcome = bool(settings.data.outcome)
    params, inputs = (_OUTCOME_PARAMS, _OUTCOME_INPUTS) if is_outcome else (_PARAMS, _INPUTS)
    # Every other stage writes the folder outputs/NAME.
    outputs: dict[str, list[Any]] = {
        "generate": [*_AUDITED, "outputs/inputs.json"],
        "infer": ["outputs/infer", _persistent("model"), _persistent("deploy")],
        "evaluate": list(map(_persistent, _RESULTS + ["examples.html"] * (not is_outcome))),
    }
    for name in stage_names(settings):
        command, deps = f"recombo stage {name}", user_files.get(name, []) + inputs.get(name, [])
        if code_folder:
            deps += [f"{code_folder}/{path}" for path in _CODE.get(name, _FITTING_CODE)]
        else:
            command += f" --code {code_version(name)}"
        # A whole section covers its keys.
        keys = [k for k in params[name] if "." not in k or k.partition(".")[0] not in params[name]]
        if name == "generate" and settings.embed.prompt is not None:
            # With a prompt, the table of what is possible can add levels.
            keys.append("predict.possible")
            deps += possible_dependencies(study)
        stages[name] = {
            "cmd": command,
            "params": _yaml_list(list(dict.fromkeys(keys))),
            "deps": list(dict.fromkeys(deps)),
            "outs": _yaml_list(outputs.get(name, [f"outputs/{name}"])),
        }
    stages["evaluate"]["metrics"] = _yaml_list(["outputs/summary.json"])
    return stages


def _user_files(study: Study) -> dict[str, list[str]]:
    """The data, the encoder and the plug-ins that each stage reads."""
    data, encoder = data_dependencies(study), study.settings.embed.model
    plugins = [
        str(path.relative_to(study.folder) if path.is_relative_to(study.folder) else path)
        for path in study.plugin_sources()
    ]
    raw_inputs = data + plugins if is_import_path(encoder) else list(data)
    if (study.folder / Path(encoder).expanduser() / "config.json").is_file():
        raw_inputs.append(str(Path(encoder).expanduser()))
    return {
        "generate": data,
        "embed": raw_inputs,
        "tune": raw_inputs + plugins,
        "finetune": raw_inputs,
        "train": plugins,
        "baselines": plugins,
        "infer": possible_dependencies(study) + plugins,
    }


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
