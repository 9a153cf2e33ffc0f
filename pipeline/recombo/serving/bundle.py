"""The stored form of a model: a folder with weights.safetensors and model.json."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from recombo import __version__
from recombo.core.errors import RecomboError
from recombo.core.files import file_hash, read_json, replacing, write_json
from recombo.core.journal import Result
from recombo.core.results import packed, unpacked
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.projection import Projection
from recombo.data.schema import Samples, Schema
from recombo.data.shards import Shards
from recombo.experiment.contest import grid_of
from recombo.methods import method_named
from recombo.methods.calibration import Calibration
from recombo.methods.committee import Committee, Fitted
from recombo.methods.grid import Grid
from recombo.methods.slots import options_of
from recombo.models.build import Model, frozen
from recombo.models.network import Weights
from recombo.models.targets import TARGETS
from recombo.search.objective import SearchSpec
from recombo.training.plan import FitPlan

FORMAT_VERSION = 3
_WEIGHTS, _DESCRIPTION = "weights.safetensors", "model.json"
_MEND = "Copy the model's whole folder again, or run its study."


@dataclass(frozen=True)
class Bundle:
    """g, h and f are always there, whichever method answers."""

    schema: Schema
    plan: FitPlan
    weights: Weights
    training_combinations: np.ndarray
    search: SearchSpec = SearchSpec()  # noqa: RUF009 (frozen)
    # The method that was handed over, and how its members' scores become probabilities.
    method: str = "slots"
    calibration: Calibration | None = None
    fits: dict[str, Fitted] = field(default_factory=dict)
    encoder: EncoderSpec | None = None
    projection: Projection | None = None
    # What novelty, imagining and adaptation need, each under its own name.
    parts: dict[str, Result] = field(default_factory=dict)

    def model(self) -> Model:
        return frozen(self.plan.model, self.weights)

    @property
    def grid(self) -> Grid:
        return Grid.of(self.schema, self.training_combinations)

    @property
    def reads_features(self) -> bool:
        """Whether the networks do."""
        return self.plan.model.kind == "features"

    @property
    def every_fit(self) -> dict[str, Fitted]:
        slots = Result(self.weights, options_of(self.plan, self.search))
        return {"slots": Fitted("slots", slots), **self.fits}

    @property
    def answering(self) -> Calibration:
        return self.calibration or Calibration.untouched("slots")

    def committee(self, device: str = "cpu", precision: str = "fp32") -> Committee:
        """Of the members that answer. It takes rows as the networks read them."""
        fits = {name: self.every_fit[name] for name in self.answering.members}
        projection = None if self.reads_features else self.projection
        return Committee(fits, self.grid, projection, device, precision)


def bundle_of(plan: FitPlan, weights: Weights, rows: Samples | Shards) -> Bundle:
    return Bundle(rows.schema, plan, weights, grid_of(rows).trained)


def bundle_hash(folder: Path) -> str:
    """The description holds the checksum of the weights."""
    return file_hash(folder / _DESCRIPTION)


def save_bundle(folder: Path, bundle: Bundle) -> None:
    parts = {"fits": packed({name: fit.result for name, fit in bundle.fits.items()})}
    parts |= {"projection": bundle.projection.stored()} if bundle.projection else {}
    others = packed(parts | bundle.parts)
    arrays = {n: np.array(own, order="C") for n, own in (bundle.weights | others.arrays).items()}
    with replacing(folder) as partial:
        partial.mkdir()
        # Bytes, because safetensors' own writer makes a file that only its owner can read.
        (partial / _WEIGHTS).write_bytes(safetensors.numpy.save(arrays))
        description = {
            "format_version": FORMAT_VERSION,
            "recombo_version": __version__,
            "schema": bundle.schema.to_json(),
            "plan": asdict(bundle.plan),
            "search": asdict(bundle.search),
            "training_combinations": bundle.training_combinations.tolist(),
            "method": bundle.method,
            "calibration": bundle.calibration and asdict(bundle.calibration),
            "methods": {name: fit.method for name, fit in bundle.fits.items()},
            "encoder": bundle.encoder and asdict(bundle.encoder),
            "parts": others.notes,
            "weights_sha256": file_hash(partial / _WEIGHTS),
        }
        write_json(partial / _DESCRIPTION, description)


def load_bundle(folder: Path) -> Bundle:
    if not (folder / _DESCRIPTION).is_file():
        raise RecomboError(
            f"{folder} is not a recombo model: it has no {_DESCRIPTION}. "
            "A finished study has its model in outputs/model."
        )
    stored = read_json(folder / _DESCRIPTION, _MEND)
    try:
        return _decode(folder, stored)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise RecomboError(f"{folder / _DESCRIPTION} is damaged ({error!r}). {_MEND}") from error


def _decode(folder: Path, stored: dict[str, Any]) -> Bundle:
    if stored["format_version"] > FORMAT_VERSION:
        raise RecomboError(
            f"{folder} has model format {stored['format_version']}, and this recombo reads up "
            f"to {FORMAT_VERSION}. Upgrade recombo."
        )
    weights = folder / _WEIGHTS
    if not weights.is_file() or file_hash(weights) != stored["weights_sha256"]:
        raise RecomboError(f"{weights} is missing or damaged: its checksum differs. {_MEND}")
    schema, plan = Schema.from_json(stored["schema"]), FitPlan.from_json(stored["plan"])
    levels = (
        TARGETS[plan.model.target]
        .completed(replace(plan.model, levels=schema.level_counts), schema)
        .levels
    )
    arrays = safetensors.numpy.load_file(weights)
    networks = {name: arrays.pop(name) for name in list(arrays) if "/" not in name}
    parts = unpacked(Result(arrays, stored.get("parts", {"fits": {}})))
    fits = {n: Fitted(stored["methods"][n], own) for n, own in unpacked(parts.pop("fits")).items()}
    if not all(method_named(own.method).can_be_stored(own.result) for own in fits.values()):
        raise ValueError("it holds a pickle, which is never loaded")
    projection = Projection.from_stored(parts.pop("projection")) if "projection" in parts else None
    is_projected = projection and plan.model.kind == "features"
    shape = (projection.width,) if projection and is_projected else schema.input.shape
    if (levels, shape) != (plan.model.levels, plan.model.shape):
        raise ValueError("the schema does not fit the networks")
    calibration, encoder = stored.get("calibration"), stored.get("encoder")
    return Bundle(
        schema,
        plan,
        networks,
        np.array(stored["training_combinations"], np.int64).reshape(-1, plan.model.slots),
        SearchSpec(**stored["search"]),
        stored.get("method", "slots"),
        calibration and Calibration(**calibration),
        fits,
        encoder and EncoderSpec(**encoder),
        projection,
        parts,
    )
