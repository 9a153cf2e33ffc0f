"""Measures how time and peak memory grow from 200,000 rows to 2,000,000, at default settings."""

import io
import re
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from common import record, timed
from recombo.backends.cluster.workers import prepare_process
from recombo.backends.local import InProcessBackend
from recombo.core.params import settings_from
from recombo.core.progress import no_progress
from recombo.data.schema import FINAL_FIT, TESTS
from recombo.data.study import Study
from recombo.steps.prepare import generate
from recombo.training.config import SearchSpec, TrainConfig
from recombo.training.loop import train_network
from recombo.training.planner import Planner
from recombo.training.search import LocalSearcher
from recombo_stages.console import plain_console
from recombo_stages.reproduce import reproduce

ROW_COUNTS = (200_000, 2_000_000)
N_FEATURES = 64
BATCH_SIZE = 512


def make_study(folder: Path, n_rows: int) -> Study:
    """Write a synthetic dataset with two additive factors, sorted by label as exports often are."""
    rng = np.random.default_rng(0)
    a, b = np.divmod(np.arange(n_rows) * 100 // n_rows, 10)
    effects = rng.standard_normal((2, 10, N_FEATURES), np.float32)
    inputs = effects[0, a] + effects[1, b] + rng.standard_normal((n_rows, N_FEATURES), np.float32)
    folder.mkdir()
    np.save(folder / "x.npy", inputs)
    np.savez(folder / "labels.npz", a=a, b=b)
    data = {"data.path": "x.npy", "data.labels": "labels.npz", "data.factors": "a,b"}
    settings = settings_from({**data, "train.batch_size": BATCH_SIZE, "model.hidden": 64})
    return Study(folder, settings)


def make_plan(study: Study, steps: int) -> TrainConfig:
    """Return the study's default training plan, with this number of steps."""
    train_settings = study.settings.train.model_copy(update={"steps": steps})
    settings = study.settings.model_copy(update={"train": train_settings})
    return Planner(settings, study.splits.read(0, ["train"])).plan(seed=0)


def split(study: Study) -> None:
    generate(study, InProcessBackend(study), no_progress)


def train(study: Study, plan: TrainConfig) -> None:
    train_network(plan, study.splits.shards(0, FINAL_FIT, study.settings.train.memory_mib))


def search(study: Study, plan: TrainConfig) -> None:
    searcher = LocalSearcher(train_network(plan, study.splits.shards(0, ["val_seen"], 8)))
    for shard in study.splits.shards(0, TESTS).input_shards():
        searcher(shard.read(), [SearchSpec(steps=5)])


def whole_study(study: Study) -> None:
    """`recombo run`, with this process as its driver."""
    assert reproduce(study, plain_console(io.StringIO())) == 0


def measure(function: Callable[..., None], *arguments: object) -> dict[str, float]:
    """Call a function. Return its time in seconds, and this process's peak memory in MiB."""
    prepare_process(use_gpu=False)
    seconds, _ = timed(lambda: function(*arguments))
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return {"time": seconds, "memory": peak_kib / 1024}


def measure_in_new_process(function: Callable[..., None], *arguments: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(measure, function, *arguments).result()


def main(folder: Path) -> None:
    """Measure splitting, an epoch of training, the latent search and a study, at both sizes."""
    results: dict[str, list[dict[str, float]]] = defaultdict(list)
    for n_rows in ROW_COUNTS:
        study = make_study(folder / str(n_rows), n_rows)
        results["generate"].append(measure_in_new_process(split, study))
        epoch_steps = len(study.splits.shards(0, FINAL_FIT)) // BATCH_SIZE
        results["train"].append(measure_in_new_process(train, study, make_plan(study, epoch_steps)))
        results["search"].append(measure_in_new_process(search, study, make_plan(study, steps=5)))
        results["study"].append(measure_in_new_process(whole_study, study))
    for stage, (small, large) in results.items():
        for metric, unit in (("time", "s"), ("memory", "MiB")):
            record(
                f"scale_{stage}_{metric}",
                large[metric] / small[metric],
                f"{large[metric]:.0f} {unit} for ten times the rows, against {small[metric]:.0f}",
            )
