"""The `predict`, `tracking` and `serving` sections of params.yaml."""

from typing import Annotated

from pydantic import Field

from recombo.core.settings.fields import Auto, Section, Text


class Predict(Section):
    """What a model assumes about new rows. Changing it fits nothing again."""

    unseen_share: Auto | Annotated[float, Field(ge=0, le=1)] = Field(
        "auto", description="expected share of rows of unseen combinations"
    )
    possible: Text | None = Field(None, description="a table of the combinations that can occur")


class Tracking(Section):
    """Where MLflow logs the runs."""

    uri: str | None = Field(None, description="null: MLFLOW_TRACKING_URI, or else mlflow.db")
    experiment: Annotated[Text, Field(min_length=1)] = "recombo"


class Serving(Section):
    """What clients of a served model are allowed to do."""

    read_paths: bool = Field(False, description="whether a client may name the server's files")
    input_schema: bool = Field(True, description="whether MLflow checks the input columns")
