"""What MLflow logs with a stored model: its code, requirements and signature."""

import re
from importlib.metadata import requires, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType, Array

from recombo.core.files import PACKAGE
from recombo.core.sections import Serving
from recombo.data.design import Design
from recombo.data.kinds import KINDS
from recombo.data.readers.features import columns_of, has_named_columns
from recombo.data.writers import factor_titles
from recombo.model.files import read_model
from recombo.model.model import Model
from recombo.model.outcomes import DEFAULT_COVERAGE
from recombo.training.targets import TARGETS

# The dependencies of recombo that a logged model never imports.
_PIPELINE_PACKAGES = ("dvc", "jinja2", "matplotlib", "optuna", "pooch", "ray", "rich", "typer")
# A timm encoder needs these too. They are listed wherever they are installed.
_OPTIONAL_PACKAGES = ("timm", "torchvision")


def pyfunc_arguments(folder: Path, serving: Serving) -> dict[str, Any]:
    """The arguments of MLflow's `log_model` for the model that is stored in `folder`."""
    return {
        "python_model": str(Path(__file__).with_name("served_model.py")),
        "artifacts": {"bundle": str(folder)},
        "model_config": {"read_paths": serving.read_paths},
        "signature": _model_signature(folder, serving.input_schema),
        "code_paths": [str(PACKAGE)],
        # Drop local version suffixes such as "+cpu".
        "pip_requirements": [
            f"{name}=={version(name).partition('+')[0]}" for name in requirements()
        ],
    }


def requirements() -> list[str]:
    """The packages that a logged model needs. recombo itself is stored with it, as code."""
    names = [re.split(r"[\[<>=]", line)[0] for line in requires("recombo") or [] if ";" not in line]
    needed = [name for name in names if name not in _PIPELINE_PACKAGES]
    return [*needed, *filter(find_spec, _OPTIONAL_PACKAGES)]


def _model_signature(folder: Path, with_inputs: bool) -> ModelSignature:
    """MLflow enforces declared inputs, which rules out arrays and differently spelled names."""
    model = read_model(folder)
    if model.outcomes:
        return _outcome_signature(model.design, with_inputs)
    inputs = _input_schema(model) if with_inputs else None
    return ModelSignature(inputs, _output_schema(model), _parameter_schema(model))


def _outcome_signature(design: Design, with_inputs: bool) -> ModelSignature:
    factors = list(design.schema.factors)
    inputs = [*(ColSpec(AnyType(), name) for name in factors), ColSpec(AnyType(), "id", False)]
    numbers = [f"{name}_{suffix}" for name in design.outcomes for suffix in ("pred", "low", "high")]
    outputs = [
        *(ColSpec(DataType.string, name) for name in ("id", *factor_titles(factors, numbers))),
        *(ColSpec(DataType.double, name) for name in numbers),
        ColSpec(DataType.boolean, "seen_combination"),
    ]
    parameters = ParamSchema([ParamSpec("coverage", DataType.double, DEFAULT_COVERAGE)])
    return ModelSignature(Schema(inputs) if with_inputs else None, Schema(outputs), parameters)


def _parameter_schema(model: Model) -> ParamSchema | None:
    """The arguments of `predict`. A parameter has one type and a default, so -1 is not given."""
    if not TARGETS[model.target].predicts_levels:
        return None
    is_auto = isinstance(model.unseen_share, str)
    return ParamSchema(
        [
            ParamSpec("known", DataType.string, [], (-1,)),
            ParamSpec("unseen_share", DataType.double, -1.0),
            ParamSpec("estimate_unseen_share", DataType.boolean, is_auto),
            ParamSpec("coverage", DataType.double, 0.0),
        ]
    )


def _input_schema(model: Model) -> Schema | None:
    """The input columns. MLflow drops any others, so a model of an unnamed array declares none.

    Their type is Any, because MLflow would refuse a whole number for a double.
    """
    spec = model.schema.input
    kind = KINDS[spec.kind]
    is_required: dict[str | int, bool]
    if kind.has_units:
        if not has_named_columns(spec):
            return None
        is_required = {column.name: not column.categories for column in columns_of(spec)}
    else:
        files = ["base64"] if kind.suffixes else []
        # MLflow turns a plain list of inputs into the column 0, which must come first.
        is_required = dict.fromkeys([0, *files, *kind.expected_columns(spec)], False)
    for name in ("id", *model.schema.factors):
        is_required.setdefault(name, False)
    return Schema([ColSpec(AnyType(), name, required) for name, required in is_required.items()])


def _output_schema(model: Model) -> Schema:
    types = {"id": DataType.string}
    optional: dict[str, Any]
    if TARGETS[model.target].predicts_levels:
        for factor in model.schema.scored.factors:
            types |= {f"{factor}_pred": DataType.string, f"{factor}_confidence": DataType.double}
        types["seen_combination"] = DataType.boolean
        optional = dict.fromkeys(["confidence", "novelty", "unseen_share"], DataType.double)
        optional["prediction_set"] = Array(Array(DataType.string))
    else:
        types["target_pred"] = DataType.string
        optional = {"target_confidence": DataType.double}
    columns = [ColSpec(data_type, name) for name, data_type in types.items()]
    return Schema([*columns, *(ColSpec(kind, name, False) for name, kind in optional.items())])
