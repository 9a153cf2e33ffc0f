"""What the model makes of some unseen rows: reconstructions, parts, slot swaps and attention."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recombo.data.kinds import KINDS
from recombo.data.schema import InputSpec, Samples
from recombo.data.tokens import PAD, decode
from recombo.models.sequence import SequenceModel
from recombo.models.slot_model import SlotModel
from recombo.search.kernels import kernel_for
from recombo.search.latent import latent_search
from recombo.search.objective import SearchSpec
from recombo.serving.bundle import Bundle

_EXAMPLES, _SWAPPED, _MAPS, _SLOTS_SHOWN = 7, 5, 4, 5
_STRIP_FEATURES, _LONGEST_MAP = 128, 24


def reconstructions(bundle: Bundle, model: SlotModel, unseen: Samples) -> dict[str, Any]:
    """A row of the table for each view, and a column for each example."""
    assert model.h is not None
    schema, examples = bundle.schema, unseen.at_most(_EXAMPLES)
    inputs = model.scaled(examples.inputs)
    encoded, searched = (
        end.slots for end in latent_search(kernel_for(model), inputs, [SearchSpec(), bundle.search])
    )
    views = {"input X": inputs, "h(g(X))": model.h(encoded)}
    if bundle.search.steps:
        views["h(H) after search"] = model.h(searched)
    parts = zip(
        slot_names(bundle, model), model.h.alone(searched, model.memory.mean(0)), strict=True
    )
    views |= {f"{name} slot alone": part for name, part in list(parts)[:_SLOTS_SHOWN]}
    predicted = []
    if not model.target.names_levels:
        views |= {"target Y": torch.tensor(examples.targets) / 255, "f(H)": model.f(searched)}
    else:
        predicted = [" / ".join(schema.names_of(row)) for row in model.answer(searched)[0].tolist()]
    return {
        "truths": [" / ".join(schema.names_of(row)) for row in examples.labels],
        "views": {name: [_show(row, schema.input) for row in view] for name, view in views.items()},
        "predicted": predicted,
    }


def slot_names(bundle: Bundle, model: SlotModel) -> list[str]:
    """The factor that each slot stands for."""
    factors = list(bundle.schema.factors)
    slot_of = getattr(model.f, "slot_of", None)
    return factors if slot_of is None else [factors[k] for k in slot_of.argsort()]


def slot_swaps(bundle: Bundle, model: SlotModel, seen: Samples) -> dict[str, Any]:
    """h of the first slot of one row, with the other slots of another."""
    assert model.h is not None
    examples = seen.take(_unlike_rows(seen.labels))
    inputs, spec = model.scaled(examples.inputs), bundle.schema.input
    slots = model.g(inputs)
    mixed = [torch.cat([own[:1].expand_as(slots[:, :1]), slots[:, 1:]], 1) for own in slots]
    return {
        "slot": slot_names(bundle, model)[0],
        "names": [" / ".join(bundle.schema.names_of(row)) for row in examples.labels],
        "inputs": [_show(row, spec) for row in inputs],
        "cells": [[_show(cell, spec) for cell in model.h(row)] for row in mixed],
    }


def _unlike_rows(labels: np.ndarray) -> np.ndarray:
    """Each has as many levels that no earlier one has as possible."""
    chosen = [0]
    while len(chosen) < min(_SWAPPED, len(labels)):
        novelty = (labels[:, None] != labels[chosen]).all(1).sum(1)
        novelty[chosen] = -1
        chosen.append(int(novelty.argmax()))
    return np.array(chosen)


def attention_maps(bundle: Bundle, model: SequenceModel, unseen: Samples) -> list[dict[str, Any]]:
    assert bundle.schema.target is not None
    lengths = np.array([len(target.split()) for target in unseen.targets])
    examples = unseen.take(lengths <= max(_LONGEST_MAP // 2, lengths.min())).at_most(_MAPS)
    tokens, _, attention = model.decode(model.scaled(examples.inputs))
    maps = []
    for row, written in enumerate(decode(tokens.numpy(), bundle.schema.target)):
        text = examples.sources[row, 0]
        steps = min(int((tokens[row] != PAD).sum()), _LONGEST_MAP)
        words, symbols = [*text.split(), "(end)"], [*written.split(), "(end)"][:steps]
        chart = [attention[row, :steps, : len(words)].tolist(), words, symbols]
        maps.append(
            {"text": text, "attention": chart, "is_right": written == examples.targets[row]}
        )
    return maps


def _show(scaled: Tensor, spec: InputSpec) -> dict[str, str]:
    return KINDS[spec.kind].show(scaled.numpy(), spec)
