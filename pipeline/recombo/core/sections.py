"""The sections of params.yaml."""

import datetime
import io
import numbers
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from recombo.core.plugins import is_import_path

Auto = Literal["auto"]
Precision = Literal["auto", "fp32", "bf16"]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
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
    *("outcome", "descriptors", "unordered", "ordered"),
)
_KEYS_OF_CLASSIFYING = ("known", "nuisance", "session", "text", "features", "pattern", "labels")
# The cost grows with the number of permutations of the unordered factors.
MAX_UNORDERED = 4
# The value of `group` that says that rows are independent.
NO_GROUP = "none"
Share = Annotated[float, Field(gt=0, le=1)]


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
    ordered: Names | dict[Text, Names] = Field(
        [], description="factors with an order: [dose], or {size: [S, M, L]}"
    )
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
        if self.ordered:
            raise ValueError(
                "has ordered, but an outcome uses numeric levels as they are. Give any other "
                "order as descriptors"
            )
        if given := [key for key in _KEYS_OF_CLASSIFYING if getattr(self, key)]:
            raise ValueError(
                f"has {given[0]}, which does not apply to an outcome. Name every column that "
                "affects the outcome in factors"
            )
        names = [name.casefold() for name in (*self.outcome, *self.factors)]
        if twice := [name for name in self.outcome if names.count(name.casefold()) > 1]:
            raise ValueError(f"names {twice[0]} twice in outcome and factors")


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


class Embed(Section):
    """The pretrained encoder that extracts features."""

    model: Text = Field(
        "auto", description="auto, none, a Hugging Face name, a folder or module:Class"
    )
    precision: Precision = "auto"
    prompt: Text | None = Field(
        None, description="for an image-text encoder: a photo of {colour} {article}"
    )
    level_names: Text = Field("auto", description="a text encoder for the names of the levels")


class Methods(Section):
    """Model selection: the methods to cross-validate, and the one to export."""

    compare: Names = Field([], description="further methods, as module:Class")
    choose: Text = Field("auto", description="the method of the stored model")
    folds: int = Field(8, ge=2, le=100, description="number of cross-validation folds")


class ModelSettings(Section):
    """Architecture and loss of the networks g, h and f."""

    target: Literal["auto", "labels", "input"] = Field(
        "auto", description="`input` trains without labels, as an autoencoder"
    )
    inputs: Literal["auto", "raw", "features"] = Field(
        "auto", description="raw inputs or features, for the networks"
    )
    finetune: Auto | bool | Count = Field(
        "auto", description="train the pretrained encoder: true, false or a number of top layers"
    )
    recipe: Literal["auto", "full", "paper"] = Field(
        "auto", description="`paper`, or `full` with three additions"
    )
    seen_softmax: Auto | bool = "auto"
    level_prior: Auto | bool = "auto"
    replay: Auto | bool = "auto"
    alpha: Auto | NonNegative = Field("auto", description="noise on the slots; tuning starts here")
    norm_weight: Auto | NonNegative = Field(
        "auto", alias="lambda", description="norm penalty; tuning starts here"
    )
    reconstruction_weight: Auto | Positive = "auto"
    prediction_weight: Auto | Positive = "auto"
    encoder: Annotated[str, name_or_plugin("auto", "mlp", "conv", "linear")] = "auto"
    decoder: Literal["mlp", "conv"] = "mlp"
    predictor: Annotated[str, name_or_plugin("auto")] = "auto"
    composition: Annotated[
        str,
        name_or_plugin(
            "auto", "sum", "interacting", "bounded_sum", "mask_color", "mask_tint", "concatenation"
        ),
    ] = "auto"
    slot_size: Auto | Annotated[int, Field(ge=1, le=4096)] = "auto"
    hidden: Auto | Annotated[int, Field(ge=1, le=16384)] = "auto"
    memory: Auto | Count = Field("auto", description="training rows whose slots are kept")


class Finetune(Section):
    """How the pretrained encoder is trained, if `model.finetune` asks for that."""

    epochs: Auto | Positive = "auto"
    batch_size: int = Field(32, ge=1, le=65536, description="over all workers")
    micro_batch_size: Auto | Count = Field("auto", description="rows at a time; lower saves memory")
    learning_rate: Auto | Positive = Field("auto", description="the encoder's peak learning rate")
    alpha: Auto | NonNegative = "auto"
    norm_weight: Auto | NonNegative = Field("auto", alias="lambda")
    augment: Auto | bool = "auto"
    folds: int = Field(3, ge=2, le=100, description="folds that get a fine-tuned encoder")


class Search(Section):
    """Test-time optimisation of the hidden representation of each input."""

    objective: Literal["auto", "memory", "prior", "reconstruction"] = "auto"
    steps: Auto | Annotated[int, Field(ge=0)] = "auto"
    weight: Auto | NonNegative = Field("auto", description="weight of the memory or prior term")
    optimizer: Literal["auto", "adam", "newton"] = "auto"
    learning_rate: Auto | Positive = "auto"
    stride: Auto | Annotated[float, Field(gt=0, le=1)] = Field(
        "auto", description="fraction of the search's change that is kept"
    )
    early_stop: Auto | bool = Field("auto", description="each row stops when it has converged")


def _flatten_space(space: Any) -> Any:
    """DVC's `-S +tune.space.model.hidden=[8,16]` writes a dotted key as nested ones."""
    if not isinstance(space, dict):
        return {} if space is None else space
    flat: dict[str, Any] = {}
    for key, entry in space.items():
        is_section = key in ("model", "train", "finetune") and isinstance(entry, dict)
        flat |= {f"{key}.{name}": v for name, v in entry.items()} if is_section else {key: entry}
    return flat


class Tune(Section):
    """The hyperparameter search."""

    trials: int = Field(6, ge=0, description="0 keeps the given settings")
    space: Annotated[dict[str, Any], BeforeValidator(_flatten_space)] = Field(
        {}, description="{model.slot_size: [8, 16]}; {} is lambda, alpha and the learning rate"
    )
    metric: Literal["balanced", "area", "unseen", "worst_combination"] = "balanced"
    steps: Auto | Count = Field("auto", description="training steps of a trial that is not stopped")
    wave: Count = Field(4, description="the most trials that run in parallel")
    lambda_range: Auto | Range = "auto"
    alpha_range: Auto | Range = "auto"
    workers: Count = Field(1, description="DDP workers of one trial")
    gpu_share: Auto | Share = Field("auto", description="share of a GPU for a one-worker trial")


class Train(Section):
    """Optimiser settings and compute resources for training."""

    steps: Auto | Count = "auto"
    batch_size: Auto | Annotated[int, Field(ge=2, le=65536, multiple_of=2)] = Field(
        "auto", description="over all workers"
    )
    learning_rate: Auto | Positive = "auto"
    weight_decay: NonNegative = 0.01
    augment: Auto | bool = Field("auto", description="audio only")
    workers: Count = 1
    gpus: Auto | Annotated[int, Field(ge=0)] = Field("auto", description="0, or one per worker")
    gpu_share: Auto | Share = Field("auto", description="share of a GPU for a one-worker fit")
    threads: Count = Field(1, description="CPU cores per worker")
    precision: Precision = "auto"
    memory_mib: Count = Field(256, description="larger data is streamed")
    checkpoint_every: Count = 500
    refit: Auto | bool = Field("auto", description="also fit on all the data, into outputs/deploy")


class Infer(Section):
    """Compute resources for batch inference."""

    actors: Auto | Count = "auto"
    gpus: Auto | Annotated[int, Field(ge=0)] = Field(
        "auto", description="GPUs that the actors share"
    )
    precision: Precision = "auto"


class Cluster(Section):
    """The Ray cluster to run on, and its shared storage."""

    address: Text | None = Field(None, description="auto, or HOST:PORT; null starts a private Ray")
    storage: Text | None = Field(None, description="a path or s3:// URI that every node can reach")
    code: Literal["upload", "image"] = Field("upload", description="how workers get recombo")
    wait: NonNegative = Field(600, description="seconds to wait for an autoscaler")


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
