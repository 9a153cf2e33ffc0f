"""A model from rows in memory: a study's choices, without its tuning and without a test."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from recombo.core.files import write_json
from recombo.core.record import quietly
from recombo.core.settings import Settings
from recombo.data.dataset import Dataset
from recombo.data.pretrained.store import DESCRIPTION, FeatureStore, write_features
from recombo.data.schema import Samples
from recombo.data.splitting.folds import folds_of
from recombo.experiment.adaptation_choice import choose_adaptation
from recombo.experiment.backend import Backend
from recombo.experiment.contest import JOINED, Choice, Contest, Entry, choose, enter
from recombo.experiment.embedding import embedded, find_encoder, fitted_to
from recombo.experiment.in_process import InProcessBackend
from recombo.experiment.own_methods import passed_over
from recombo.experiment.partly_labelled import taught
from recombo.experiment.planner import Planner
from recombo.experiment.search_choice import unvalidated
from recombo.experiment.torch_state import borrowed_torch
from recombo.experiment.view_choice import choose_view, networks_read_features, projected, source_of
from recombo.methods import METHODS, method_named
from recombo.methods.base import Options, Training
from recombo.methods.slots import options_of
from recombo.serving.adapting import adaptable
from recombo.serving.assembly import assembled
from recombo.serving.bundle import Bundle, bundle_of
from recombo.training.plan import FitPlan


@dataclass(frozen=True)
class Fitting:
    bundle: Bundle
    choice: Choice
    notes: list[str]


def fit_dataset(dataset: Dataset, settings: Settings) -> Fitting:
    backend, notes = InProcessBackend(settings), list(dataset.notes)
    with (
        borrowed_torch(settings.train.threads),
        _embedded(dataset, settings, backend, notes) as store,
    ):
        source = source_of(store)
        raw, seed, layers = (
            _with_two_factors(dataset.samples),
            settings.seed,
            store.layers if store else [],
        )
        projection = choose_view(settings, _all_scored(raw), layers, source, seed)[0]
        training = Training(rows := raw, projection)
        if networks_read_features(settings, raw.schema.input, projection.view):
            training = Training(rows := projected(raw, source, projection).sample())
        planner = Planner(settings, rows)
        planner.check()
        variant = planner.variants()[0]
        plan = planner.plan(variant, *planner.start(variant), seed)
        # The networks' folds are most of the time that someone waits for.
        setting = planner.setting(seed)
        setting = replace(setting, trial_steps=-(-setting.trial_steps // 3))
        folds = folds_of(_all_scored(rows), settings.methods.folds, seed)
        folds = [replace(fold, rows=rows) for fold in folds]
        contest = Contest(setting, training, None, folds)
        entries = _entries(contest, plan, settings, backend)
        choice = choose(rows.schema, entries, settings.methods.choose, may_gate=True)
        networks = bundle_of(plan, entries["slots"].fit.arrays, rows)
        networks = replace(networks, search=unvalidated(settings.search, plan))
        fits = {name: entry.fitted for name, entry in entries.items()}
        if (partly := dataset.partly_labelled) and choice.name in choice.calibrations:
            partly = partly if training.projection else projected(partly, source, projection)
            fits = taught(fits, entries, choice.calibrations[choice.name], training, partly)
        encoder = store.encoder if store else None
        bundle = assembled(networks, fits, choice, raw, encoder, projection, store)
        if adaptation := choose_adaptation(contest, entries, choice):
            bundle = adaptable(bundle, fits["mixed_effects"].result, adaptation)
    return Fitting(bundle, choice, notes + passed_over(entries, choice))


def _with_two_factors(rows: Samples) -> Samples:
    """g, h and f need two slots, so a lone factor gets a constant one, which is not scored."""
    if len(rows.schema.factors) > 1:
        return rows
    (name,) = rows.schema.factors
    factors = {**rows.schema.factors, f"all but {name}": ("any",)}
    schema = replace(rows.schema, factors=factors, nuisance=1)
    return replace(rows, schema=schema, labels=np.pad(rows.labels, ((0, 0), (0, 1))))


def _all_scored(rows: Samples) -> Samples:
    """With its constant, a lone factor is a grid that spares nothing, so folds spare rows."""
    return replace(rows, schema=replace(rows.schema, nuisance=0))


@contextmanager
def _embedded(
    dataset: Dataset, settings: Settings, backend: Backend, notes: list[str]
) -> Iterator[FeatureStore | None]:
    inputs, originals, partly = (
        dataset.samples.schema.input,
        dataset.originals,
        dataset.partly_labelled,
    )
    spec, found = find_encoder(settings.embed.model, inputs.kind, Path())
    notes += found
    if spec is None or originals is None:
        yield None
        return
    spec = fitted_to(spec, inputs, originals, settings.embed.precision)
    ids = [*dataset.samples.ids, *(partly.ids if partly else ())]
    with TemporaryDirectory(prefix="recombo-") as name:
        layers = write_features(Path(name), ids, embedded(spec, originals, backend))
        write_json(Path(name, DESCRIPTION), {"encoder": asdict(spec), "layers": layers})
        yield FeatureStore(Path(name))


def _entries(
    contest: Contest, plan: FitPlan, settings: Settings, backend: Backend
) -> dict[str, Entry]:
    """Every model has g, h and f, and adapts by mixed effects, whichever method answers."""
    wanted, slots = settings.methods.choose, options_of(plan, unvalidated(settings.search, plan))
    names = [*(METHODS if wanted in ("auto", JOINED) else [wanted]), *settings.methods.compare]
    candidates: dict[str, list[Options]] = {}
    for name in dict.fromkeys([*names, "mixed_effects"]):
        method = method_named(name)
        own = [slots] if name == "slots" else method.candidates(contest.setting)
        if own:
            candidates[name] = own[:1] if method.is_network else own
    only_fitted = {} if "slots" in candidates else {"slots": ("slots", slots, contest.training)}
    return enter(contest, candidates, backend, quietly, only_fitted)
