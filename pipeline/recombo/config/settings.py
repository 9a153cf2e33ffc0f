"""Every key of params.yaml, with its type and default. `auto` is resolved from the data."""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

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
Ablation = Literal[
    "no_noise",
    "no_norm",
    "no_entropy",
    "no_h",
    "no_search",
    "no_memory",
    "paper",
    "only_seen_softmax",
    "only_level_prior",
    "only_replay",
    "plain_seen_softmax",
]
Auto = Literal["auto"]
Precision = Literal["auto", "fp32", "bf16"]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]


def _ascending(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError("should be [lowest, highest]")
    return bounds


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _as_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _name_or_plugin(*names: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in names and not re.fullmatch(r"\w+(\.\w+)*:\w+", value):
            raise ValueError(f"should be {', '.join(names)} or an import path like module:Class")
        return value

    return AfterValidator(check)


Range = Annotated[list[Positive], AfterValidator(_ascending)]
# A level or a column may well be named 3.
Text = Annotated[str, BeforeValidator(_number_as_text)]
Names = Annotated[list[Text], BeforeValidator(_as_list)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Data(Section):
    task: Task | None = Field("overlapping-digits", description="null for your own data")
    source: Text | None = Field(None, description="digit tasks: mnist, or a folder of IDX files")
    rows: int = Field(60_000, ge=100, description="image tasks: training rows to compose")
    path: Text | None = Field(None, description="your table, array file or folder")
    factors: Names = []
    pattern: str | None = Field(None, description="labels in file names: {digit}_{speaker}.wav")
    labels: Text | None = Field(None, description="a table of labels for a folder or an array")
    features: Names | None = Field(None, description="globs for columns or arrays")
    group: Text | None = Field(None, description="COLUMN or COLUMN:REGEX; stays in one split")
    unlabelled: Literal["skip", "refuse"] = Field("skip", description="rows that lack a label")
    decimal: Literal["auto", ".", ","] = "auto"
    sheet: Text | None = None
    image_size: Auto | Annotated[int, Field(ge=4, le=256)] = "auto"
    train: Text | None = Field(None, description="your sequence pairs to train on")
    test: Text | None = Field(None, description="and those to test on")

    @property
    def files(self) -> dict[str, str]:
        """The keys that name a file or folder of the user's."""
        given = {key: getattr(self, key) for key in ("path", "labels", "source", "train", "test")}
        return {k: v for k, v in given.items() if v is not None and (k, v) != ("source", "mnist")}

    @property
    def has_sequences(self) -> bool:
        return self.train is not None or (self.task or "").startswith("scan-")

    @model_validator(mode="after")
    def _one_origin(self) -> "Data":
        if (self.train is None) != (self.test is None):
            raise ValueError("needs train and test together, or neither")
        if sum(origin is not None for origin in (self.task, self.path, self.train)) != 1:
            raise ValueError("needs one of task, path, or train and test, with the others null")
        if self.source is not None and not (self.task or "").endswith("-digits"):
            raise ValueError("has a source, which only the digit tasks take; make it null")
        if self.path is not None and len(set(self.factors)) < max(2, len(self.factors)):
            raise ValueError("needs two or more different names in factors")
        return self


class Split(Section):
    holdout: Literal["random", "list", "corner", "column"] = "random"
    share: float = Field(0.25, gt=0, lt=1, description="random, corner: share of the combinations")
    combinations: list[list[Text] | dict[Text, Text]] = Field([], description="list: [[a, b], ...]")
    column: Text | None = Field(None, description="column: says train, val or test")

    @model_validator(mode="after")
    def _complete(self) -> "Split":
        for holdout, key in (("list", "combinations"), ("column", "column")):
            if (self.holdout == holdout) != bool(getattr(self, key)):
                raise ValueError(f"needs holdout: {holdout} and {key} together, or neither")
        return self


class Model(Section):
    target: Literal["auto", "labels", "input"] = Field(
        "auto", description="input: Y = X, no labels"
    )
    recipe: Literal["auto", "full", "paper"] = Field("auto", description="full has the additions")
    seen_softmax: Auto | bool = "auto"
    level_prior: Auto | bool = "auto"
    replay: Auto | bool = "auto"
    alpha: Auto | NonNegative = Field("auto", description="noise; tuning starts here")
    norm_weight: Auto | NonNegative = Field(
        "auto", alias="lambda", description="norm weight; tuning starts here"
    )
    reconstruction_weight: Auto | Positive = "auto"
    prediction_weight: Auto | Positive = "auto"
    encoder: Annotated[str, _name_or_plugin("auto", "mlp", "conv")] = "auto"
    decoder: Literal["mlp", "conv"] = "mlp"
    composition: Annotated[
        str,
        _name_or_plugin("auto", "sum", "bounded_sum", "mask_color", "mask_tint", "concatenation"),
    ] = "auto"
    slot_size: Auto | Annotated[int, Field(ge=1, le=4096)] = "auto"
    hidden: Auto | Annotated[int, Field(ge=1, le=16384)] = "auto"
    memory: Count = Field(1000, description="training rows whose slots are kept")


class Tune(Section):
    trials: int = Field(6, ge=0, description="0 keeps the given lambda and alpha")
    steps: Auto | Count = Field("auto", description="of one trial")
    wave: Count = Field(2, description="trials of a repeat that run at once")
    lambda_range: Auto | Range = "auto"
    alpha_range: Auto | Range = "auto"
    workers: Count = Field(1, description="DDP workers of one trial")
    gpu_share: float = Field(1.0, gt=0, le=1, description="of a GPU, for a one-worker trial")


class Train(Section):
    steps: Auto | Count = "auto"
    batch_size: Auto | Annotated[int, Field(ge=2, le=65536, multiple_of=2)] = Field(
        "auto", description="over all workers"
    )
    learning_rate: Auto | Positive = "auto"
    weight_decay: NonNegative = 0.01
    augment: Auto | bool = Field("auto", description="audio only")
    workers: Count = 1
    gpus: Auto | Annotated[int, Field(ge=0)] = Field("auto", description="0, or one a worker")
    threads: Count = Field(1, description="CPU cores a worker")
    precision: Precision = "auto"
    memory_mib: Count = Field(256, description="larger data is streamed")
    checkpoint_every: Count = 500
    refit: bool = Field(False, description="also fit on all the data, into outputs/deploy")


class Search(Section):
    objective: Literal["auto", "memory", "prior", "reconstruction"] = "auto"
    steps: Auto | Annotated[int, Field(ge=0)] = "auto"
    weight: Auto | NonNegative = Field("auto", description="of the memory or prior term")
    optimizer: Literal["auto", "adam", "newton"] = "auto"
    learning_rate: Auto | Positive = "auto"
    stride: Auto | Annotated[float, Field(gt=0, le=1)] = Field(
        "auto", description="share of the way from g(X) to the search's end"
    )
    early_stop: Auto | bool = Field("auto", description="each row stops when it has converged")


class Infer(Section):
    actors: Auto | Count = "auto"
    gpus: Auto | Annotated[int, Field(ge=0)] = Field("auto", description="shared by the actors")
    precision: Precision = "auto"


class Cluster(Section):
    address: Text | None = Field(None, description="auto, or HOST:PORT; null starts a private Ray")
    storage: Text | None = Field(None, description="a path or s3:// URI that every node can reach")
    code: Literal["upload", "image"] = Field("upload", description="how workers get recombo")
    wait: NonNegative = Field(600, description="seconds to wait for an autoscaler")


class Tracking(Section):
    uri: str | None = Field(None, description="null: MLFLOW_TRACKING_URI, or else mlflow.db")
    experiment: Annotated[Text, Field(min_length=1)] = "recombo"


class Settings(Section):
    seed: int = Field(0, ge=0, lt=2**31)
    repeats: Count = Field(1, description="repeat r uses seed + r")
    data: Data = Data.model_validate({})
    split: Split = Field(Split.model_validate({}), description="for your own data")
    model: Model = Model.model_validate({})
    tune: Tune = Tune.model_validate({})
    train: Train = Train.model_validate({})
    search: Search = Field(Search.model_validate({}), description="validation chooses each auto")
    infer: Infer = Infer.model_validate({})
    cluster: Cluster = Cluster.model_validate({})
    ablations: list[Ablation] = Field([], description="all, or a list such as [no_noise, no_h]")
    tracking: Tracking = Tracking.model_validate({})

    @field_validator("ablations", mode="before")
    @classmethod
    def _expand_all(cls, value: Any) -> Any:
        return list(get_args(Ablation)) if value in ("all", ["all"]) else _as_list(value)

    @model_validator(mode="after")
    def _consistent(self) -> "Settings":
        if self.data.task and self.split != Split.model_validate({}):
            raise ValueError("split is set, but a built-in task has its own fixed split")
        self._check_target()
        if self.train.gpus not in ("auto", 0, self.train.workers):
            raise ValueError(
                f"train.gpus is {self.train.gpus} but train.workers is {self.train.workers}; "
                "each worker takes one GPU, so make them equal, or use 0 or auto"
            )
        for name, workers in (("train", self.train.workers), ("tune", self.tune.workers)):
            if self.train.batch_size != "auto" and self.train.batch_size < 2 * workers:
                raise ValueError(f"train.batch_size must give each of {name}.workers two rows")
        if self.tune.workers > 1 and self.tune.gpu_share < 1:
            raise ValueError("tune.gpu_share is for trials of one worker; make it 1")
        prior = self.model.level_prior
        if self.search.objective == "prior" and (
            prior is False or (prior == "auto" and self.model.recipe == "paper")
        ):
            raise ValueError("search.objective is prior, which needs model.level_prior: true")
        return self

    @property
    def target(self) -> str:
        """What Y is: labels, input, image or sequence."""
        if self.data.has_sequences:
            return "sequence"
        own = "image" if self.data.task == "colored-shapes" else "labels"
        return own if self.model.target == "auto" else self.model.target

    def _check_target(self) -> None:
        model, search = self.model, self.search
        given = {
            "model.seen_softmax": model.seen_softmax is True,
            "model.level_prior": model.level_prior is True,
            "search.objective": search.objective == "prior",
        }
        if self.target == "sequence":
            given |= {
                "split": self.split != Split.model_validate({}),
                "model.target": model.target != "auto",
                "model.encoder": model.encoder != "auto",
                "model.composition": model.composition != "auto",
                "model.replay": model.replay is True,
                "search.steps": search.steps not in ("auto", 0),
            }
        if self.target != "labels" and (keys := [key for key, is_set in given.items() if is_set]):
            what = "sequences" if self.target == "sequence" else "training without labels"
            raise ValueError(f"{keys[0]} does not apply to {what}; return it to its default")

    def to_params(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)
