"""The MLflow pyfunc model. MLflow stores this file as code, so nothing is pickled."""

import base64
from typing import Any

from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

import recombo


class RecomboModel(PythonModel):
    def load_context(self, context: Any) -> None:
        self._predictor = recombo.load(context.artifacts["bundle"])

    # Unannotated, because MLflow would enforce the hints as the model's input schema.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        if list(getattr(model_input, "columns", [])) == ["base64"]:
            model_input = [base64.b64decode(text) for text in model_input["base64"]]
        return self._predictor.predict(model_input)


set_model(RecomboModel())
