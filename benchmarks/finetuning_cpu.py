"""Benchmarks fine-tuning on CPU cores: against `Trainer`, on two workers, and on more rows."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pandas as pd
import torch

from common import record
from finetuning_speed import (
    compile_ratio,
    encoder_spec,
    labelled_rows,
    plan_for,
    random_images,
    rows_per_second,
    trainer_ratio,
)
from recombo.backends.cluster.workers import prepare_process
from recombo.training.finetuning.backbones import ALL_LAYERS, load_backbone
from recombo.training.finetuning.loop import FinetuneConfig, FinetuneTrainer, LabelledRows
from scale import measure_in_new_process

IMAGE_SIDE = 112


def worker_speed(
    plan: FinetuneConfig, rows: LabelledRows, rendezvous: Path, rank: int, workers: int
) -> float:
    """The rows per second of the whole group, as one of its DDP workers sees it."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    prepare_process(use_gpu=False)
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=workers
    )
    return rows_per_second(FinetuneTrainer(plan, rows, "cpu", rank, workers))


def workers_ratio(name: str, plan: FinetuneConfig, rows: LabelledRows, folder: Path) -> None:
    speeds = []
    for workers in (1, 2):
        arguments = (plan, rows, folder / f"{name}-{workers}")
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            ranks = [pool.submit(worker_speed, *arguments, r, workers) for r in range(workers)]
            speeds.append(min(rank.result() for rank in ranks))
    record(name, speeds[1] / speeds[0], f"{speeds[1]:.1f} against {speeds[0]:.1f} rows/s")


def train(plan: FinetuneConfig, rows: LabelledRows) -> None:
    rows_per_second(FinetuneTrainer(plan, rows))


def main(folder: Path) -> None:
    prepare_process(use_gpu=False)
    spec = encoder_spec("document", "sentence-transformers/all-MiniLM-L6-v2")
    texts = pd.read_csv(Path(os.environ["RECOMBO_DATA"], "cebab/food_service.csv"))["text"]
    tokenize = load_backbone(spec, ALL_LAYERS, "cpu").to_array
    rows = labelled_rows(folder / "texts", map(tokenize, texts))
    plan = plan_for(spec, width=384, batch_size=32, steps=23)
    trainer_ratio("finetune_text", plan, rows, folder)
    compile_ratio("finetune_text_compiled", plan, rows)
    workers_ratio("finetune_text_workers", plan, rows, folder)

    spec = encoder_spec("image", "facebook/dinov2-small", side=IMAGE_SIDE)
    plan = plan_for(spec, width=768, batch_size=32, steps=8)
    few, many = (
        labelled_rows(folder / str(count), random_images(count, IMAGE_SIDE))
        for count in (5000, 50_000)
    )
    trainer_ratio("finetune_images", plan, few, folder)
    compile_ratio("finetune_images_compiled", plan, few)
    workers_ratio("finetune_images_workers", plan, few, folder)
    small, large = (measure_in_new_process(train, plan, rows)["memory"] for rows in (few, many))
    record("finetune_memory", large / small, f"{large:.0f} MiB for ten times the rows, {small:.0f}")
