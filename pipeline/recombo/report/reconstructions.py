"""Inputs of unseen combinations, beside what h makes of their slots."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from recombo.bundle import Bundle
from recombo.data.schema import InputSpec, Samples
from recombo.search import SearchSpec, latent_search

_EXAMPLES = 8
_STRIP_FEATURES = 128


def reconstructions(bundle: Bundle, unseen: Samples) -> list[dict[str, Any]]:
    model, schema = bundle.model(), bundle.schema
    assert model.h is not None
    examples = unseen.at_most(_EXAMPLES)
    inputs = model.scaled(examples.inputs)
    encoded, searched = latent_search(model, inputs, [SearchSpec(), bundle.search])
    views = {"input X": inputs, "h(g(X))": model.h(encoded)}
    if bundle.search.steps:
        views["h(H) after search"] = model.h(searched)
    predicted = np.stack([logits.argmax(1).numpy() for logits in model.f(searched)], 1)
    return [
        {
            "truth": " / ".join(schema.names_of(examples.labels[row])),
            "predicted": " / ".join(schema.names_of(predicted[row])),
            "views": {name: _show(batch[row], schema.input) for name, batch in views.items()},
        }
        for row in range(len(examples))
    ]


def _show(scaled: Tensor, spec: InputSpec) -> dict[str, str]:
    values = scaled.numpy()
    if spec.kind == "text":
        letters = [
            spec.options["alphabet"][column.argmax()] for column in values.T if column.sum() > 0.5
        ]
        return {"text": "".join(letters)}
    if spec.kind == "image":
        pixels = values[0] if len(values) == 1 else values.transpose(1, 2, 0)
    else:
        # Standardised values, from −2.5 to 2.5; for audio, low bands at the bottom.
        pixels = np.atleast_2d(values[..., :_STRIP_FEATURES])[::-1] / 5 + 0.5
    stream = io.BytesIO()
    Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8)).save(stream, "PNG")
    return {"image": "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()}
