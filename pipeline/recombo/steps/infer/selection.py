"""Loads what the earlier stages fitted for one repeat, and selects its model."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from recombo.bundle import load_bundle
from recombo.core.journal import Result
from recombo.core.record import Progress
from recombo.core.settings import Search
from recombo.data.pretrained.store import FeatureStore
from recombo.execution.backend import Backend
from recombo.execution.embedding import find_name_encoder
from recombo.methods.base import FitContext
from recombo.methods.ensemble import FittedMethod
from recombo.methods.slots import SLOTS, Slots
from recombo.search.objective import SearchSpec
from recombo.selection.choice import Selection, select_model
from recombo.selection.cross_validation import FittedCandidate
from recombo.selection.plausibility import level_name_vectors
from recombo.selection.staged import validate_staged
from recombo.steps.study_data import finetuned_folder, load_candidates, load_context, trial_folder
from recombo.study import Study
from recombo.tuning.ablations import TRAINED_ABLATIONS, active_ablations


@dataclass(frozen=True)
class SelectedRepeat:
    """All that is settled for one repeat before any test row is read."""

    repeat: int
    context: FitContext
    selection: Selection
    # The fits of the ablations of g, h and f, each with its own search.
    ablations: dict[str, FittedMethod]
    # The searches that were tried and chosen, for "model" and each ablation.
    searches: dict[str, Any]


def select_repeat(
    study: Study, repeat: int, backend: Backend, progress: Progress
) -> SelectedRepeat:
    context = load_context(study, repeat)
    fit, trial_fit = _load_fits(study, repeat, "model")
    networks, search = validate_staged(context, SLOTS, fit, trial_fit, backend, progress)
    searches = {"model": _describe(search, networks.fit)}
    ablations = {}
    for name, (trained_as, settings) in _ablations(study).items():
        fit, trial_fit = _load_fits(study, repeat, trained_as)
        search = Slots().tune_inference(context, fit, trial_fit, backend, settings)
        ablations[name] = FittedMethod(SLOTS, Slots().with_inference(context, fit, search))
        searches[name] = _describe(search, ablations[name].result)
    baselines = load_candidates(study.outputs / "baselines" / f"candidates-{repeat}")
    finetuned = _finetuned_candidates(study, repeat, "model")
    input_encoder = FeatureStore(study.outputs / "embed").encoder
    encoder = find_name_encoder(study.settings.embed.level_names, input_encoder, study.folder)
    name_vectors = partial(level_name_vectors, context.training.rows.schema, encoder, backend)
    selection = select_model(context, {SLOTS: networks, **finetuned, **baselines}, name_vectors)
    return SelectedRepeat(repeat, context, selection, ablations, searches)


def deploy_fits(study: Study, selected: SelectedRepeat) -> dict[str, FittedMethod]:
    """What the train and finetune stages fitted on every row, with the chosen searches."""
    trained = load_bundle(study.outputs / "train/0/deploy").network_fit
    fit = Slots().with_inference(selected.context, trained, selected.searches["model"])
    finetuned = _finetuned_candidates(study, 0, "deploy")
    return {SLOTS: FittedMethod(SLOTS, fit), **{name: c.fitted for name, c in finetuned.items()}}


def _finetuned_candidates(study: Study, repeat: int, name: str) -> dict[str, FittedCandidate]:
    folder = finetuned_folder(study, repeat, name)
    return load_candidates(folder / "candidates") if folder.exists() else {}


def _ablations(study: Study) -> dict[str, tuple[str, Search]]:
    """For each ablation that has a search, the trained model that it uses and its settings."""
    search, active = study.settings.search, active_ablations(study.settings)
    ablations = {name: (name, search) for name in active if name in TRAINED_ABLATIONS}
    if "no_memory" in active:
        without_memory = search.model_copy(update={"objective": "reconstruction"})
        ablations["no_memory"] = ("model", without_memory)
    return ablations


def _load_fits(study: Study, repeat: int, name: str) -> tuple[Result, Result | None]:
    """The full fit, and the short one on the tuning split if there is one."""
    fit = load_bundle(study.outputs / "train" / str(repeat) / name).network_fit
    folder = trial_folder(study, repeat, name)
    return fit, load_bundle(folder).network_fit if folder.exists() else None


def _describe(search: dict[str, Any], fit: Result) -> dict[str, Any]:
    chosen = fit.notes["search"]
    return {**search, "chosen": chosen, "described": str(SearchSpec(**chosen))}
