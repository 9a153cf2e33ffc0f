"""Where runs are tracked, and what a served model may do."""

from typing import Annotated

from pydantic import Field

from recombo.core.settings.fields import Section, Text


class Tracking(Section):
    uri: str | None = Field(None, description="null: MLFLOW_TRACKING_URI, or else mlflow.db")
    experiment: Annotated[Text, Field(min_length=1)] = "recombo"


class Serving(Section):
    read_paths: bool = Field(False, description="whether a client may name the server's files")
