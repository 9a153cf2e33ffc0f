"""The `data` section of params.yaml."""

import io
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from recombo.core.settings.fields import Auto, Names, Section, Text

Task = Literal[
    "overlapping-digits",
    "colored-digits",
    "compound-words",
    "colored-shapes",
    "scan-jump",
    "scan-turn-left",
    "scan-around-right",
    "scan-length",
    "scan-simple",
]
_KEYS_OF_OWN_DATA = (
    *("known", "nuisance", "session", "bins", "text"),
    *("outcome", "descriptors", "unordered"),
)
_KEYS_OF_CLASSIFYING = ("known", "nuisance", "session", "text", "features", "pattern", "labels")
# The cost grows with the number of permutations of the unordered factors.
MAX_UNORDERED = 4
# The value of `group` that says that rows are independent.
NO_GROUP = "none"


def _check_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise ValueError("should be an encoding that Python knows, such as gbk or cp1250") from None
    return name


def _check_bin_edges(edges: list[float]) -> list[float]:
    if not edges or edges != sorted(set(edges)):
        raise ValueError("should be edges in rising order")
    return edges


Bins = (
    Annotated[int, Field(ge=2, le=2000)] | Annotated[list[float], AfterValidator(_check_bin_edges)]
)


def _check_bounds(bounds: list[float | None]) -> list[float | None]:
    low, high = bounds if len(bounds) == 2 else (0, 0)
    if low is not None and high is not None and low >= high:
        raise ValueError("should be [lowest, highest], with null for no limit")
    return bounds


Bounds = Annotated[list[float | None], AfterValidator(_check_bounds)]


class Data(Section):
    """The dataset to use: a built-in task, the user's files, or files of sequence pairs."""

    task: Task | None = Field("overlapping-digits", description="null for your own data")
    source: Text | None = Field(None, description="digit tasks: mnist, or a folder of IDX files")
    rows: int = Field(60_000, ge=100, description="image tasks: training rows to compose")
    path: Text | None = Field(None, description="your table, array file or folder")
    factors: Names = Field([])
    known: Names = Field([], description="further factors, given for each new row")
    nuisance: Names = Field([], description="further factors, modelled and not scored")
    outcome: Names = Field([], description="numeric columns to predict from the factors")
    bounds: dict[Text, Bounds] = Field({}, description="an outcome's limits: {yield: [0, 100]}")
    descriptors: dict[Text, Text] | Text = Field(
        {}, description="numbers about the levels: {ligand: FILE}, or a folder"
    )
    unordered: Names = Field([], description="factors that share their levels, in any order")
    bins: dict[Text, Bins] = Field({}, description="{dose: 4} quantiles, or {dose: [1, 10]} edges")
    pattern: str | None = Field(None, description="labels in file names: {digit}_{speaker}.wav")
    labels: Text | None = Field(None, description="a table of labels for a folder or an array")
    features: Names | None = Field(None, description="globs for columns or arrays")
    text: Text | None = Field(None, description="a column of free text, as the input")
    group: Text | None = Field(None, description="COLUMN[:REGEX] that stays in one split, or none")
    session: Text | None = Field(None, description="the column of each row's day, batch or site")
    unlabelled: Literal["skip", "refuse"] = Field(
        "skip", description="skip or refuse rows that lack a label"
    )
    decimal: Literal["auto", ".", ","] = "auto"
    encoding: Annotated[Text, AfterValidator(_check_encoding)] | None = None
    sheet: Text | None = None
    image_size: Auto | Annotated[int, Field(ge=4, le=256)] = "auto"
    train: Text | None = Field(None, description="your sequence pairs to train on")
    test: Text | None = Field(None, description="your sequence pairs to test on")

    @property
    def files(self) -> dict[str, str]:
        """The paths of the user's files and folders, by settings key."""
        paths = {key: getattr(self, key) for key in ("path", "labels", "source", "train", "test")}
        if self.source == "mnist":
            del paths["source"]
        if isinstance(self.descriptors, str):
            paths["descriptors"] = self.descriptors
        else:
            paths |= {f"descriptors.{factor}": path for factor, path in self.descriptors.items()}
        return {key: path for key, path in paths.items() if path is not None}

    @property
    def all_factor_names(self) -> list[str]:
        """The names of all factors: the scored, the known and then the nuisance factors."""
        return [*self.scored_names, *self.known, *self.nuisance]

    @property
    def scored_names(self) -> list[str]:
        return [name for name in self.factors if name not in self.known]

    @property
    def grouping(self) -> str | None:
        """`group`, unless the user has declined one."""
        return None if self.group == NO_GROUP else self.group

    @property
    def has_sequences(self) -> bool:
        return self.train is not None or (self.task or "").startswith("scan-")

    @model_validator(mode="after")
    def _check_consistency(self) -> "Data":
        if (self.train is None) != (self.test is None):
            raise ValueError("needs train and test together, or neither")
        if sum(origin is not None for origin in (self.task, self.path, self.train)) != 1:
            raise ValueError("needs one of task, path, or train and test, with the others null")
        if self.source is not None and not (self.task or "").endswith("-digits"):
            raise ValueError("has a source, which only the digit tasks take; make it null")
        if self.path is not None:
            self._check_factors()
            self._check_outcome()
        elif given := [key for key in _KEYS_OF_OWN_DATA if getattr(self, key)]:
            raise ValueError(f"has {given[0]}, which needs a path")
        if unknown := [name for name in self.bins if name not in self.all_factor_names]:
            raise ValueError(f"has bins for {unknown[0]}, which is not a factor")
        if unknown := [name for name in self.bounds if name not in self.outcome]:
            raise ValueError(f"has bounds for {unknown[0]}, which is not in outcome")
        if self.text and (self.features or self.text in self.all_factor_names):
            raise ValueError(
                "has a text column, which must not be a factor or be used with features"
            )
        return self

    def _check_factors(self) -> None:
        names = self.all_factor_names
        if len(set(self.factors)) < len(self.factors) or len(set(names)) < 2 - bool(self.outcome):
            raise ValueError("needs two or more different names in factors, known and nuisance")
        if len(set(names)) < len(names):
            raise ValueError("names a column twice in factors, known and nuisance")
        if not self.scored_names:
            raise ValueError("needs a factor to predict: one that is neither known nor nuisance")
        # split.combinations and nested folders list their levels in the order of the factors.
        if names[: len(self.factors)] != self.factors:
            raise ValueError("has a known factor before another in factors; put the known last")
        if self.session in names:
            raise ValueError(
                f"has {self.session} as the session and as a factor. Make it the session alone, "
                "or a nuisance factor alone if its levels recur in new rows"
            )
        if self.unordered:
            self._check_unordered()

    def _check_unordered(self) -> None:
        if unknown := [name for name in self.unordered if name not in self.scored_names]:
            raise ValueError(f"has {unknown[0]} in unordered, which is not one of its factors")
        if not 2 <= len(set(self.unordered)) == len(self.unordered) <= MAX_UNORDERED:
            raise ValueError(f"needs 2 to {MAX_UNORDERED} different factors in unordered")
        if binned := [name for name in self.unordered if name in self.bins]:
            raise ValueError(f"has bins for {binned[0]}, which shares its levels; remove them")

    def _check_outcome(self) -> None:
        if not self.outcome:
            if self.descriptors:
                raise ValueError("has descriptors, which need an outcome")
            return
        if given := [key for key in _KEYS_OF_CLASSIFYING if getattr(self, key)]:
            raise ValueError(
                f"has {given[0]}, which does not apply to an outcome. Name every column that "
                "affects the outcome in factors"
            )
        names = [name.casefold() for name in (*self.outcome, *self.factors)]
        if twice := [name for name in self.outcome if names.count(name.casefold()) > 1]:
            raise ValueError(f"names {twice[0]} twice in outcome and factors")
