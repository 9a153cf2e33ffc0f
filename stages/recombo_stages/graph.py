"""A study's dvc.yaml. Each stage names only the params, data and code that it uses."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedSeq

from recombo.core.errors import RecomboError
from recombo.core.files import PACKAGE, remove, write_text
from recombo.core.params import dump_yaml
from recombo.experiment.study import Study
from recombo_stages import STAGES
from recombo_stages.user_files import data_dependencies

_CHECKOUT_CODE = "pipeline/recombo"
# A link to the installed package: an upgrade reruns what it affects, and dvc.lock holds no
# path of any one machine.
# Git tracks the link, because queued experiments run in a copy of the tracked files.
LINKED_CODE = ".recombo/code"

_SPLITS = ["data/splits", "data/repeats"]
_FITTING = ["core", "data", "models", "training", "search", "experiment"]
_SCHEDULE = [
    *(f"train.{key}" for key in ("steps", "batch_size", "learning_rate", "weight_decay")),
    *(f"train.{key}" for key in ("augment", "precision", "memory_mib")),
]


def _flow(items: list[str]) -> CommentedSeq:
    sequence = CommentedSeq(items)
    if len(", ".join(items)) <= 85:
        sequence.fa.set_flow_style()
    return sequence


def stage_definitions(study: Study, code: str) -> dict[str, dict[str, Any]]:
    raw = data_dependencies(study)
    plugins = [
        str(path.relative_to(study.folder) if path.is_relative_to(study.folder) else path)
        for path in study.plugin_sources()
    ]

    def stage(
        name: str, params: list[str], inputs: list[str], modules: list[str], outputs: list[str]
    ) -> dict[str, Any]:
        own = [f"{code}/{module}" for module in (f"steps/{name}.py", *modules)]
        return {
            "cmd": f"recombo stage {name}",
            "params": _flow(params),
            "deps": [*inputs, *own, *(plugins if "models" in modules else [])],
            "outs": _flow(outputs),
        }

    architecture = [
        f"model.{key}" for key in ("target", "recipe", "encoder", "decoder", "slot_size", "hidden")
    ]
    definitions = [
        stage(
            "generate",
            ["seed", "repeats", "data", "split"],
            raw,
            ["core", "data"],
            [*_SPLITS, "data/audit.json"],
        ),
        stage(
            "tune",
            ["seed", "repeats", "model", "tune", *_SCHEDULE],
            _SPLITS,
            _FITTING,
            ["outputs/tune"],
        ),
        stage(
            "train",
            ["repeats", "train", "ablations"],
            [*_SPLITS, "outputs/tune"],
            _FITTING,
            ["outputs/train"],
        ),
        stage(
            "infer",
            ["search", "infer", "ablations"],
            [*_SPLITS, "outputs/tune", "outputs/train"],
            [*_FITTING, "serving"],
            ["outputs/infer", "outputs/model", "outputs/deploy"],
        ),
        stage(
            "baselines",
            [
                "seed",
                "repeats",
                *architecture,
                "tune.trials",
                "tune.steps",
                *_SCHEDULE,
                "ablations",
            ],
            _SPLITS,
            _FITTING,
            ["outputs/baselines"],
        ),
        stage(
            "evaluate",
            ["search", "infer", "tracking"],
            [
                *_SPLITS,
                "data/audit.json",
                *(f"outputs/{n}" for n in ("tune", "train", "infer", "model", "baselines")),
            ],
            ["evaluation", "report"],
            ["outputs/predictions.parquet", "outputs/report.html", "outputs/plots"],
        )
        | {"metrics": _flow(["outputs/metrics.json"])},
    ]
    return dict(zip(STAGES, definitions, strict=True))


_PLOTS = [
    {"outputs/plots/methods.csv": {"template": "bar_horizontal", "x": "unseen", "y": "method"}},
    {"outputs/plots/loss.csv": {"x": "step", "y": "loss"}},
    {"outputs/plots/search.csv": {"x": "steps", "y": "val_unseen"}},
]


def refresh_graph(study: Study) -> None:
    """Brings recombo's stages up to date, and leaves all that the user added alone."""
    path = study.folder / "dvc.yaml"
    try:
        document = (YAML().load(path) if path.exists() else None) or {}
        stages = document.setdefault("stages", {})
    except (YAMLError, AttributeError):
        raise RecomboError(f"{path} is not a valid pipeline. Delete it; it is made anew.") from None
    wanted = stage_definitions(study, _code_folder(study.folder))
    if any(stages.get(name) != stage for name, stage in wanted.items()):
        stages.update(wanted)
        document.setdefault("plots", _PLOTS)
        write_text(path, dump_yaml(document))


def _code_folder(folder: Path) -> str:
    if (folder / _CHECKOUT_CODE).resolve() == PACKAGE.resolve():
        return _CHECKOUT_CODE
    link = folder / LINKED_CODE
    if link.resolve() != PACKAGE.resolve():
        link.parent.mkdir(exist_ok=True)
        remove(link)
        link.symlink_to(PACKAGE, target_is_directory=True)
    return LINKED_CODE
