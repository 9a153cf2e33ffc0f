"""The MLflow pyfunc model. MLflow stores this file as code, so nothing is pickled."""

import base64
from typing import Any

from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

from recombo.core.errors import RecomboError
from recombo.serving.predictor import Predictor


class RecomboModel(PythonModel):
    def load_context(self, context: Any) -> None:
        reads_paths = context.model_config["read_paths"]
        self._predictor = Predictor(context.artifacts["bundle"], reads_paths=reads_paths)

    # Unannotated, because MLflow would enforce the hints as the model's input schema.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        if set(getattr(model_input, "columns", [])) - {"id"} == {"base64"}:
            try:
                files = [base64.b64decode(text) for text in model_input["base64"]]
            except (ValueError, TypeError) as error:
                raise RecomboError(
                    f"base64 should be a file's encoded contents ({error})."
                ) from None
            model_input = model_input.assign(base64=[{"bytes": file} for file in files])
        return self._predictor.predict(model_input)


set_model(RecomboModel())
