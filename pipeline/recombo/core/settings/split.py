"""The `split` section of params.yaml."""

from typing import Literal

from pydantic import Field, model_validator

from recombo.core.settings.fields import Section, Text


class Split(Section):
    """Which combinations of factor levels are held out for testing."""

    holdout: Literal["random", "list", "corner", "column", "like_holes", "none"] = "random"
    share: float = Field(0.25, gt=0, lt=1, description="share of the combinations to hold out")
    combinations: list[list[Text] | dict[Text, Text]] = Field(
        [], description="for holdout: list, as [[a, b], ...]"
    )
    column: Text | None = Field(None, description="for holdout: column; says train, val or test")

    @model_validator(mode="after")
    def _check_consistency(self) -> "Split":
        for holdout, key in (("list", "combinations"), ("column", "column")):
            if (self.holdout == holdout) != bool(getattr(self, key)):
                raise ValueError(f"needs holdout: {holdout} and {key} together, or neither")
        return self
