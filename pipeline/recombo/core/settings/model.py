"""The `embed`, `methods`, `model`, `finetune` and `search` sections of params.yaml."""

from typing import Annotated, Literal

from pydantic import Field

from recombo.core.settings.fields import (
    Auto,
    Count,
    Names,
    NonNegative,
    Positive,
    Precision,
    Section,
    Text,
    name_or_plugin,
)


class Embed(Section):
    """The pretrained encoder that extracts features."""

    model: Text = Field(
        "auto", description="auto, none, a Hugging Face name, a folder or module:Class"
    )
    precision: Precision = "auto"
    level_names: Text = Field("auto", description="a text encoder for the names of the levels")


class Methods(Section):
    """Model selection: the methods to cross-validate, and the one to export."""

    compare: Names = Field([], description="further methods, as module:Class")
    choose: Text = Field("auto", description="the method of the stored model")
    folds: int = Field(8, ge=2, le=100, description="number of cross-validation folds")


class Model(Section):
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
