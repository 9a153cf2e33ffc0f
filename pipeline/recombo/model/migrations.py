"""Opens what releases stored in formats 1 to 4: models' files, pickles and models in MLflow.

Those formats keep a model as named *parts*, each with arrays and JSON notes. Nothing outside this
module knows of them. `recombo.serving` calls `register_old_modules`.
"""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import numpy as np
from scipy.spatial.distance import cdist

import recombo
from recombo.core.plugins import importable_from, is_plugin
from recombo.core.serialization import Arrays, from_fields
from recombo.data.design import Quantities
from recombo.data.grid import Unordered
from recombo.data.holes import Possible
from recombo.data.kinds import KINDS
from recombo.data.lazy import AnyRows, blocks
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.projection import Projection, View
from recombo.data.schema import Schema
from recombo.methods import GAUSSIAN_PROCESS, METHODS, REGRESSORS
from recombo.methods.additive import Additive
from recombo.methods.base import ClassificationMethod
from recombo.methods.linear import Linear
from recombo.methods.mixed_effects import FinetunedMixedEffects, MixedEffects
from recombo.methods.networks import FINETUNED, SLOTS, Finetuned, Plain, Slots
from recombo.methods.outcomes.base import RegressionMethod
from recombo.methods.outcomes.gaussian_process import ProductKernelProcess
from recombo.methods.plugins import UserClassifier, UserRegressor
from recombo.methods.scores import Scores
from recombo.model.calibration import Calibration, Conformal
from recombo.model.distribution import CALIBRATED_SHARE, Distribution
from recombo.model.hole_prior import Plausibility
from recombo.model.imagining.column_means import ObservedMeans
from recombo.model.imagining.decoder import SlotExamples, encode_examples, tie_level_slots
from recombo.model.imagining.tabular import Marginals, TabularSampler
from recombo.model.model import Fallback, Model
from recombo.model.outcomes import CalibratedAverage, Intervals, OutcomeFit
from recombo.model.shifts.adaptation import Adaptation, AdaptationConfig
from recombo.model.shifts.new_levels import NewLevelConfig
from recombo.model.shifts.novelty import AnomalyStatistics, NoveltyDetector
from recombo.model.shifts.sessions import Session
from recombo.training.architectures import Weights
from recombo.training.config import LossSpec, ModelSpec, SearchSpec, TrainConfig
from recombo.training.finetuning.features import FinetunedEncoder
from recombo.training.targets import TARGETS

_WEIGHT_NAMES = {
    r"^encoders\.": "g.",
    r"^scaler\.pixel_": "g.",
    r"^f\.heads\.": "f.",
    r"\.painter(s?)\.": r".decoder\1.",
}
_MIXED_EFFECTS_NAMES = {
    "as_holes": "left_out_means",
    "tight": "noise_whitener",
    "loose": "hole_whitener",
    "wide": "residual_whitener",
}
_SAMPLER_NAMES = {
    "log_spreads": "log_stds",
    "furthest": "max_latent_mean",
    "scatter": "residuals",
    "donors": "residual_labels",
}
# The gate's inputs from each member that has evidence.
_EVIDENCE_COLUMNS = 9
_MEMORY_CAVEAT = (
    "This model is from an earlier release, so its rows come from the decoder alone and vary less "
    "than real ones. Run its study again to get realistic variation."
)


@dataclass
class _Part:
    arrays: Arrays
    notes: Any

    def unpack(self) -> dict[str, "_Part"]:
        """The parts within this one, whose arrays are called "part/array"."""
        parts = {name: _Part({}, notes) for name, notes in self.notes.items()}
        for key, array in self.arrays.items():
            name, _, array_name = key.partition("/")
            parts[name].arrays[array_name] = array
        return parts


@dataclass(frozen=True)
class SubstitutingProjection(Projection):
    """A projection of format 3 that gives its own training rows other features."""

    own: np.ndarray = field(repr=False)
    as_new: np.ndarray = field(repr=False)
    reach: np.ndarray = field(repr=False)

    def __call__(self, rows: AnyRows) -> np.ndarray:
        features = super().__call__(rows)
        for block in blocks(features):
            distances = cdist(block, self.own)
            is_known = distances.min(1) < self.reach
            block[is_known] = self.as_new[distances[is_known].argmin(1)]
        return features


class LevelScoreCalibration(Calibration):
    """A calibration of format 3, whose weights on a large grid are for the level scores alone."""

    def distribution(self, scores: Mapping[str, Scores], *rest: Any, **named: Any) -> Distribution:
        scores = {name: replace(member, distances=None) for name, member in scores.items()}
        return super().distribution(scores, *rest, **named)


def migrate_files(stored: dict[str, Any], arrays: Arrays, folder: Path) -> Model:
    """The model of a model.json and its arrays."""
    weights = {name: arrays.pop(name) for name in list(arrays) if "/" not in name}
    parts = _Part(arrays, stored.get("parts", {"fits": {}})).unpack()
    schema = Schema.from_json(stored["schema"])
    if "outcomes" in stored:
        fits = [_outcome_fit(parts[str(k)]) for k in range(len(stored["outcomes"]))]
        return _outcome_model(schema, fits, _possible(parts))
    slots = Slots(_config(stored["plan"]), SearchSpec(**stored["search"]), weights)
    combinations = np.array(stored["training_combinations"], np.int64)
    projection = parts.pop("projection", None)
    old = {
        **stored,
        "schema": schema,
        "training_combinations": combinations.reshape(-1, slots.config.model.slots),
        "calibration": stored.get("calibration") and Calibration(**stored["calibration"]),
        "encoder": stored.get("encoder") and EncoderSpec(**stored["encoder"]),
        "projection": projection
        and Projection(from_fields(View, projection.notes), projection.arrays),
    }
    spec = slots.config.model
    has_plugins = is_plugin(spec.encoder) or is_plugin(spec.composition)
    with importable_from([folder / "plugins"] if has_plugins else []):
        return _model(old, slots, parts.pop("fits").unpack(), parts)


def _model(
    old: dict[str, Any], slots: Slots, fits: Mapping[str, _Part], parts: Mapping[str, _Part]
) -> Model:
    # After a warm start, any search ended with the exact one.
    plan = slots.config
    is_exact = (
        plan.warm_start and plan.model.prior_scale and plan.model.composition == "interacting"
    )
    search = replace(slots.search, is_exact=bool(is_exact and slots.search.steps))
    slots = replace(slots, search=search, weights=_weights(slots.weights))
    projection, values = old.get("projection"), dict[str, Any]()
    if projection and "as_new" in projection.arrays:
        rows = [projection.arrays.pop(name) for name in ("own", "as_new", "reach")]
        projection = SubstitutingProjection(projection.view, projection.arrays, *rows)
    if part := parts.get("finetuned_encoder"):
        spec, frozen_part = EncoderSpec(**part.notes["encoder"]), parts["frozen_model"]
        values["finetuned"] = FinetunedEncoder(spec, part.notes["layers"], part.arrays)
        calibration = Calibration(**frozen_part.notes["calibration"])
        conformal = Conformal(frozen_part.arrays)
        values["fallback"] = Fallback(frozen_part.notes["method"], calibration, conformal)
    if part := parts.get("conformal"):
        values["conformal"] = Conformal(part.arrays)
    if part := parts.get("plausibility"):
        values["plausibility"] = Plausibility(**part.notes | part.arrays)
    if part := parts.get("novelty"):
        values["novelty"] = _novelty(part.arrays, part.notes)
    if part := parts.get("drift"):
        values["drift"] = part.arrays
    if part := parts.get("new_levels"):
        values["new_levels"] = from_fields(NewLevelConfig, part.notes)
    if part := parts.get("adaptation"):
        weights, *limits = (part.notes[key] for key in ("weights", "reach", "false_share"))
        config = AdaptationConfig(tuple(weights), *limits)
        is_new = not part.arrays["counts"].any()
        values["adaptation"] = Adaptation(**part.arrays, config=config, keeps_prior=is_new)
    if part := parts.get("sessions"):
        values["sessions"] = [Session(**p.arrays) for p in part.unpack().values()]
    if part := parts.get("adapted_on"):
        values["adaptations"] = part.notes
    if part := parts.get("imagination"):
        values["layer_widths"] = part.notes.get("layers", {})
    return Model(
        schema=old["schema"],
        target=slots.config.model.target,
        training_combinations=old["training_combinations"],
        method=old.get("method", SLOTS),
        fits={SLOTS: slots, **{name: _method(name, fit) for name, fit in fits.items()}},
        calibration=old.get("calibration") and _calibration(old["calibration"]),
        validation=old.get("validation"),
        encoder=old.get("encoder"),
        projection=projection,
        is_projected=slots.config.model.kind == "features",
        unseen_share=old.get("unseen_share", CALIBRATED_SHARE),
        possible=_possible(parts),
        sampler=_sampler(parts.get("imagination"), slots),
        **values,
    )


def _config(plan: dict[str, Any]) -> TrainConfig:
    parts = {"model": from_fields(ModelSpec, plan["model"]), "loss": LossSpec(**plan["loss"])}
    return TrainConfig(**plan | parts)


def _weights(weights: Weights) -> Weights:
    for old, new in _WEIGHT_NAMES.items():
        weights = {re.sub(old, new, name): value for name, value in weights.items()}
    return weights


def _renamed(arrays: Arrays, names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(name, name): array for name, array in arrays.items()}


def _possible(parts: Mapping[str, _Part]) -> Possible | None:
    part = parts.get("possible")
    return Possible(tuple(part.notes), part.arrays["combinations"]) if part else None


def _calibration(old: Calibration) -> Calibration:
    """Format 3 has no weights for the levels, and a gate without its last inputs."""
    if gate := old.gate:
        with_evidence = sum(name.endswith("mixed_effects") for name in old.members)
        others = len(old.members) - with_evidence
        count = (_EVIDENCE_COLUMNS * with_evidence or others) + others
        gate = [*gate[:-1], *[0.0] * (count + 1 - len(gate)), gate[-1]]
    kind = LevelScoreCalibration if old.on_levels is None else Calibration
    return kind(old.members, old.on_holes, old.on_seen, gate, old.on_levels or old.on_seen)


def _method(name: str, fit: _Part) -> ClassificationMethod:
    arrays, notes = cast(dict[str, Any], fit.arrays), fit.notes
    if is_plugin(name):
        stored = {"classes": notes["levels"], "is_joint": notes["is_joint"], **_estimators(arrays)}
        return UserClassifier(path=name, **stored)
    if name in ("plain", FINETUNED):
        kind = Plain if name == "plain" else Finetuned
        return kind(_config(notes["plan"]), SearchSpec(**notes["search"]), _weights(arrays))
    if name == "finetuned_mixed_effects":
        parts = fit.unpack()
        view, inner = from_fields(View, parts["projection"].notes), parts["fit"].arrays
        mixed_effects = MixedEffects(**_renamed(inner, _MIXED_EFFECTS_NAMES))
        return FinetunedMixedEffects(Projection(view, parts["projection"].arrays), mixed_effects)
    if name == "linear":
        scaler = {key: arrays[key] for key in ("offset", "scale")}
        return Linear(notes["target"], notes["kind"], scaler, arrays["weights"], arrays["bias"])
    return replace(
        METHODS[name], **_renamed(arrays, {"metric": "whitener", **_MIXED_EFFECTS_NAMES})
    )


def _estimators(arrays: Arrays) -> dict[str, Any]:
    ((kind, content),) = arrays.items()
    return {"content": content, "is_pickled": kind != "skops"}


def _novelty(arrays: Arrays, notes: dict[str, float]) -> NoveltyDetector:
    additive = Additive(arrays["metric"], arrays["effects"])
    columns = (arrays[name] for name in ("left", "largest", "size"))
    statistics = AnomalyStatistics(arrays["axes"], additive, *columns)
    return NoveltyDetector(
        statistics, arrays["usual"], arrays["unit"], notes["typical"], notes["rare"]
    )


def _sampler(part: _Part | None, slots: Slots) -> TabularSampler | SlotExamples | None:
    """Formats 3 and 4 hold training pictures in place of their slots. Earlier ones hold neither."""
    spec = slots.config.model
    if part is None:
        if (
            not (TARGETS[spec.target].predicts_levels and spec.composition)
            or spec.kind == "features"
        ):
            return None
        network = slots.network()
        memory, labels = network.memory, network.outputs(network.memory)[0].numpy()
        if KINDS[spec.kind].accepts_text:
            memory = tie_level_slots(network, memory, labels, None)
        return SlotExamples(memory.numpy(), labels, _MEMORY_CAVEAT)
    arrays = _renamed(part.arrays, _SAMPLER_NAMES)
    if part.notes["by"] == "h":
        return encode_examples(slots.network(), arrays["examples"], arrays["labels"])
    if part.notes["by"] != "columns":
        return None
    marginals = Marginals(*map(arrays.pop, ("low", "high", "is_whole", "is_lumpy", "quantiles")))
    keys = [key for key in arrays if key.startswith("observed_")]
    observed = {key.removeprefix("observed_"): arrays.pop(key) for key in keys}
    arrays["observed"] = ObservedMeans(**observed) if observed else None
    return TabularSampler(tuple(part.notes["levels"]), part.notes["is_listed"], marginals, **arrays)


def _outcome_fit(stored: _Part) -> OutcomeFit:
    """Converts a stored outcome model. The entries of its `fits` are not yet converted."""
    parts = stored.unpack()
    averages = {
        kind: CalibratedAverage(part.notes, Intervals(**part.arrays))
        for kind, part in parts["averages"].unpack().items()
    }
    summary, fits = parts["summary"], cast(Any, parts["fits"].unpack())
    return OutcomeFit(averages=averages, fits=fits, **(summary.notes | summary.arrays))


def _outcome_model(schema: Schema, old: list[OutcomeFit], possible: Possible | None) -> Model:
    outcomes = [replace(o, fits={n: _regressor(n, f) for n, f in o.fits.items()}) for o in old]
    listed = np.concatenate([fit.combinations for fit in outcomes])
    return Model.of_outcomes(schema, outcomes, listed, possible)


def _regressor(name: str, fit: Any) -> RegressionMethod:
    arrays, notes = dict(fit.arrays), fit.notes
    if is_plugin(name):
        return UserRegressor(path=name, **notes, **_estimators(arrays))
    if name == GAUSSIAN_PROCESS:
        rows = {key: arrays.pop(key) for key in ("labels", "targets", "weights")}
        return ProductKernelProcess(parameters=arrays, **rows)
    holder = {"network": "weights", "forest": "nodes", "boosting": "nodes"}.get(name)
    return replace(REGRESSORS[name], **notes, **({holder: arrays} if holder else arrays))


# A pickle makes an object of the class that it names, and then gives it its state. Each of these
# then turns into an object of today's class.


def _become(old: Any, new: Any) -> None:
    old.__class__ = type(new)
    vars(old).update(vars(new))


class _Bundle:
    def __setstate__(self, old: dict[str, Any]) -> None:
        slots = Slots(old["plan"], old["search"], old["weights"])
        fits = {name: fit.result for name, fit in old["fits"].items()}
        _become(self, _model(old, slots, fits, old["parts"]).with_encoders_near(Path.cwd()))


class _OutcomeBundle:
    def __setstate__(self, old: dict[str, Any]) -> None:
        _become(self, _outcome_model(old["design"].schema, old["outcomes"], old["possible"]))


class _Classifier:
    def __setstate__(self, old: dict[str, Any]) -> None:
        # Format 3 never trained the encoder, and both formats assumed a share of one half.
        _become(self, recombo.Classifier(finetune=False, unseen_share=CALIBRATED_SHARE))
        if "model_" in old:
            model = recombo.Predictor(old["model_"])
            defaults = {"_label_names": list(model.factors), "_possible_of_model": None}
            old = {**defaults, **old, "model_": model}
        self.__setstate__(old)


class _Regressor:
    def __setstate__(self, old: dict[str, Any]) -> None:
        _become(self, recombo.Regressor())
        self.__setstate__(old)


def _load_for_mlflow(folder: Path, reads_paths: bool = True) -> Any:
    """The code that format 4 stored in MLflow reads the model's `_bundle`."""
    stored = recombo.load(folder).stored
    kind = recombo.OutcomePredictor if stored.outcomes else recombo.Predictor
    model: Any = kind(stored, reads_paths, folder / "plugins")
    model._bundle = stored
    return model


def register_old_modules() -> None:
    """Puts the modules that pickles and MLflow's stored code name into `sys.modules`."""
    modules: dict[str, dict[str, Any]] = {
        "serving.classifier": {"Classifier": _Classifier},
        "serving.regressor": {"Regressor": _Regressor},
        "serving.kfold": {"CombinationKFold": recombo.CombinationKFold},
        "serving.predictor": {"Predictor": recombo.Predictor},
        "serving.outcome_predictor": {"OutcomePredictor": recombo.OutcomePredictor},
        "serving.loading": {"load_model": _load_for_mlflow},
        "serving.bundle": {"Bundle": _Bundle},
        "bundle": {"Bundle": _Bundle},
        "calibration": {"Calibration": Calibration},
        "methods.calibration": {"Calibration": Calibration},
        "methods.committee": {"Fitted": SimpleNamespace},
        "methods.ensemble": {"FittedMethod": SimpleNamespace},
        "data.possible": {"Possible": Possible},
        "data.quantities": {"Quantities": Quantities},
        "data.unordered": {"Unordered": Unordered},
        "core.journal": {"Result": _Part},
        "models.spec": {"ModelSpec": ModelSpec},
        "training.plan": {"FitPlan": TrainConfig, "LossSpec": LossSpec},
        "search.objective": {"SearchSpec": SearchSpec},
        "outcomes.intervals": {"Intervals": Intervals},
        "outcomes.bundle": {
            "OutcomeBundle": _OutcomeBundle,
            "OutcomeFit": OutcomeFit,
            "CalibratedAverage": CalibratedAverage,
        },
    }
    for name, classes in modules.items():
        module = sys.modules[f"recombo.{name}"] = ModuleType(f"recombo.{name}")
        vars(module).update(classes)
