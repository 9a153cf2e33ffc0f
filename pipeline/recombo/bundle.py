"""The stored form of a model that predicts levels, images or sequences."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from recombo.calibration import Calibration
from recombo.core.import_paths import is_import_path
from recombo.core.journal import Arrays, Result, pack_results, unpack_results
from recombo.data.possible import Possible
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.projection import Projection
from recombo.data.schema import Schema
from recombo.data.splitting.folds import Rows
from recombo.decision.distribution import CALIBRATED_SHARE
from recombo.decision.hole_prior import HolePrior, Plausibility
from recombo.methods import get_method
from recombo.methods.ensemble import Ensemble, FittedMethod
from recombo.methods.grid import Grid
from recombo.methods.network import network_options, plan_of
from recombo.methods.slots import SLOTS
from recombo.model_files import read_model, write_model
from recombo.models.build import Model, frozen
from recombo.models.network import Weights
from recombo.models.targets import TARGETS
from recombo.search.objective import SearchSpec
from recombo.training.plan import FitPlan

# In `Bundle.parts`: the fine-tuned encoder, and the best model that does without it.
FINETUNED_PART = "finetuned_encoder"
FROZEN_PART = "frozen_model"
# The validation scores behind prediction sets. FROZEN_PART has its own as its arrays.
CONFORMAL_PART = "conformal"
# Which holes can occur, as validation learnt it and as the user said.
PLAUSIBILITY_PART = "plausibility"
POSSIBLE_PART = "possible"
EMPTY_CELLS_PART = "empty_cells"


@dataclass(frozen=True)
class Bundle:
    """Everything that a stored model holds."""

    schema: Schema
    # g, h and f, which are always there, whichever method predicts.
    plan: FitPlan
    weights: Weights
    training_combinations: np.ndarray
    search: SearchSpec = SearchSpec()  # noqa: RUF009 (frozen)
    # The selected method, how its members' scores become probabilities, and the other members.
    method: str = SLOTS
    calibration: Calibration | None = None
    fits: dict[str, FittedMethod] = field(default_factory=dict)
    encoder: EncoderSpec | None = None
    projection: Projection | None = None
    # What novelty, imagining, adaptation and fine-tuning need, each under its own name.
    parts: dict[str, Result] = field(default_factory=dict)
    # What `predict` assumes unless it is told: a share from 0 to 1, or "auto".
    unseen_share: float | str = CALIBRATED_SHARE
    # Each method's cross-validated "unseen" and "seen" accuracy. Formats 1 to 3 have none.
    validation: dict[str, dict[str, float | None]] | None = None

    @classmethod
    def of_networks(cls, fit: Result, rows: Rows) -> "Bundle":
        """A model of g, h and f alone, from their fit and the rows that trained them."""
        search = SearchSpec(**fit.notes["search"])
        return cls(rows.schema, plan_of(fit.notes), fit.arrays, Grid.of(rows).trained, search)

    @classmethod
    def of_fits(cls, fits: Mapping[str, FittedMethod], members: list[str], rows: Rows) -> "Bundle":
        """A model that holds g, h and f and the `members`, out of `fits`."""
        others = {name: fits[name] for name in members if name != SLOTS}
        return replace(cls.of_networks(fits[SLOTS].result, rows), fits=others)

    @property
    def network_fit(self) -> Result:
        return Result(self.weights, network_options(self.plan, self.search))

    def model(self) -> Model:
        """g, h and f as a frozen PyTorch module."""
        return frozen(self.plan.model, self.weights)

    @property
    def grid(self) -> Grid:
        return Grid.of_schema(self.schema, self.training_combinations)

    @property
    def reads_features(self) -> bool:
        """Whether the networks read projected features instead of raw inputs."""
        return self.plan.model.kind == "features"

    @property
    def calibration_or_identity(self) -> Calibration:
        return self.calibration or Calibration.identity(SLOTS)

    @property
    def possible(self) -> Possible | None:
        """What `predict` assumes unless it is told. It includes the seen combinations."""
        stored = self.parts.get(POSSIBLE_PART)
        return Possible.from_stored(stored) if stored else None

    def with_possible(self, possible: Possible | None) -> "Bundle":
        parts = {name: part for name, part in self.parts.items() if name != POSSIBLE_PART}
        if possible:
            parts[POSSIBLE_PART] = possible.including(self.grid.trained).stored()
        return replace(self, parts=parts)

    def hole_prior(self) -> HolePrior:
        stored = self.parts.get(PLAUSIBILITY_PART)
        is_gated = self.calibration_or_identity.gate is not None
        return HolePrior(self.grid, Plausibility.from_stored(stored) if stored else None, is_gated)

    @property
    def plugins(self) -> list[str]:
        """The import paths of those of its networks that are a user's own code."""
        names = [self.plan.model.encoder, self.plan.model.composition or ""]
        if self.encoder:
            names.append(self.encoder.name)
        if FINETUNED_PART in self.parts:
            names.append(self.parts[FINETUNED_PART].notes["encoder"]["name"])
        return list(filter(is_import_path, names))

    def with_encoders_near(self, folder: Path) -> "Bundle":
        """The model with its local encoders' present paths. See `EncoderSpec.found_near`."""
        parts = dict(self.parts)
        if part := parts.get(FINETUNED_PART):
            spec = EncoderSpec(**part.notes["encoder"]).found_near(folder)
            parts[FINETUNED_PART] = replace(part, notes=part.notes | {"encoder": asdict(spec)})
        return replace(self, encoder=self.encoder and self.encoder.found_near(folder), parts=parts)

    def without_finetuning(self) -> "Bundle":
        """The model for rows that come without their photo, recording or text."""
        if FROZEN_PART not in self.parts:
            return self
        frozen = self.parts[FROZEN_PART].notes
        parts = {
            k: part for k, part in self.parts.items() if k not in (FINETUNED_PART, FROZEN_PART)
        }
        parts[CONFORMAL_PART] = Result(self.parts[FROZEN_PART].arrays)
        calibration = Calibration(**frozen["calibration"])
        return replace(self, method=frozen["method"], calibration=calibration, parts=parts)

    def ensemble(self, device: str = "cpu", precision: str = "fp32") -> Ensemble:
        """The members that predict. It takes rows as the networks read them."""
        fits = {SLOTS: FittedMethod(SLOTS, self.network_fit), **self.fits}
        members = {name: fits[name] for name in self.calibration_or_identity.members}
        projection = None if self.reads_features else self.projection
        return Ensemble(members, self.grid, projection, device, precision)


def save_bundle(folder: Path, bundle: Bundle) -> None:
    """Writes the model's two files, and touches no other file in the folder."""
    parts = {"fits": pack_results({name: fit.result for name, fit in bundle.fits.items()})}
    if bundle.projection:
        parts["projection"] = bundle.projection.stored()
    others = pack_results(parts | bundle.parts)
    description = {
        "schema": bundle.schema.to_json(),
        "plan": asdict(bundle.plan),
        "search": asdict(bundle.search),
        "training_combinations": bundle.training_combinations.tolist(),
        "method": bundle.method,
        "calibration": bundle.calibration and asdict(bundle.calibration),
        "methods": {name: fit.method for name, fit in bundle.fits.items()},
        "encoder": bundle.encoder and asdict(bundle.encoder),
        "parts": others.notes,
        "unseen_share": bundle.unseen_share,
        "validation": bundle.validation,
    }
    write_model(folder, description, bundle.weights | others.arrays)


def load_bundle(folder: Path) -> Bundle:
    return read_model(folder, _decode).with_encoders_near(folder)


def _decode(stored: dict[str, Any], arrays: Arrays) -> Bundle:
    weights = {name: arrays.pop(name) for name in list(arrays) if "/" not in name}
    parts = unpack_results(Result(arrays, stored.get("parts", {"fits": {}})))
    results = unpack_results(parts.pop("fits"))
    fits = {name: FittedMethod(stored["methods"][name], fit) for name, fit in results.items()}
    if not all(get_method(fit.method).can_be_stored(fit.result) for fit in fits.values()):
        raise ValueError("it holds a pickle, which is never loaded")
    projection = Projection.from_stored(parts.pop("projection")) if "projection" in parts else None
    plan, combinations = FitPlan.from_json(stored["plan"]), stored["training_combinations"]
    bundle = Bundle(
        schema=Schema.from_json(stored["schema"]),
        plan=plan,
        weights=weights,
        training_combinations=np.array(combinations, np.int64).reshape(-1, plan.model.slots),
        search=SearchSpec(**stored["search"]),
        method=stored.get("method", SLOTS),
        calibration=Calibration(**stored["calibration"]) if stored.get("calibration") else None,
        fits=fits,
        encoder=EncoderSpec(**stored["encoder"]) if stored.get("encoder") else None,
        projection=projection,
        parts=parts,
        unseen_share=stored.get("unseen_share", CALIBRATED_SHARE),
        validation=stored.get("validation"),
    )
    _check_shapes(bundle)
    return bundle


def _check_shapes(bundle: Bundle) -> None:
    spec, schema = bundle.plan.model, bundle.schema
    expected = TARGETS[spec.target].complete_spec(replace(spec, levels=schema.level_counts), schema)
    shape = schema.input.shape
    if bundle.projection and bundle.reads_features:
        shape = (bundle.projection.width,)
    if (expected.levels, shape) != (spec.levels, spec.shape):
        raise ValueError("the schema does not fit the networks")
