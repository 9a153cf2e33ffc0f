"""The MLflow signature of a stored model."""

from pathlib import Path
from typing import Any

from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType, Array

from recombo.bundle import Bundle, load_bundle
from recombo.data.design import Design
from recombo.data.kinds import KINDS
from recombo.data.readers.features import columns_of, has_named_columns
from recombo.models.targets import TARGETS
from recombo.outcomes.bundle import holds_outcomes, load_outcome_bundle
from recombo.outcomes.model import DEFAULT_COVERAGE
from recombo.serving.export import factor_titles


def model_signature(folder: Path, with_inputs: bool) -> ModelSignature:
    """MLflow enforces declared inputs, which rules out arrays and differently spelled names."""
    if holds_outcomes(folder):
        return _outcome_signature(load_outcome_bundle(folder).design, with_inputs)
    bundle = load_bundle(folder)
    inputs = _input_schema(bundle) if with_inputs else None
    return ModelSignature(inputs, _output_schema(bundle), _parameter_schema(bundle))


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


def _parameter_schema(bundle: Bundle) -> ParamSchema | None:
    """The arguments of `predict`. A parameter has one type and a default, so -1 is not given."""
    if not TARGETS[bundle.plan.model.target].predicts_levels:
        return None
    is_auto = isinstance(bundle.unseen_share, str)
    return ParamSchema(
        [
            ParamSpec("known", DataType.string, [], (-1,)),
            ParamSpec("unseen_share", DataType.double, -1.0),
            ParamSpec("estimate_unseen_share", DataType.boolean, is_auto),
            ParamSpec("coverage", DataType.double, 0.0),
        ]
    )


def _input_schema(bundle: Bundle) -> Schema | None:
    """The input columns. MLflow drops any others, so a model of an unnamed array declares none.

    Their type is Any, because MLflow would refuse a whole number for a double.
    """
    spec = bundle.schema.input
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
    for name in ("id", *bundle.schema.factors):
        is_required.setdefault(name, False)
    return Schema([ColSpec(AnyType(), name, required) for name, required in is_required.items()])


def _output_schema(bundle: Bundle) -> Schema:
    types = {"id": DataType.string}
    optional: dict[str, Any]
    if TARGETS[bundle.plan.model.target].predicts_levels:
        for factor in bundle.schema.scored.factors:
            types |= {f"{factor}_pred": DataType.string, f"{factor}_confidence": DataType.double}
        types["seen_combination"] = DataType.boolean
        optional = dict.fromkeys(["confidence", "novelty", "unseen_share"], DataType.double)
        optional["prediction_set"] = Array(Array(DataType.string))
    else:
        types["target_pred"] = DataType.string
        optional = {"target_confidence": DataType.double}
    columns = [ColSpec(data_type, name) for name, data_type in types.items()]
    return Schema([*columns, *(ColSpec(kind, name, False) for name, kind in optional.items())])
