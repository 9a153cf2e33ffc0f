"""The `tune`, `train`, `infer` and `cluster` sections of params.yaml."""

from typing import Annotated, Literal

from pydantic import Field

from recombo.core.settings.fields import (
    Auto,
    Count,
    NonNegative,
    Positive,
    Precision,
    Range,
    Section,
    Text,
)

Share = Annotated[float, Field(gt=0, le=1)]


class Tune(Section):
    """Hyperparameter search over lambda (norm weight) and alpha (noise)."""

    trials: int = Field(6, ge=0, description="0 keeps the given lambda and alpha")
    steps: Auto | Count = Field("auto", description="training steps of one trial")
    wave: Count = Field(2, description="trials that run in parallel")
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
