"""The search and the training loop against plain PyTorch, on one core. `gpu` shares them."""

from collections import deque
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from common import FULL, PAPER, mnist_splits, record, timed
from plain_loops import autograd_search, eager_fit
from recombo.data.lazy import blocks
from recombo.evaluation.metrics import accuracy
from recombo.experiment.stopping_choice import choose_stopping
from recombo.models.precision import wants_bf16
from recombo.models.slot_model import SlotModel
from recombo.search.answers import CHUNK_ROWS, LocalSearcher, chunks_of
from recombo.search.descent import RATES
from recombo.search.kernels import kernel_for
from recombo.search.latent import latent_search
from recombo.search.objective import SearchSpec
from recombo.search.static import static_descents_for
from recombo.training.examples import Examples
from recombo.training.loop import fit_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = wants_bf16("auto", torch.device(DEVICE))
ALLOWED_GAP = 0.003


def examples(split: str, rows: int = 100_000) -> Examples:
    return Examples.of(mnist_splits()[split].at_most(rows), "labels")


def best_search(
    search: LocalSearcher, validation: list[Examples], optimizer: str, steps: tuple[int, ...]
) -> tuple[SearchSpec, float]:
    """Each side gets the rate and stride that do best on validation rows. Also gives that score."""
    objective = ("memory", PAPER.loss.norm_weight, PAPER.loss.reconstruction_weight)
    options = product(steps, RATES[optimizer], (1.0, 0.7, 0.5, 0.4))
    specs = [SearchSpec(n, *objective, *rest, optimizer=optimizer) for n, *rest in options]
    found = [(search(own.inputs, specs).outputs, own.targets) for own in validation]
    scores = np.mean([(ours == truth).all(2).mean(1) for ours, truth in found], 0)
    return specs[int(scores.argmax())], float(scores.max())


def search_ratios(lead: str, prefix: str, rows: int, batches: tuple[int, ...]) -> None:
    """The paper's recipe, which depends on its search. Half the test rows are of unseen cells.

    `lead` names the ratio to autograd at its fewest steps, and at the best of `batches`.
    """
    model = fit_model(replace(PAPER, precision="auto"), examples("train"), DEVICE)
    search, validation = LocalSearcher(model, BF16), [examples("val_unseen"), examples("val_seen")]
    adam, bar = best_search(search, validation, "adam", (25,))
    tests = [examples("test_unseen", rows), examples("test_seen", rows)]
    inputs, labels = (np.concatenate([vars(own)[key] for own in tests]) for key in vars(tests[0]))

    def baseline(steps: int, batch: int) -> np.ndarray:
        spec = replace(adam, steps=steps)
        ends = (deque(autograd_search(model, own, spec), 1)[0] for own in blocks(inputs, batch))
        return torch.cat([model.answer(slots)[0] for slots in ends]).cpu().numpy()

    batch = min(batches, key=lambda size: timed(lambda: baseline(3, size), 2)[0])
    slow, answers = timed(lambda: baseline(100, batch))
    wanted = accuracy(answers, labels)

    def against_baseline(name: str, whole: SearchSpec) -> float:
        spec = choose_stopping(search, whole, *validation)[0].spec_for(search, validation[1].inputs)
        seconds, found = timed(lambda: search(inputs, [spec]), 3)
        score = accuracy(found.outputs[0], labels)
        unseen_steps, seen_steps = (own.mean() for own in np.split(found.steps[0], 2))
        record(
            name,
            slow / seconds,
            f"{len(inputs) / seconds:.0f} rows/s against {len(inputs) / slow:.0f} for autograd at "
            f"100 steps; accuracy {score:.2%} against {wanted:.2%}; {unseen_steps:.1f} steps a row "
            f"unseen and {seen_steps:.1f} seen; {spec}",
        )
        record(f"{name}_accuracy_gap", 100 * (score - wanted), "points, ours minus the baseline's")
        return seconds

    # The shortest search that matches the baseline on validation rows, and the most accurate one.
    for steps in range(1, 26):
        matched, score = best_search(search, validation, "newton", (steps,))
        if score >= bar - ALLOWED_GAP:
            break
    seconds = against_baseline(f"{prefix}_100_steps" if lead == prefix else prefix, matched)
    against_baseline(
        f"{prefix}_most_accurate", best_search(search, validation, "newton", (5, 10, 25))[0]
    )
    # The same arithmetic as the baseline's, so this finds its fewest steps quickly.
    path = LocalSearcher(model)(inputs, [replace(adam, steps=n) for n in range(1, 101)]).outputs
    fewest = 1 + int(np.argmax((path == labels).all(2).mean(1) >= wanted - ALLOWED_GAP))
    quick = timed(lambda: baseline(fewest, batch), 3)[0]
    rates = " against ".join(f"{len(inputs) / own:.0f}" for own in (seconds, quick))
    record(lead, quick / seconds, f"{rates} rows/s for autograd at {fewest} steps and {batch} rows")
    peak_ratio(f"{prefix}_peak", model, next(chunks_of(inputs, DEVICE == "cuda")), matched)


def peak_ratio(name: str, model: SlotModel, stored: np.ndarray, spec: SearchSpec) -> None:
    """Only the matmuls count as arithmetic: h forwards and back, and the memory's distances."""
    kernel, inputs = kernel_for(model, BF16), model.scaled(stored)
    static = static_descents_for(kernel)
    long, short = (
        timed(lambda n=n: latent_search(kernel, inputs, [replace(spec, steps=n)], static), 7)[0]
        for n in (30, 0)
    )
    weights = sum(weight.numel() for weight in model.h.parameters() if weight.ndim == 2)
    rate = 30 * len(inputs) * 2 * (2 * weights + model.memory.numel()) / (long - short)
    rates = []
    for side in (256, 512, 1024, 2048, 8192)[: 5 if DEVICE == "cuda" else 4]:
        square = torch.randn(side, side, device=DEVICE).to(
            torch.bfloat16 if BF16 else torch.float32
        )
        rates.append(2 * side**3 / timed(lambda m=square: m @ m, 10)[0])
    shown = f"{rate / 1e9:.0f} of {max(rates) / 1e9:.0f} GFLOP/s in {'bf16' if BF16 else 'fp32'}"
    record(name, rate / max(rates), shown)


def train_ratio(name: str, steps: int) -> None:
    rows, validation = examples("train"), examples("val_seen")
    fits = (
        lambda plan: fit_model(replace(plan, precision="auto"), rows, DEVICE),
        lambda plan: eager_fit(plan, rows, DEVICE),
    )
    for fit in fits:
        fit(replace(FULL, steps=5))
    (fast, ours), (slow, theirs) = (
        timed(lambda fit=fit: fit(replace(FULL, steps=steps))) for fit in fits
    )
    scores = [
        accuracy(LocalSearcher(model)(validation.inputs).outputs[0], validation.targets)
        for model in (ours, theirs)
    ]
    samples = steps * FULL.batch_size
    record(
        name,
        slow / fast,
        f"{samples / fast:.0f} samples/s against {samples / slow:.0f} for an eager loop with a "
        f"DataLoader; validation accuracy {scores[0]:.1%} against {scores[1]:.1%}",
    )


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    search_ratios("search_best_steps", "search", 2000, (CHUNK_ROWS, 1000))
    train_ratio("train", FULL.steps)


if __name__ == "__main__":
    main()
