"""Benchmarks the fine-tuning loop against transformers' `Trainer`, and against the matmul peak.

It needs no Ray, DVC, MLflow or pydantic. Labels are random, because speed does not depend on them.
"""

import json
import math
import os
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from common import DEVICE, matmul_peak, record, timed
from recombo.core.precision import wants_bf16
from recombo.core.storage import Storage
from recombo.data.pretrained.weights import EncoderSpec, fetch
from recombo.training.config import LossSpec, ModelSpec, TrainConfig
from recombo.training.finetuning.backbones import ALL_LAYERS, load_backbone
from recombo.training.finetuning.features import RowFile
from recombo.training.finetuning.loop import (
    COMPILE_STEPS,
    FinetuneConfig,
    FinetuneTrainer,
    LabelledRows,
)
from recombo.training.loop import run_interleaved

LEVELS = (4, 4)
WARM_UP_STEPS = 3


def encoder_spec(kind: str, name: str, **options: Any) -> EncoderSpec:
    revision = fetch(name, None)[1]
    return EncoderSpec(kind, name, revision, options)


def random_images(count: int, side: int) -> Iterable[np.ndarray]:
    rng = np.random.default_rng(0)
    return (rng.integers(0, 256, (side, side, 3), np.uint8) for _ in range(count))


def labelled_rows(folder: Path, arrays: Iterable[np.ndarray]) -> LabelledRows:
    file = RowFile.write(Storage(str(folder)), arrays)
    labels = np.random.default_rng(0).integers(0, LEVELS, (len(file.lengths), len(LEVELS)))
    return LabelledRows(file, False, np.arange(len(labels)), labels)


def plan_for(spec: EncoderSpec, width: int, batch_size: int, steps: int) -> FinetuneConfig:
    """All layers are trained, with slots, noise, the norm penalty and h."""
    model = ModelSpec("features", (width,), LEVELS, "linear", hidden=64)
    loss = LossSpec(0.1, 0.002, 0.1 / width, seen_softmax=True)
    head = TrainConfig(model, loss, 0, steps, batch_size, 1e-3, clip=1.0, precision="auto")
    return FinetuneConfig(spec, ALL_LAYERS, 1e-4, head)


def trainer_for(plan: FinetuneConfig, rows: LabelledRows, is_compiled: bool) -> FinetuneTrainer:
    with patch.dict(COMPILE_STEPS, {DEVICE: 0 if is_compiled else math.inf}):
        return FinetuneTrainer(plan, rows, DEVICE)


def compile_ratio(name: str, plan: FinetuneConfig, rows: LabelledRows) -> float:
    """Records compiled against eager steps, and returns the compiled rows per second."""
    eager_start, fit = timed(lambda: trainer_for(plan, rows, False))
    eager = rows_per_second(fit)
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache),
    ):
        torch.compiler.reset()
        seconds, fit = timed(lambda: trainer_for(plan, rows, True))
        seconds += timed(lambda: run_interleaved([fit.steps_until(WARM_UP_STEPS)]))[0]
        compiled = rows_per_second(fit)
    assert fit.is_compiled
    start = seconds - eager_start - WARM_UP_STEPS * plan.head.batch_size / eager
    saving = plan.head.batch_size * (1 / eager - 1 / compiled)
    repaid = f"after {start / saving:.0f} steps" if saving > 0 else "never"
    record(name, compiled / eager, f"its start of {start:.0f} s is repaid {repaid}")
    return compiled


def rows_per_second(fit: FinetuneTrainer) -> float:
    timed(lambda: run_interleaved([fit.steps_until(WARM_UP_STEPS)]))
    seconds, _ = timed(lambda: run_interleaved([fit.steps_until(fit.plan.steps)]))
    return (fit.plan.steps - WARM_UP_STEPS) * fit.plan.head.batch_size / seconds


class _Classifier(nn.Module):
    """The same network with the same trainable weights and no dropout, under a linear head."""

    def __init__(self, plan: FinetuneConfig) -> None:
        super().__init__()
        self.backbone = load_backbone(plan.encoder, plan.layers, DEVICE)
        for weight in self.backbone.trainable.values():
            weight.requires_grad_()
        self.head = nn.Linear(plan.head.model.shape[0], sum(LEVELS))

    def forward(self, values: Tensor, mask: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.backbone.eval()(values, mask)).split(LEVELS, 1)
        return {"loss": sum(map(nn.functional.cross_entropy, logits, labels.T))}


def trainer_rows_per_second(
    plan: FinetuneConfig, rows: LabelledRows, folder: Path, is_compiled: bool = False
) -> float:
    """`Trainer` gets the rows in memory and converted, and pads each batch to its longest row."""
    with rows.file.open() as read:
        arrays = list(map(torch.tensor, read(rows.indices)))

    def collate(indices: list[int]) -> dict[str, Tensor]:
        values = pad_sequence([arrays[index] for index in indices], batch_first=True)
        lengths = torch.from_numpy(rows.file.lengths[indices])
        mask = torch.arange(values.shape[1]) < lengths[:, None]
        return {"values": values, "mask": mask, "labels": torch.from_numpy(rows.labels[indices])}

    def seconds_for(steps: int) -> float:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=plan.head.batch_size,
            bf16=wants_bf16(plan.head.precision, torch.device(DEVICE)),
            use_cpu=DEVICE == "cpu",
            dataloader_num_workers=0 if DEVICE == "cpu" else 4,
            torch_compile=is_compiled,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        trainer = transformers.Trainer(_Classifier(plan), arguments, collate, rows.indices.tolist())
        trainer.remove_callback(transformers.PrinterCallback)
        return timed(trainer.train)[0]

    seconds_for(1)
    # The difference leaves out Trainer's start-up.
    seconds = seconds_for(plan.steps) - seconds_for(WARM_UP_STEPS)
    return (plan.steps - WARM_UP_STEPS) * plan.head.batch_size / seconds


def trainer_ratio(name: str, plan: FinetuneConfig, rows: LabelledRows, folder: Path) -> float:
    """Records the speedup over `Trainer`, and returns recombo's rows per second."""
    ours = rows_per_second(FinetuneTrainer(plan, rows, DEVICE))
    theirs = trainer_rows_per_second(plan, rows, folder)
    record(name, ours / theirs, f"{ours:.1f} rows/s against {theirs:.1f} for Trainer")
    return ours


def vit_base_ratios(folder: Path) -> None:
    """ViT-base at 224 pixels, with random weights, in a study's batches of 32, and of 256."""
    config = transformers.ViTConfig()
    transformers.ViTModel(config).save_pretrained(folder / "vit")
    (folder / "vit/preprocessor_config.json").write_text(json.dumps({"size": config.image_size}))
    spec = encoder_spec("image", str(folder / "vit"), side=config.image_size)
    rows = labelled_rows(folder / "rows", random_images(4000, config.image_size))
    plan = plan_for(spec, 2 * config.hidden_size, batch_size=256, steps=15)
    rate = trainer_ratio("gpu_finetune", plan, rows, folder)

    # A layer's matmuls: four projections, the MLP and attention. The backward pass doubles them.
    width, tokens = config.hidden_size, (config.image_size // config.patch_size) ** 2 + 1
    per_token = 4 * width**2 + 2 * width * config.intermediate_size + 2 * tokens * width
    flops = 3 * 2 * config.num_hidden_layers * tokens * per_token
    peak = matmul_peak(torch.bfloat16)
    summary = f"{rate * flops / 1e12:.0f} of {peak / 1e12:.0f} TFLOP/s in bf16"
    record("gpu_finetune_peak", rate * flops / peak, summary)

    small = replace(plan, head=replace(plan.head, batch_size=32, steps=103))
    rate = compile_ratio("gpu_compile_32", small, rows)
    record("gpu_finetune_peak_32", rate * flops / peak, f"{rate:.0f} rows/s in batches of 32")
    for name, is_compiled in (("gpu_finetune_32", False), ("gpu_finetune_32_compiled", True)):
        theirs = trainer_rows_per_second(small, rows, folder, is_compiled)
        record(name, rate / theirs, f"against {theirs:.0f} rows/s for Trainer")
