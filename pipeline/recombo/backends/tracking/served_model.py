"""The MLflow pyfunc model. MLflow stores this file as code, so nothing is pickled."""

import base64
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE
from mlflow.pyfunc import scoring_server
from mlflow.pyfunc.model import PythonModel
from mlflow.types import DataType

from recombo.core.errors import RecomboError
from recombo.data.kinds import KINDS
from recombo.data.schema import Schema
from recombo.model.outcome_predictor import OutcomePredictor
from recombo.model.predictor import load_predictor


class InvalidInputError(MlflowException, RecomboError):
    """MLflow's server shows its client the message of an MlflowException, and of no other."""


class RecomboModel(PythonModel):
    """Serves a stored recombo model. A client may send files as a `base64` column."""

    def load_context(self, context: Any) -> None:
        reads_paths = context.model_config["read_paths"]
        self._model = load_predictor(Path(context.artifacts["bundle"]), reads_paths)
        scoring_server.parse_csv_input = _parse_csv

    # Unannotated, because MLflow would enforce the hints as the model's input schema.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        try:
            if isinstance(self._model, OutcomePredictor):
                return self._model.predict(model_input, coverage=(params or {}).get("coverage"))
            inputs = _decode(model_input, self._model.stored.schema)
            return self._model.predict(
                inputs, **_arguments(params, self._model.stored.unseen_share)
            )
        except RecomboError as error:
            raise InvalidInputError(str(error), INVALID_PARAMETER_VALUE) from error


def _parse_csv(
    csv_input: Any, schema: Any = None, parse: Any = scoring_server.parse_csv_input
) -> Any:
    """Reads a text/csv request. MLflow's own `parse` fails on columns of the type Any."""
    if schema is None or all(isinstance(column.type, DataType) for column in schema.inputs):
        return parse(csv_input, schema)
    try:
        # As text, so that 007 and None stay levels.
        return pd.read_csv(csv_input, dtype=str, keep_default_na=False)
    except ValueError as error:
        raise InvalidInputError(
            f"The request is not CSV: {error}", INVALID_PARAMETER_VALUE
        ) from error


def _decode(model_input: Any, schema: Schema) -> Any:
    if not isinstance(model_input, pd.DataFrame):
        return model_input
    input_columns = set(model_input.columns) - {"id", *schema.factors}
    if not input_columns:
        kind = KINDS[schema.input.kind]
        example = "base64" if kind.suffixes else kind.expected_columns(schema.input)[0]
        # MLflow has dropped the columns that are not in the signature.
        raise RecomboError(f"The input has no column that the model reads, such as {example}.")
    if list(model_input.columns) == [0]:
        return model_input[0]
    if input_columns != {"base64"}:
        return model_input
    try:
        files = [base64.b64decode(text) for text in model_input["base64"]]
    except (ValueError, TypeError) as error:
        raise RecomboError(f"base64 should be a file's encoded contents ({error}).") from None
    return model_input.assign(base64=[{"bytes": file} for file in files])


def _arguments(params: dict[str, Any] | None, stored_share: float | str) -> dict[str, Any]:
    """The arguments of `Predictor.predict`, from the parameters of the model's signature."""
    if not params:
        return {}
    share = params["unseen_share"]
    if share == -1:
        number = 0.5 if stored_share == "auto" else stored_share
        share = "auto" if params["estimate_unseen_share"] else number
    return {
        "known": list(params["known"]),
        "unseen_share": share,
        "coverage": params["coverage"] or None,
    }


set_model(RecomboModel())
