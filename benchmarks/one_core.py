"""Benchmarks the latent search and the training loop against plain PyTorch, on one CPU core.

gpu.py runs the same functions on a GPU.
"""

from collections import deque
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from common import DEVICE, FULL, PAPER, matmul_peak, mnist_splits, record, timed
from plain_loops import autograd_search, eager_fit
from recombo.core.precision import wants_bf16
from recombo.data.lazy import blocks
from recombo.report.metrics import accuracy
from recombo.training.batches import Examples
from recombo.training.config import SearchSpec
from recombo.training.kernels import kernel_for
from recombo.training.loop import train_network
from recombo.training.networks import SlotNetwork
from recombo.training.search import (
    CHUNK_ROWS,
    LEARNING_RATES,
    LocalSearcher,
    choose_stopping,
    run_searches,
    search_chunks,
)

BF16 = wants_bf16("auto", torch.device(DEVICE))
# How far below the baseline's accuracy a search may be, and still count as matching it.
MAX_ACCURACY_GAP = 0.003


def examples(split: str, max_rows: int = 100_000) -> Examples:
    """Load one split of overlapping MNIST."""
    return Examples.from_samples(mnist_splits()[split].subsample(max_rows), "labels")


def tune_search(
    searcher: LocalSearcher,
    validation: list[Examples],
    optimizer: str,
    step_counts: tuple[int, ...],
) -> tuple[SearchSpec, float]:
    """Grid-search the steps, learning rate and stride. Return the best spec and its accuracy.

    Both recombo's search and the baseline are tuned this way, so that the comparison is fair.
    """
    strides = (1.0, 0.7, 0.5, 0.4)
    specs = [
        SearchSpec(
            steps=steps,
            objective="memory",
            weight=PAPER.loss.norm_weight,
            reconstruction_weight=PAPER.loss.reconstruction_weight,
            learning_rate=learning_rate,
            stride=stride,
            optimizer=optimizer,
        )
        for steps, learning_rate, stride in product(step_counts, LEARNING_RATES[optimizer], strides)
    ]
    split_scores = [accuracy_by_spec(searcher, split, specs) for split in validation]
    scores = np.mean(split_scores, axis=0)
    return specs[int(scores.argmax())], float(scores.max())


def accuracy_by_spec(
    searcher: LocalSearcher, data: Examples, specs: list[SearchSpec]
) -> np.ndarray:
    predictions = searcher(data.inputs, specs).outputs  # (specs, rows, factors)
    return (predictions == data.targets).all(2).mean(1)


def search_ratios(headline: str, prefix: str, max_rows: int, batch_sizes: tuple[int, ...]) -> None:
    """Record the speedups of the latent search over Adam with autograd, at its best batch size.

    The model uses the paper's recipe, whose accuracy depends on the search. Half the test rows
    are of unseen combinations. `headline` names the speedup over the baseline at the fewest steps
    that keep its accuracy. The names of the other results start with `prefix`.
    """
    model = train_network(replace(PAPER, precision="auto"), examples("train"), DEVICE)
    searcher = LocalSearcher(model, BF16)
    val_unseen, val_seen = examples("val_unseen"), examples("val_seen")
    validation = [val_unseen, val_seen]
    adam_spec, adam_score = tune_search(searcher, validation, "adam", step_counts=(25,))
    tests = [examples("test_unseen", max_rows), examples("test_seen", max_rows)]
    inputs = np.concatenate([test.inputs for test in tests])
    labels = np.concatenate([test.targets for test in tests])

    def run_baseline(steps: int, batch_size: int) -> np.ndarray:
        spec = replace(adam_spec, steps=steps)
        predictions = []
        for batch in blocks(inputs, batch_size):
            final_slots = deque(autograd_search(model, batch, spec), maxlen=1)[0]
            predictions.append(model.outputs(final_slots)[0])
        return torch.cat(predictions).cpu().numpy()

    batch_size = min(batch_sizes, key=lambda size: timed(lambda: run_baseline(3, size), times=2)[0])
    baseline_seconds, baseline_predictions = timed(lambda: run_baseline(100, batch_size))
    baseline_accuracy = accuracy(baseline_predictions, labels)

    def record_speedup(name: str, fixed_spec: SearchSpec) -> float:
        """Add early stopping to a search, compare it with the baseline, and return its seconds."""
        stopping = choose_stopping(searcher, fixed_spec, val_unseen, val_seen)[0]
        spec = stopping.spec_for(searcher, val_seen.inputs)
        seconds, result = timed(lambda: searcher(inputs, [spec]), times=3)
        score = accuracy(result.outputs[0], labels)
        unseen_steps, seen_steps = np.split(result.steps[0], 2)
        record(
            name,
            baseline_seconds / seconds,
            f"{len(inputs) / seconds:.0f} rows/s against {len(inputs) / baseline_seconds:.0f} for "
            f"autograd at 100 steps; accuracy {score:.2%} against {baseline_accuracy:.2%}; "
            f"{unseen_steps.mean():.1f} steps a row unseen and {seen_steps.mean():.1f} seen; "
            f"{spec}",
        )
        gap = 100 * (score - baseline_accuracy)
        record(f"{name}_accuracy_gap", gap, "points, ours minus the baseline's")
        return seconds

    # Time the shortest search that matches the baseline on validation rows, then the most accurate.
    for steps in range(1, 26):
        shortest_spec, score = tune_search(searcher, validation, "newton", step_counts=(steps,))
        if score >= adam_score - MAX_ACCURACY_GAP:
            break
    seconds = record_speedup(f"{prefix}_100_steps" if headline == prefix else prefix, shortest_spec)
    most_accurate_spec, _ = tune_search(searcher, validation, "newton", step_counts=(5, 10, 25))
    record_speedup(f"{prefix}_most_accurate", most_accurate_spec)

    # In fp32 our Adam search does the baseline's arithmetic, so it can find the baseline's fewest
    # steps quickly.
    adam_specs = [replace(adam_spec, steps=steps) for steps in range(1, 101)]
    scores = accuracy_by_spec(LocalSearcher(model), Examples(inputs, labels), adam_specs)
    min_steps = 1 + int(np.argmax(scores >= baseline_accuracy - MAX_ACCURACY_GAP))
    min_steps_seconds, _ = timed(lambda: run_baseline(min_steps, batch_size), times=3)
    record(
        headline,
        min_steps_seconds / seconds,
        f"{len(inputs) / seconds:.0f} against {len(inputs) / min_steps_seconds:.0f} rows/s for "
        f"autograd at {min_steps} steps and {batch_size} rows",
    )
    peak_ratio(
        f"{prefix}_peak", model, next(search_chunks(inputs, DEVICE == "cuda")), shortest_spec
    )


def peak_ratio(name: str, model: SlotNetwork, raw_inputs: np.ndarray, spec: SearchSpec) -> None:
    """Record the search's FLOP/s as a fraction of the best that a square matmul achieves.

    Only matmuls are counted: the decoder's forward and backward passes, and the distances to the
    stored training slots.
    """
    kernel = kernel_for(model, BF16)
    inputs = model.preprocess(raw_inputs)

    def time_search(steps: int) -> float:
        specs = [replace(spec, steps=steps)]
        return timed(lambda: run_searches(kernel, inputs, specs), times=7)[0]

    steps = 30
    seconds = time_search(steps) - time_search(0)
    n_weights = sum(weight.numel() for weight in model.h.parameters() if weight.ndim == 2)
    rate = steps * len(inputs) * 2 * (2 * n_weights + model.memory.numel()) / seconds

    peak_rate = matmul_peak(torch.bfloat16 if BF16 else torch.float32)
    summary = f"{rate / 1e9:.0f} of {peak_rate / 1e9:.0f} GFLOP/s in {'bf16' if BF16 else 'fp32'}"
    record(name, rate / peak_rate, summary)


def train_ratio(name: str, steps: int) -> None:
    """Record the speedup of the training loop over an eager loop with a DataLoader."""
    training, validation = examples("train"), examples("val_seen")
    plan = replace(FULL, steps=steps)
    auto_precision_plan = replace(plan, precision="auto")
    # Warm up both loops.
    train_network(replace(auto_precision_plan, steps=5), training, DEVICE)
    eager_fit(replace(plan, steps=5), training, DEVICE)
    seconds, model = timed(lambda: train_network(auto_precision_plan, training, DEVICE))
    eager_seconds, eager_model = timed(lambda: eager_fit(plan, training, DEVICE))
    score, eager_score = (
        accuracy(LocalSearcher(fitted)(validation.inputs).outputs[0], validation.targets)
        for fitted in (model, eager_model)
    )
    samples = steps * FULL.batch_size
    record(
        name,
        eager_seconds / seconds,
        f"{samples / seconds:.0f} samples/s against {samples / eager_seconds:.0f} for an eager "
        f"loop with a DataLoader; validation accuracy {score:.1%} against {eager_score:.1%}",
    )


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    search_ratios("search_best_steps", "search", max_rows=2000, batch_sizes=(CHUNK_ROWS, 1000))
    train_ratio("train", FULL.steps)


if __name__ == "__main__":
    main()
