"""Selects one repeat's model, describes its results, and writes the models to take away."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from recombo.bundle import Bundle, load_bundle, save_bundle
from recombo.core.files import replacing, write_text
from recombo.core.journal import Result, read_result
from recombo.core.plugins import copy_plugins
from recombo.core.record import Progress
from recombo.core.settings import Search, Settings
from recombo.data.pretrained.store import FeatureStore
from recombo.data.schema import PARTLY_LABELLED
from recombo.execution.backend import Backend
from recombo.execution.embedding import find_name_encoder
from recombo.finetuning.features import FinetunedEncoder
from recombo.methods import get_method
from recombo.methods.base import FitContext
from recombo.methods.ensemble import FittedMethod
from recombo.methods.slots import ENCODER_ONLY, SLOTS, Slots
from recombo.search.objective import SearchSpec
from recombo.selection.choice import JOINED, JOINED_FROZEN, Selection, select_model
from recombo.selection.cross_validation import FittedCandidate, validate_staged
from recombo.selection.export import add_imagining_and_novelty, build_bundle, refit, required_fits
from recombo.selection.plausibility import level_name_vectors
from recombo.steps.study_data import (
    all_splits,
    final_splits,
    finetuned_folder,
    has_refit,
    load_candidates,
    load_context,
    load_features,
    load_possible,
    raw_rows,
    training_set,
    trial_folder,
)
from recombo.study import Study
from recombo.tuning.planner import TRAINED_ABLATIONS, active_ablations

_ABLATION = "An ablation of slots: no_… removes a part, and only_… adds one to the paper's recipe."
# The role and the description of the results that are not a method of the registry.
_DERIVED = {
    ENCODER_ONLY: ("method", "g and f of slots, without the search."),
    "plain_seen_softmax": ("rival", "The ordinary network, trained as seen_softmax is."),
    "ceiling": (
        "reference",
        "The ordinary network, also trained on other rows of the held-out combinations. It shows "
        "what collecting those rows would give an ordinary network, and is not an upper bound.",
    ),
}
_ADAPTED = (
    "The model after it has read all the test inputs, but no label. It is not comparable with the "
    "others."
)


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


def describe_methods(
    settings: Settings, selected: SelectedRepeat, is_adapted: bool
) -> dict[str, dict[str, Any]]:
    """Each result's role, description and source of predictions, in the order of the report."""
    selection = selected.selection
    rows = {"model": ("selected", f"The selected model: {selection.name}.")}
    for name, candidate in selection.candidates.items():
        method = get_method(candidate.method)
        described = ("rival" if method.is_rival else "method", method.description)
        for variant in candidate.fitted.with_variants(name):
            rows[variant] = _DERIVED.get(variant, described)
    for name in (JOINED, JOINED_FROZEN):
        if name in selection.calibrations:
            members = ", ".join(selection.calibrations[name].members)
            rows[name] = ("method", f"An ensemble of {members}, weighted by cross-validation.")
    for name in active_ablations(settings):
        rows.setdefault(name, ("ablation", _ABLATION))
    if is_adapted:
        rows["adapted"] = ("reference", _ADAPTED)
    roles = ["selected", "method", "rival", "reference", "ablation"]
    aliases = {"model": selection.name, "no_search": ENCODER_ONLY}
    return {
        name: {"role": role, "description": description, "source": aliases.get(name, name)}
        for name, (role, description) in sorted(
            rows.items(), key=lambda row: roles.index(row[1][0])
        )
    }


def tested_model(study: Study, selected: SelectedRepeat) -> Bundle:
    """The model of the training rows, without what imagining and novelty need."""
    fits = required_fits(selected.selection)
    # Rows that lack a label could be of any combination, so no model that is tested may see them.
    is_untested = study.settings.split.holdout == "none"
    return _build(study, selected, "model", fits, final_splits(study), is_untested)


def export_models(study: Study, selected: SelectedRepeat, backend: Backend) -> None:
    _save(study, "model", tested_model(study, selected), final_splits(study))
    if has_refit(study):
        _save(study, "deploy", _refitted_model(study, selected, backend), all_splits(study))
    else:
        with replacing(study.outputs / "deploy") as folder:
            advice = "Set train.refit: true to fit a model on all the data.\n"
            write_text(folder / "README.txt", advice)


def _refitted_model(study: Study, selected: SelectedRepeat, backend: Backend) -> Bundle:
    """The same choices, fitted on every row."""
    training = training_set(study, 0, all_splits(study))
    fits = refit(selected.selection, deploy_fits(study, selected), training, backend)
    return _build(study, selected, "deploy", fits, all_splits(study), with_partly_labelled=True)


def _build(
    study: Study,
    selected: SelectedRepeat,
    name: str,
    fits: Mapping[str, FittedMethod],
    splits: Sequence[str],
    with_partly_labelled: bool,
) -> Bundle:
    repeat, partly_labelled = selected.repeat, None
    if with_partly_labelled and study.splits.path(repeat, PARTLY_LABELLED).exists():
        partly_labelled = study.splits.read(repeat, [PARTLY_LABELLED])
    finetuned_encoder = None
    if selected.selection.frozen_name:
        stored = read_result(finetuned_folder(study, repeat, name) / "encoder")
        finetuned_encoder = FinetunedEncoder.from_stored(stored)
    return build_bundle(
        selected.selection,
        fits,
        training_set(study, repeat, splits),
        load_features(study, repeat),
        study.splits.schema(),
        partly_labelled,
        finetuned_encoder,
    )


def _save(study: Study, name: str, bundle: Bundle, splits: Sequence[str]) -> None:
    rows = raw_rows(study, 0, splits).sample()
    bundle = add_imagining_and_novelty(bundle, rows, load_features(study, 0).store)
    with replacing(study.outputs / name) as folder:
        bundle = replace(bundle, unseen_share=study.settings.predict.unseen_share)
        save_bundle(folder, bundle.with_possible(load_possible(study)))
        copy_plugins(bundle.plugins, folder / "plugins")
