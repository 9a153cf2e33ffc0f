"""Every key of params.yaml, with its type and default. `auto` is resolved from the data."""

from typing import Any, Literal, get_args

from pydantic import Field, field_validator, model_validator

from recombo.core.sections import (
    Cluster,
    Count,
    Data,
    Embed,
    Finetune,
    Infer,
    Methods,
    ModelSettings,
    Predict,
    Search,
    Section,
    Serving,
    Split,
    Tracking,
    Train,
    Tune,
    as_list,
)
from recombo.core.space import check_space

# The values of methods.choose that exist only if the encoder is trained.
_FINETUNING_CHOICES = ("finetuned", "finetuned_mixed_effects", "joined_frozen")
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


class Settings(Section):
    """The validated contents of params.yaml."""

    seed: int = Field(0, ge=0, lt=2**31)
    repeats: Count = Field(1, description="repeat r uses seed + r")
    data: Data = Data.model_validate({})
    split: Split = Field(Split.model_validate({}), description="for your own data")
    embed: Embed = Embed.model_validate({})
    methods: Methods = Methods.model_validate({})
    model: ModelSettings = ModelSettings.model_validate({})
    finetune: Finetune = Field(Finetune.model_validate({}), description="tuning chooses each auto")
    tune: Tune = Tune.model_validate({})
    train: Train = Train.model_validate({})
    search: Search = Field(Search.model_validate({}), description="validation chooses each auto")
    infer: Infer = Infer.model_validate({})
    predict: Predict = Predict.model_validate({})
    cluster: Cluster = Cluster.model_validate({})
    ablations: list[Ablation] = Field([], description="all, or a list such as [no_noise, no_h]")
    tracking: Tracking = Tracking.model_validate({})
    serving: Serving = Serving.model_validate({})

    @field_validator("ablations", mode="before")
    @classmethod
    def _expand_all(cls, value: Any) -> Any:
        return list(get_args(Ablation)) if value in ("all", ["all"]) else as_list(value)

    @model_validator(mode="after")
    def _check_consistency(self) -> "Settings":
        if self.data.task and self.split != Split.model_validate({}):
            raise ValueError("split is set, but a built-in task has its own fixed split")
        self._check_target()
        if self.predict.possible and self.target in ("image", "sequence"):
            raise ValueError(f"predict.possible is set, but this study predicts a {self.target}")
        if self.embed.prompt is not None and (self.needs_raw_inputs or not self.is_cross_validated):
            raise ValueError(
                "embed.prompt needs your own labelled photos, and networks that read their "
                "features in place of the raw inputs"
            )
        choice = self.methods.choose
        if choice in _FINETUNING_CHOICES and not self.requires_finetuning:
            raise ValueError(
                f"methods.choose is {choice}; set model.finetune to true or to a number of layers"
            )
        if self.train.gpus not in ("auto", 0, self.train.workers):
            raise ValueError(
                f"train.gpus is {self.train.gpus} but train.workers is {self.train.workers}; "
                "each worker takes one GPU, so make them equal, or use 0 or auto"
            )
        for name, workers in (("train", self.train.workers), ("tune", self.tune.workers)):
            if self.train.batch_size != "auto" and self.train.batch_size < 2 * workers:
                raise ValueError(f"train.batch_size must give each of {name}.workers two rows")
        if self.tune.workers > 1 and self.tune.gpu_share not in ("auto", 1):
            raise ValueError("tune.gpu_share is for trials of one worker; make it 1")
        prior, has_own_f = self.model.level_prior, self.model.predictor != "auto"
        if prior is True and has_own_f:
            raise ValueError("model.level_prior is a built-in f, which model.predictor replaces")
        is_prior_off = prior is False or (prior == "auto" and self.model.recipe == "paper")
        if self.search.objective == "prior" and (is_prior_off or has_own_f):
            raise ValueError("search.objective is prior, which needs model.level_prior: true")
        check_space(self)
        return self

    @property
    def target(self) -> str:
        """What the model predicts: "labels", "input", "image", "sequence" or "outcome"."""
        if self.data.outcome:
            return "outcome"
        if self.data.has_sequences:
            return "sequence"
        default = "image" if self.data.task == "colored-shapes" else "labels"
        return default if self.model.target == "auto" else self.model.target

    @property
    def files(self) -> dict[str, str]:
        """The paths of all the user's files and folders, by dotted key."""
        paths = {f"data.{key}": path for key, path in self.data.files.items()}
        return paths | (
            {"predict.possible": self.predict.possible} if self.predict.possible else {}
        )

    @property
    def requires_finetuning(self) -> bool:
        """Whether the encoder must be trained whatever it costs, as opposed to `auto` or false."""
        return self.model.finetune not in ("auto", False)

    @property
    def is_cross_validated(self) -> bool:
        """If not, the published protocol applies: one validation split, no gate, and g, h and f."""
        return self.target == "labels" and not self.data.task

    @property
    def needs_raw_inputs(self) -> bool:
        """Whether the networks must read the inputs as they are stored."""
        model = self.model
        if model.inputs != "auto":
            return model.inputs == "raw"
        return (
            not self.is_cross_validated
            or model.encoder not in ("auto", "mlp", "linear")
            or model.composition not in ("auto", "sum", "interacting")
            or model.decoder != "mlp"
            or self.train.augment is True
        )

    def _check_target(self) -> None:
        """Reject settings that do not apply to a target other than labels."""
        if self.target == "labels":
            return
        model = self.model
        search = self.search
        is_set_by_key = {
            "model.seen_softmax": model.seen_softmax is True,
            "model.level_prior": model.level_prior is True,
            "model.predictor": model.predictor != "auto",
            "model.finetune": self.requires_finetuning,
            "data.known": bool(self.data.known),
            "data.unordered": bool(self.data.unordered) and self.target != "outcome",
            "search.objective": search.objective == "prior",
            "tune.metric": self.tune.metric not in ("balanced", "unseen"),
        }
        if self.target == "sequence":
            is_set_by_key |= {
                "split": self.split != Split.model_validate({}),
                "model.target": model.target != "auto",
                "model.encoder": model.encoder != "auto",
                "model.composition": model.composition != "auto",
                "model.replay": model.replay is True,
                "search.steps": search.steps not in ("auto", 0),
            }
        if self.target == "outcome":
            is_set_by_key |= {
                "model.target": model.target != "auto",
                "ablations": bool(self.ablations),
                "tune.space": bool(self.tune.space),
            }
        modes = {"sequence": "sequences", "outcome": "an outcome"}
        mode = modes.get(self.target, "training without labels")
        for key, is_set in is_set_by_key.items():
            if is_set:
                raise ValueError(f"{key} does not apply to {mode}; return it to its default")

    def to_params(self) -> dict[str, Any]:
        """Return the settings as nested dicts, with the keys of params.yaml."""
        return self.model_dump(by_alias=True)
