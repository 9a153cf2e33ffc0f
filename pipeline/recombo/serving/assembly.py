"""Puts a model together from g, h and f, the other methods' fits, and the choice among them."""

from collections.abc import Mapping
from dataclasses import replace

from recombo.data.pretrained.store import FeatureStore
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.projection import Projection
from recombo.data.schema import Samples, Schema
from recombo.data.shards import Shards
from recombo.experiment.contest import Choice
from recombo.methods.committee import Fitted
from recombo.methods.novelty import fit_novelty
from recombo.serving.bundle import Bundle
from recombo.serving.imagining import fit_imagination
from recombo.serving.unprojected import unprojected

# The values that each part is fitted on, and the fewest and most rows.
IMAGINATION_SAMPLE, _NOVELTY_SAMPLE = (1 << 24, 2000, 20_000), (1 << 22, 1000, 4000)


def needed_fits(choice: Choice) -> list[str]:
    """Beside g, h and f."""
    calibration = choice.calibrations.get(choice.name)
    return [name for name in (calibration.members if calibration else []) if name != "slots"]


def recogniser(
    networks: Bundle,
    fits: Mapping[str, Fitted],
    choice: Choice,
    raw: Schema,
    encoder: EncoderSpec | None,
    projection: Projection | None,
) -> Bundle:
    """All that is needed to answer."""
    return replace(
        networks,
        schema=raw,
        method=choice.name,
        calibration=choice.calibrations.get(choice.name),
        fits={name: fits[name] for name in needed_fits(choice)},
        encoder=encoder if projection and projection.view.layers else None,
        projection=projection,
    )


def completed(bundle: Bundle, raw: Samples | Shards, embedded: FeatureStore | None) -> Bundle:
    """With what imagining and novelty need. An entangled output has neither."""
    if (projection := bundle.projection) is None:
        return bundle
    rows, layers = raw.sample(), {}
    if embedded:
        layers = {own: embedded.rows([], [own]).shape[1] for own in projection.view.layers}
    sample = unprojected(rows, bundle, embedded, *IMAGINATION_SAMPLE)
    parts = {"imagination": fit_imagination(bundle, sample, layers)}
    if novelty := fit_novelty(unprojected(rows, bundle, embedded, *_NOVELTY_SAMPLE), projection):
        parts["novelty"] = novelty
    return replace(bundle, parts=bundle.parts | parts)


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
    bundle = recogniser(networks, fits, choice, raw.schema, encoder, projection)
    return completed(bundle, raw, embedded)
