"""Puts a model together from g, h and f, the other methods' fits, and the choice among them."""

from collections.abc import Mapping
from dataclasses import replace

from recombo.data.pretrained.store import FeatureStore
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.projection import Projection
from recombo.data.schema import Samples
from recombo.data.shards import Shards
from recombo.experiment.contest import Choice
from recombo.methods.committee import Fitted
from recombo.serving.bundle import Bundle


def needed_fits(choice: Choice) -> list[str]:
    """Beside g, h and f."""
    calibration = choice.calibrations.get(choice.name)
    return [name for name in (calibration.members if calibration else []) if name != "slots"]


def assembled(
    networks: Bundle,
    fits: Mapping[str, Fitted],
    choice: Choice,
    raw: Samples | Shards,
    encoder: EncoderSpec | None,
    projection: Projection | None,
    embedded: FeatureStore | None = None,
) -> Bundle:
    """`raw` has the training rows before any projection, and `embedded` their encoder's layers."""
    return replace(
        networks,
        schema=raw.schema,
        method=choice.name,
        calibration=choice.calibrations.get(choice.name),
        fits={name: fits[name] for name in needed_fits(choice)},
        encoder=encoder if projection and projection.view.layers else None,
        projection=projection,
    )
