"""Field types and the base class shared by the settings sections."""

import datetime
import numbers
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from recombo.core.import_paths import is_import_path

Auto = Literal["auto"]
Precision = Literal["auto", "fp32", "bf16"]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]


def _check_range(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError("should be [lowest, highest]")
    return bounds


def _number_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, numbers.Real | datetime.date) else value


def as_list(value: Any) -> Any:
    """Split a comma-separated string. Other values are returned unchanged."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def name_or_plugin(*names: str) -> AfterValidator:
    """Return a validator that accepts one of `names`, or an import path like module:Class."""

    def check(value: str) -> str:
        if value not in names and not is_import_path(value):
            raise ValueError(f"should be {', '.join(names)} or an import path like module:Class")
        return value

    return AfterValidator(check)


Range = Annotated[list[Positive], AfterValidator(_check_range)]
# Also accepts numbers and dates, because a level or a column can be named 3.
Text = Annotated[str, BeforeValidator(_number_as_text)]
Names = Annotated[list[Text], BeforeValidator(as_list)]


class Section(BaseModel):
    """Base class for settings: immutable, strictly typed, and rejecting unknown keys."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
