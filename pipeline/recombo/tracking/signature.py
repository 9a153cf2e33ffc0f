"""The MLflow signature of a stored model."""

from typing import Any

from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType, Array

from recombo.bundle import Bundle
from recombo.data.columns import columns_of, has_named_columns
from recombo.data.kinds import KINDS
from recombo.decision.unseen_share import CALIBRATED_SHARE
from recombo.models.targets import TARGETS


def model_signature(bundle: Bundle, with_inputs: bool) -> ModelSignature:
    """MLflow enforces declared inputs, which rules out arrays and differently spelled names."""
    inputs = _input_schema(bundle) if with_inputs else None
    return ModelSignature(inputs, _output_schema(bundle), _parameter_schema(bundle))


def _parameter_schema(bundle: Bundle) -> ParamSchema | None:
    """The arguments of `predict`. A parameter has one type and a default, so `auto` is a flag."""
    if not TARGETS[bundle.plan.model.target].predicts_levels:
        return None
    is_auto = isinstance(bundle.unseen_share, str)
    share = CALIBRATED_SHARE if is_auto else bundle.unseen_share
    return ParamSchema(
        [
            ParamSpec("known", DataType.string, [], (-1,)),
            ParamSpec("unseen_share", DataType.double, share),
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
