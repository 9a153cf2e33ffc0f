"""Ray Train fits each final model by DDP, with checkpoints."""

import json
import queue
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from pathlib import Path
from typing import Any

import ray
import ray.train
import safetensors.numpy
import safetensors.torch
from ray.train.torch import TorchTrainer, get_device

from recombo.backend import TrainJob
from recombo.cluster.loopback import file_rendezvous, without_cleaner
from recombo.config.settings import Train
from recombo.errors import RecomboError
from recombo.files import remove, write_text
from recombo.jobs import Curve, Trained, curve_steps, prepare_process
from recombo.record import Progress
from recombo.resources import Resources
from recombo.training.loop import Fit

_STATE, _WEIGHTS, _CURVE = "state.safetensors", "weights.safetensors", "curve.json"


def _train_on_worker(config: dict[str, Any]) -> None:
    context = ray.train.get_context()
    rank, plan, every = context.get_world_rank(), config["plan"], config["checkpoint_every"]
    prepare_process(config["threads"])
    inputs, labels = ray.get(config["data"][0])
    fit = Fit(plan, inputs, labels, get_device(), rank, context.get_world_size())
    curve: Curve = []
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            fit.restore(safetensors.torch.load_file(Path(folder, _STATE)))
            curve = json.loads(Path(folder, _CURVE).read_text())
    for step in sorted({*curve_steps(plan), *range(every, plan.steps, every)}):
        if step <= fit.step:
            continue
        curve.append({"step": step, **fit.run_until(step)})
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if rank == 0 and (step % every == 0 or step == plan.steps):
                safetensors.torch.save_file(fit.state(), Path(folder, _STATE))
                Path(folder, _CURVE).write_text(json.dumps(curve))
                if step == plan.steps:
                    safetensors.numpy.save_file(fit.snapshot().weights(), Path(folder, _WEIGHTS))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report(curve[-1], checkpoint=checkpoint)


class _StepNote(ray.train.UserCallback):
    """Runs in the controller, beside the driver, and leaves the step in a file for it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any
    ) -> None:
        write_text(self._path, str(metrics[0]["step"]))


def _fit(job: TrainJob, settings: Train, use_gpu: bool, storage: Path) -> Trained:
    samples = job.samples()
    config = {
        "plan": job.plan,
        "data": [ray.put((samples.inputs, samples.labels))],
        "threads": settings.threads,
        "checkpoint_every": settings.checkpoint_every,
    }
    del samples
    with tempfile.TemporaryDirectory() as meeting_place:
        trainer = TorchTrainer(
            _train_on_worker,
            train_loop_config=config,
            torch_config=file_rendezvous(Path(meeting_place), "nccl" if use_gpu else "gloo"),
            scaling_config=ray.train.ScalingConfig(
                num_workers=settings.workers,
                use_gpu=use_gpu,
                resources_per_worker={"CPU": settings.threads, "GPU": int(use_gpu)},
            ),
            run_config=ray.train.RunConfig(
                name=job.name,
                storage_path=str(storage),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
                # The default waits for ever for workers that cannot start.
                failure_config=ray.train.FailureConfig(controller_failure_limit=0),
                callbacks=[_StepNote(storage / f"{job.name}.step")],
            ),
        )
        try:
            result = without_cleaner(trainer).fit()
        except ray.train.WorkerGroupError as error:
            causes = error.worker_failures.values()
            known = next((cause for cause in causes if isinstance(cause, RecomboError)), None)
            raise known or error from None
    assert result.checkpoint is not None
    with result.checkpoint.as_directory() as folder:
        weights = safetensors.numpy.load_file(Path(folder, _WEIGHTS))
        return Trained(weights, json.loads(Path(folder, _CURVE).read_text()))


def train_on_ray(
    jobs: Sequence[TrainJob],
    settings: Train,
    resources: Resources,
    use_gpu: bool,
    storage: Path,
    progress: Progress,
) -> list[Trained]:
    """As many fits at once as the machine has room for."""
    storage.mkdir(parents=True, exist_ok=True)
    for stale in storage.iterdir():
        if stale.stem not in {job.name for job in jobs}:
            remove(stale)
    room = resources.gpus if use_gpu else resources.cpus // settings.threads
    futures: list[Future[Trained]] = [Future() for _ in jobs]
    waiting = queue.SimpleQueue[tuple[TrainJob, Future[Trained]]]()
    for entry in zip(jobs, futures, strict=True):
        waiting.put(entry)

    def lane() -> None:
        while True:
            try:
                job, future = waiting.get_nowait()
            except queue.Empty:
                return
            try:
                future.set_result(_fit(job, settings, use_gpu, storage))
            except Exception as error:
                return future.set_exception(error)

    # Daemons, unlike an executor's threads, let a failure or Ctrl-C end the stage at once.
    for _ in range(min(len(jobs), max(1, room // settings.workers))):
        threading.Thread(target=lane, daemon=True).start()
    while True:
        done, pending = wait(futures, timeout=0.5, return_when=FIRST_EXCEPTION)
        for future in done:
            future.result()
        if not pending:
            return [future.result() for future in futures]
        notes = [storage / f"{job.name}.step" for job in jobs]
        steps = sum(int(note.read_text()) for note in notes if note.exists())
        progress(steps, sum(job.plan.steps for job in jobs))
