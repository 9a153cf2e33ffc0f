"""What the report shows of the first repeat's networks, as plain values that it can draw.

The paper's conditional independence is tested by the mutual information between slots and factors.
A linear probe is fitted on half the rows and scored on the rest, so each figure is a lower bound.
"""

import timeit
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recombo.data.kinds import KINDS
from recombo.data.kinds.text import PAD, decode
from recombo.data.parquet import write_parts
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.data.shards import SplitStore
from recombo.data.study import Study
from recombo.methods.networks import Slots
from recombo.model.model import Model
from recombo.model.predictor import load_predictor
from recombo.nn.model import EntropyRegularizer
from recombo.steps.context import final_splits, load_features, network_splits
from recombo.steps.export import IMAGINING_SAMPLE, unprojected_sample
from recombo.steps.imagined import evaluate_imagined_rows
from recombo.training.backend import Backend, side_by_side
from recombo.training.config import SearchSpec
from recombo.training.kernels import kernel_for
from recombo.training.networks import SlotNetwork
from recombo.training.search import run_searches
from recombo.training.sequences import SequenceModel
from recombo.training.targets import TARGETS, best_slots

_MAX_RECONSTRUCTIONS = 7
_MAX_SLOTS_SHOWN = 5
_MAX_SWAP_EXAMPLES = 5
_MAX_ATTENTION_MAPS = 4
_MAX_ATTENTION_STEPS = 24
_MIN_ROWS = 8
_MIN_PROBABILITY = 1e-4
# In nats. A factor with less entropy than this leaves nothing for a slot to explain.
_MIN_ENTROPY = 0.1
# The number of probes is the square of the number of factors.
MAX_PROBED_FACTORS = 6
_MAX_ROWS = 1600
_ENTROPY_ABLATIONS = ("no_entropy", "no_norm", "no_noise")


def report_examples(study: Study, model: Model, backend: Backend) -> dict[str, Any]:
    """Uses test rows where there are any. No choice depends on what it finds."""
    fit, splits, target = model.slots, network_splits(study, 0), TARGETS[model.target]
    assert fit is not None
    unseen = _first_filled(splits, ["test_unseen", "val_unseen"])
    if not target.has_slots:
        return {"measure": target.measure, "maps": attention_maps(fit.network(), unseen)}
    seen, schema = _first_filled(splits, ["test_seen"]), unseen.schema
    rows = Samples.concatenate([seen, unseen]).subsample(_MAX_ROWS)
    work: dict[str, Any] = {
        "information": partial(measure_information, fit, rows),
        "examples": partial(reconstructions, fit, unseen.subsample(_MAX_RECONSTRUCTIONS)),
        "swaps": partial(slot_swaps, fit, seen.subsample(500)),
    }
    # The final model stands beside its ablations of λ and α, if it has any.
    ablations: list[str] = [name for name in study.settings.ablations if name in _ENTROPY_ABLATIONS]
    ablations = ablations and ["model", *ablations]
    for name in ablations:
        work[name] = partial(_measure_ablation, name, study.load(f"train/0/{name}"), rows)
    if model.sampler and len(held_out := study.splits.read(0, ["test_unseen"])):
        store, training = load_features(study, 0).store, study.splits.read(0, final_splits(study))
        parts = (
            unprojected_sample(r, model, store, *IMAGINING_SAMPLE) for r in (training, held_out)
        )
        work["imagining"] = partial(evaluate_imagined_rows, model, *parts)
    found = side_by_side(backend, work)
    information = found.pop("information").tolist()
    return {
        "measure": target.measure,
        "kind": schema.input.kind,
        "caption": KINDS[schema.input.kind].caption,
        "factors": list(schema.factors)[:MAX_PROBED_FACTORS],
        "information": [[None if np.isnan(v) else v for v in row] for row in information],
        "fits": [found.pop(name) for name in ablations],
        **found.pop("imagining", {}),
        **found,
    }


def _first_filled(splits: SplitStore, names: list[str]) -> Samples:
    """The first of these splits that has at least two rows, or else the training rows."""
    filled = (name for name in names if len(splits.shards(0, [name])) > 1)
    return splits.read(0, [next(filled, "train")])


def reconstructions(fit: Slots, examples: Samples) -> dict[str, Any]:
    """Reconstruct a few unseen rows: before the latent search, after it, and from each slot alone.

    In the report's table, each entry of `views` is a row and each example is a column.
    """
    schema, model, search = examples.schema, fit.network(), fit.search
    inputs = model.preprocess(examples.inputs)
    specs = [SearchSpec(steps=0), search]
    before_search, after_search = run_searches(kernel_for(model), inputs, specs)
    slots = after_search.slots
    views = {"input X": inputs, "h(g(X))": model.h(before_search.slots)}
    if search.steps:
        views["h(H) after search"] = model.h(slots)
    parts = zip(
        _slot_names(schema, model),
        model.h.decode_each_slot(slots, model.memory.mean(0)),
        strict=True,
    )
    for name, part in list(parts)[:_MAX_SLOTS_SHOWN]:
        views[f"{name} slot alone"] = part
    predicted = []
    if model.target.predicts_levels:
        predicted = _combination_names(schema, model.outputs(slots)[0].tolist())
    else:
        views["target Y"] = torch.tensor(examples.targets) / 255
        views["f(H)"] = model.f(slots)
    return {
        "truths": _combination_names(schema, examples.labels),
        "views": {name: _render(batch, schema.input) for name, batch in views.items()},
        "predicted": predicted,
    }


def slot_swaps(fit: Slots, seen: Samples) -> dict[str, Any]:
    """Decode mixed slots: cell [i][j] has the first slot of example i and the others of j."""
    schema, spec, model = seen.schema, seen.schema.input, fit.network()
    examples = seen.take(_select_diverse_rows(seen.labels))
    inputs = model.preprocess(examples.inputs)
    slots = model.g(inputs)
    mixed = [torch.cat([donor[:1].expand_as(slots[:, :1]), slots[:, 1:]], 1) for donor in slots]
    return {
        "slot": _slot_names(schema, model)[0],
        "names": _combination_names(schema, examples.labels),
        "inputs": _render(inputs, spec),
        "cells": [_render(model.h(batch), spec) for batch in mixed],
    }


def attention_maps(model: SequenceModel, unseen: Samples) -> list[dict[str, Any]]:
    """Decode a few unseen rows that have short targets, and return their attention weights."""
    assert unseen.schema.target is not None
    lengths = np.array([len(target.split()) for target in unseen.targets])
    is_short = lengths <= max(_MAX_ATTENTION_STEPS // 2, lengths.min())
    examples = unseen.take(is_short).subsample(_MAX_ATTENTION_MAPS)
    tokens, _, attention = model.decode(model.preprocess(examples.inputs))
    maps = []
    for row, prediction in enumerate(decode(tokens.numpy(), unseen.schema.target)):
        text = examples.sources[row, 0]
        steps = min(int((tokens[row] != PAD).sum()), _MAX_ATTENTION_STEPS)
        words = [*text.split(), "(end)"]
        symbols = [*prediction.split(), "(end)"][:steps]
        weights = attention[row, :steps, : len(words)].tolist()
        is_correct = prediction == examples.targets[row]
        maps.append({"text": text, "attention": [weights, words, symbols], "is_right": is_correct})
    return maps


def _select_diverse_rows(labels: np.ndarray) -> np.ndarray:
    """Greedily select row indices, each with as many levels not yet selected as possible."""
    indices = [0]
    while len(indices) < min(_MAX_SWAP_EXAMPLES, len(labels)):
        new_level_counts = (labels[:, None] != labels[indices]).all(1).sum(1)
        new_level_counts[indices] = -1
        indices.append(int(new_level_counts.argmax()))
    return np.array(indices)


def _slot_names(schema: Schema, model: SlotNetwork) -> list[str]:
    """Return the name of the factor that each slot represents."""
    factors = list(schema.factors)
    slot_of = getattr(model.f, "slot_of", None)
    return factors if slot_of is None else [factors[k] for k in slot_of.argsort()]


def _combination_names(schema: Schema, labels: Iterable[Any]) -> list[str]:
    return [" / ".join(schema.names_of(row)) for row in labels]


def _render(batch: Tensor, spec: InputSpec) -> list[dict[str, str]]:
    """Convert each row of a scaled batch to the form in which the report shows its input kind."""
    return [KINDS[spec.kind].show(row.numpy(), spec) for row in batch]


def slot_information(slots: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Estimate the fraction of each factor's entropy that each slot explains.

    `slots` is (rows, factors, slot_size) and `labels` is (rows, factors). Entry [k, j] of the
    result is for slot k and factor j. It is NaN if there is no entropy to explain, or too few rows.

    For j ≠ k, the estimate is conditional on factor k. Factors are correlated in the training
    combinations, so even a slot that encodes only factor k would otherwise predict factor j.
    """
    n_factors = labels.shape[1]
    fractions = np.full((n_factors, n_factors), np.nan)
    if len(slots) < _MIN_ROWS:
        return fractions
    order = np.random.default_rng(0).permutation(len(slots))
    slots, labels = slots[order], labels[order]
    for k, j in np.ndindex(n_factors, n_factors):
        if j == k:
            covariates = np.ones((len(slots), 1))
        else:
            covariates = 3.0 * (labels[:, k, None] == np.unique(labels[:, k]))
        centred = slots[:, k] - slots[:, k].mean(0)
        # Use one scale for the whole slot, so that a dimension which the norm penalty has
        # shrunk to zero is not amplified again.
        scaled = 3 * centred / (np.sqrt(np.square(centred).mean()) + 1e-9)
        loss_without_slot = _probe_cross_entropy(covariates, labels[:, j])
        if loss_without_slot > _MIN_ENTROPY:
            loss_with_slot = _probe_cross_entropy(np.hstack([covariates, scaled]), labels[:, j])
            fractions[k, j] = max(0.0, 1 - loss_with_slot / loss_without_slot)
    return fractions


def _probe_cross_entropy(features: np.ndarray, labels: np.ndarray) -> float:
    """Fit a logistic regression on the first half of the rows, and return its loss on the rest."""
    from sklearn.linear_model import LogisticRegression

    half = len(labels) // 2
    if len(set(labels[:half])) < 2:
        return 0.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        probe = LogisticRegression(C=0.3, max_iter=60).fit(features[:half], labels[:half])
    one_hot = labels[half:, None] == probe.classes_
    # Skip rows of a class that the probe never saw.
    likelihoods = (probe.predict_proba(features[half:]) * one_hot).sum(1)[one_hot.any(1)]
    if not len(likelihoods):
        return 0.0
    return float(-np.log(likelihoods.clip(min=_MIN_PROBABILITY)).mean())


def diagonal_and_off_diagonal_means(matrix: np.ndarray) -> tuple[float | None, float | None]:
    """Return the means of the diagonal and off-diagonal entries. Each is None if all are NaN."""
    is_diagonal = np.eye(len(matrix), dtype=bool)
    return _nan_mean(matrix[is_diagonal]), _nan_mean(matrix[~is_diagonal])


def _nan_mean(values: np.ndarray) -> float | None:
    values = values[~np.isnan(values)]
    return float(values.mean()) if len(values) else None


def measure_information(fit: Slots, rows: Samples, with_noise: bool = False) -> np.ndarray:
    """(slots, factors): `slot_information` of g's slots, with or without the training noise."""
    model = fit.network()
    slots = model.encode_stored(rows.inputs)
    # Without labels in training, any slot may have learnt any factor.
    if not model.target.uses_labels:
        slots = slots[:, best_slots(slots, torch.tensor(rows.labels))]
    if with_noise:
        noise = torch.randn(slots.shape, generator=torch.Generator().manual_seed(0))
        slots = EntropyRegularizer(fit.config.loss.alpha, 0)(slots, noise)
    return slot_information(
        slots[:, :MAX_PROBED_FACTORS].numpy(), rows.labels[:, :MAX_PROBED_FACTORS]
    )


def _measure_ablation(name: str, fit: Slots, rows: Samples) -> dict[str, Any]:
    """What a slot tells of its own factor, of the others, and of the others with noise added."""
    own, others = diagonal_and_off_diagonal_means(measure_information(fit, rows))
    noisy = diagonal_and_off_diagonal_means(measure_information(fit, rows, with_noise=True))[1]
    weights = {"lambda": fit.config.loss.norm_weight, "alpha": fit.config.loss.alpha}
    return {"name": name, **weights, "measures": (own, others, noisy)}


def measure_cost(study: Study) -> dict[str, float]:
    """The tested model's size in `megabytes`, and the `milliseconds` that it takes for one row.

    The row comes from a split, so the time leaves out any pretrained encoder.
    """
    folder = study.outputs / "model"
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    # The model finds an encoder's stored features only for a file that lies in the study.
    with TemporaryDirectory(dir=study.outputs) as scratch, warnings.catch_warnings(action="ignore"):
        path = Path(scratch, "row.parquet")
        write_parts(path, iter([next(study.splits.parts(0, "train")).subsample(1)]))
        predict = partial(load_predictor(folder).predict, path)
        seconds = min(timeit.repeat(predict, number=1, repeat=3))
    return {"megabytes": size / 1e6, "milliseconds": 1e3 * seconds}
