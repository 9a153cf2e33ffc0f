"""How time and a worker's memory grow from 200,000 rows to 2,000,000, at the default settings."""

import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from common import record, timed
from recombo.cluster.worker import prepare_process
from recombo.core.params import settings_from
from recombo.core.record import quietly
from recombo.data.schema import FINAL_FIT, TESTS
from recombo.experiment.study import Study
from recombo.experiment.study_data import for_workers, planner_for
from recombo.search.answers import LocalSearcher
from recombo.search.objective import SearchSpec
from recombo.steps.generate import generate
from recombo.training.loop import fit_model
from recombo.training.plan import FitPlan

SIZES, FEATURES, BATCH = (200_000, 2_000_000), 64, 512


def write_rows(folder: Path, rows: int) -> Study:
    """Sorted by label, as real exports often are."""
    random = np.random.default_rng(0)
    a, b = np.divmod(np.arange(rows) * 100 // rows, 10)
    parts = random.standard_normal((2, 10, FEATURES), np.float32)
    inputs = parts[0, a] + parts[1, b] + random.standard_normal((rows, FEATURES), np.float32)
    folder.mkdir()
    np.save(folder / "x.npy", inputs)
    np.savez(folder / "labels.npz", a=a, b=b)
    given = {"data.path": "x.npy", "data.labels": "labels.npz", "data.factors": "a,b"}
    return Study(folder, settings_from({**given, "train.batch_size": BATCH, "model.hidden": 64}))


def plan_of(study: Study, steps: int) -> FitPlan:
    longer = study.settings.train.model_copy(update={"steps": steps})
    planner = planner_for(
        Study(study.folder, study.settings.model_copy(update={"train": longer})), 0
    )
    return planner.plan(variant := planner.variants()[0], *planner.start(variant), 0)


def split(study: Study, _plan: None) -> None:
    generate(study, quietly)


def train(study: Study, plan: FitPlan) -> None:
    fit_model(plan, for_workers(study, 0, FINAL_FIT))


def search(study: Study, plan: FitPlan) -> None:
    searcher = LocalSearcher(fit_model(plan, study.splits.shards(0, ["val_seen"], 8)))
    for shard in study.splits.shards(0, TESTS).input_shards():
        searcher(shard.read(), [SearchSpec(5)])


def measured(work: Callable[..., None], *arguments: object) -> tuple[float, float]:
    prepare_process(use_gpu=False)
    seconds = timed(lambda: work(*arguments))[0]
    return seconds, int(
        re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    ) / 1024


def main(folder: Path) -> None:
    """Each piece of work has a fresh process. Training takes one epoch."""
    figures: dict[str, list[tuple[float, float]]] = {"generate": [], "train": [], "search": []}
    for rows in SIZES:
        study = write_rows(folder / str(rows), rows)
        for name, work in zip(figures, (split, train, search), strict=True):
            plan = None
            if name != "generate":
                epoch = len(study.splits.shards(0, FINAL_FIT)) // BATCH
                plan = plan_of(study, epoch if name == "train" else 5)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                figures[name].append(process.submit(measured, work, study, plan).result())
    for name, (small, large) in figures.items():
        for at, (what, unit) in enumerate((("time", "s"), ("memory", "MiB"))):
            shown = f"{large[at]:.0f} {unit} for ten times the rows, against {small[at]:.0f}"
            record(f"scale_{name}_{what}", large[at] / small[at], shown)
