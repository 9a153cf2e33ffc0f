"""A study's dvc.yaml. Each stage names only the params, data and code that it uses."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedSeq

from recombo.core.errors import RecomboError
from recombo.core.files import PACKAGE, remove, write_text
from recombo.core.params import dump_yaml
from recombo.core.settings import Settings
from recombo.core.settings.model import Model
from recombo.experiment.study import Study
from recombo_stages import STAGES
from recombo_stages.user_files import data_dependencies

_CHECKOUT_CODE = "pipeline/recombo"
# A link to the installed package: an upgrade reruns what it affects, and dvc.lock holds no
# path of any one machine.
# Git tracks the link, because queued experiments run in a copy of the tracked files.
LINKED_CODE = ".recombo/code"

_SPLITS = ["data/splits", "data/repeats"]
_FITTING = ["core", "data", "models", "training", "search", "methods", "experiment", "cluster"]
_STORING = [*_FITTING, "serving"]
_WORKING = [*_SPLITS, "outputs/project"]
# All that a plan for the networks follows, but for λ and α.
_PLAN = [
    *(
        f"model.{key}"
        for key in Model.model_fields
        if key not in ("alpha", "norm_weight", "inputs")
    ),
    *(f"train.{key}" for key in ("steps", "batch_size", "learning_rate", "weight_decay")),
    *(f"train.{key}" for key in ("augment", "precision", "memory_mib")),
    *("tune.trials", "tune.steps"),
]
_EVERY_STAGE = ["seed", "repeats"]
_ORIGIN = ["data.task", "data.path", "data.train"]


def _flow(items: list[str]) -> CommentedSeq:
    sequence = CommentedSeq(items)
    if len(", ".join(items)) <= 85:
        sequence.fa.set_flow_style()
    return sequence


def stage_definitions(study: Study, code: str) -> dict[str, dict[str, Any]]:
    raw = data_dependencies(study)
    folder = Path(study.settings.embed.model).expanduser()
    encoder = [str(folder)] * (study.folder / folder / "config.json").is_file()
    plugins = [
        str(path.relative_to(study.folder) if path.is_relative_to(study.folder) else path)
        for path in study.plugin_sources()
    ]

    def stage(
        name: str, params: list[str], inputs: list[str], folders: list[str], outputs: list[str]
    ) -> dict[str, Any]:
        step = f"steps/{name}" if (PACKAGE / "steps" / name).is_dir() else f"steps/{name}.py"
        is_fitting = name in ("tune", "train", "baselines", "infer")
        sections = {key for key in params if "." not in key}
        keys = [key for key in params if key in sections or key.partition(".")[0] not in sections]
        return {
            "cmd": f"recombo stage {name}",
            "params": _flow(list(dict.fromkeys(keys))),
            "deps": [
                *inputs,
                *(f"{code}/{own}" for own in (step, *folders)),
                *plugins * is_fitting,
            ],
            "outs": _flow(outputs),
        }

    fitting = [*_EVERY_STAGE, *_ORIGIN, "split.holdout", *_PLAN]
    with_start = [*fitting, "model.alpha", "model.lambda"]
    networks = [
        "model.target",
        "model.inputs",
        "model.encoder",
        "model.decoder",
        "model.composition",
    ]
    results = [f"outputs/{name}" for name in ("tune", "train", "infer")]
    definitions = [
        stage(
            "generate",
            [*_EVERY_STAGE, "data", "split"],
            raw,
            ["core", "data", "experiment/study.py"],
            [*_SPLITS, "data/audit.json", "outputs/inputs.json"],
        ),
        stage(
            "embed",
            ["data", "embed"],
            [*raw, *encoder, "outputs/inputs.json"],
            _FITTING,
            ["outputs/embed"],
        ),
        stage(
            "project",
            [*_EVERY_STAGE, *_ORIGIN, *networks, "train.augment", "methods.folds"],
            [*_SPLITS, "outputs/embed"],
            _FITTING,
            ["outputs/project"],
        ),
        stage("tune", [*with_start, "tune"], _WORKING, _STORING, ["outputs/tune"]),
        stage(
            "train",
            [*with_start, "train", "split.holdout", "ablations"],
            [*_WORKING, "data/audit.json", "outputs/tune"],
            _STORING,
            ["outputs/train"],
        ),
        stage(
            "baselines",
            [*fitting, "methods", "ablations"],
            _WORKING,
            _FITTING,
            ["outputs/baselines"],
        ),
        stage(
            "infer",
            [*fitting, "search", "infer", "methods", "train.refit", "split.holdout", "ablations"],
            [*_WORKING, "data/audit.json", "outputs/embed", *results[:2], "outputs/baselines"],
            [*_STORING, "evaluation"],
            ["outputs/infer", "outputs/model", "outputs/deploy"],
        ),
        stage(
            "evaluate",
            # The report prints them all, but where a study runs changes nothing.
            [name for name in Settings.model_fields if name != "cluster"],
            [
                *_WORKING,
                "data/audit.json",
                "outputs/embed",
                *results,
                "outputs/model",
                "outputs/deploy",
            ],
            [*_STORING, "evaluation", "report"],
            [f"outputs/{name}" for name in _RESULTS],
        )
        | {"metrics": _flow(["outputs/summary.json"])},
    ]
    return dict(zip(STAGES, definitions, strict=True))


_RESULTS = (
    "metrics.json",
    "report.html",
    "predictions.parquet",
    "method_predictions.parquet",
    "plots",
    "holes.csv",
)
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
        # Of the stages that are ready, DVC runs the one that is listed first.
        for name in [*wanted, *(name for name in list(stages) if name not in wanted)]:
            stages[name] = stages.pop(name)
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
