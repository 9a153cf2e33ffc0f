"""Li's method: the encoder g, a latent search through the decoder h, and then the predictor f."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import cast

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.journal import Result, digest_of
from recombo.core.record import Progress
from recombo.core.settings import Search
from recombo.data.splitting.folds import Rows
from recombo.execution.backend import Backend
from recombo.methods.base import FitContext, InferenceChoice, Options, Scorer, StagedMethod, Tuning
from recombo.methods.grid import Grid
from recombo.methods.network import Network, network_options, plan_of
from recombo.methods.scores import Distances, Scores
from recombo.models.build import frozen
from recombo.models.compositions import Sum
from recombo.models.predictors import LevelPrior
from recombo.models.slot_model import SlotModel
from recombo.search.answers import local_searcher
from recombo.search.objective import SearchSpec
from recombo.tuning.early_stopping import StoppingRule
from recombo.tuning.search import SEEN_ROWS, default_search, tune_search
from recombo.tuning.trials import TrainJob, Trial, TuneJob

SLOTS = "slots"
# The same fit without the search.
ENCODER_ONLY = "encoder_only"


class Slots(Network, StagedMethod):
    """g, h and f. Its inference is the latent search."""

    description = (
        "Li's method. A network g gives each factor a slot, a search moves the slots until a "
        "second network h rebuilds the input from them, and a third, f, reads the levels off."
    )
    is_rival = False

    def candidates(self, context: FitContext) -> list[Options]:
        plan = context.planner.default_plan(context.seed)
        return [network_options(plan, default_search(context.settings.search, plan))]

    def scorer(self, fitted: Result, grid: Grid, device: str, precision: str) -> Scorer:
        """With many levels, a search ends by trying the levels' own centres as the slots.

        Gradient steps stop at a local optimum there. With a linear h, the reconstruction error of
        any combination of centres is a distance, which costs less than one more step.
        """
        score = super().scorer(fitted, grid, device, precision)
        plan = plan_of(fitted.notes)
        is_searched = fitted.notes["search"]["steps"] and plan.model.composition == "interacting"
        if not (plan.warm_start and plan.model.prior_scale and is_searched):
            return score
        model = cast(SlotModel, frozen(plan.model, fitted.arrays))
        pairs = zip(cast(Sum, model.h).painters, cast(LevelPrior, model.f).centres, strict=True)
        effects = np.concatenate([decoder(centres).numpy() for decoder, centres in pairs])

        def rescore(rows: np.ndarray) -> Scores:
            scores, distances = score(rows), Distances(model.preprocess(rows).numpy(), effects)
            if grid.is_enumerated:
                return replace(scores, values=distances.of_holes(grid, grid.combinations[None]))
            return replace(scores, distances=distances)

        return rescore

    def variants(self, fitted: Result) -> dict[str, Result]:
        plan = plan_of(fitted.notes)
        if plan.model.composition is None:
            return {}
        return {ENCODER_ONLY: Result(fitted.arrays, network_options(plan))}

    def tune(
        self, contexts: Sequence[FitContext], backend: Backend, progress: Progress
    ) -> list[Tuning]:
        """Searches λ, α and the variant with short trials. All repeats share one experiment."""
        contexts[0].planner.check()
        jobs = {}
        for repeat, context in enumerate(contexts):
            count = context.settings.tune.trials
            # Without trials, one short fit still runs, to compare searches.
            has_search = context.planner.default_plan(context.seed).model.composition is not None
            if context.can_tune and (count or has_search):
                jobs[repeat] = TuneJob(context.planner, context.seed, context.tuning_split, count)
        results = backend.tune(list(jobs.values()), progress) if jobs else []
        trials = dict(zip(jobs, results, strict=True))
        return [_tuning(context, trials.get(r, [])) for r, context in enumerate(contexts)]

    def train(
        self, jobs: Sequence[tuple[Options, Rows]], backend: Backend, progress: Progress
    ) -> list[Result]:
        train_jobs = [TrainJob(plan_of(options), rows) for options, rows in jobs]
        fits = []
        for job, result in zip(train_jobs, backend.train(train_jobs, progress), strict=True):
            fit = self.finish(job, result)
            fits.append(replace(fit, notes={**fit.notes, "curve": result.notes}))
        return fits

    def finish(self, job: TrainJob, trained: Result) -> Result:
        """The fit from a job's trained weights, with whatever the target fits afterwards."""
        model = frozen(job.plan.model, trained.arrays)
        model.target.finish(model, job.rows.sample(), job.plan.seed)
        return Result(model.weights(), network_options(job.plan))

    def tune_inference(
        self,
        context: FitContext,
        fit: Result,
        trial_fit: Result | None,
        backend: Backend,
        settings: Search | None = None,
    ) -> InferenceChoice:
        """Returns an entry of outputs/infer/searches.json. An ablation gives other `settings`."""
        settings = settings or context.settings.search
        plan, split = plan_of(fit.notes), context.tuning_split
        if trial_fit is None or settings.steps == 0 or plan.model.composition is None:
            search = default_search(settings, plan)
            return {"chosen": asdict(search), "skipped_share": 0.0, "tried": [], "curve": []}

        def compute() -> Result:
            searcher = backend.searcher(plan_of(trial_fit.notes).model, trial_fit.arrays)
            return Result(notes=tune_search(searcher, settings, plan, split))

        inputs = (plan, digest_of(trial_fit), split, settings)
        return dict(backend.once("search", inputs, compute).notes)

    def inference_options(self, options: Options, choice: InferenceChoice) -> Options:
        return network_options(plan_of(options), SearchSpec(**choice["chosen"]))

    def simpler_inference(
        self, context: FitContext, choice: InferenceChoice
    ) -> tuple[str, InferenceChoice] | None:
        if not choice["chosen"]["steps"] or context.settings.search.steps != "auto":
            return None
        return ENCODER_ONLY, {**choice, "chosen": asdict(SearchSpec()), "skipped_share": 0.0}

    def with_inference(self, context: FitContext, fit: Result, choice: InferenceChoice) -> Result:
        """The error below which a row skips the search is measured on this fit."""
        plan, search = plan_of(fit.notes), SearchSpec(**choice["chosen"])
        if choice["skipped_share"]:
            precision = context.settings.infer.precision
            searcher = local_searcher(plan.model, fit.arrays, precision, "cpu")
            rows = context.seen_rows.sample().subsample(SEEN_ROWS).inputs
            search = StoppingRule(search, choice["skipped_share"]).spec_for(searcher, rows)
        return Result(fit.arrays, network_options(plan, search))


def _tuning(context: FitContext, trials: list[Trial]) -> Tuning:
    """The best finished trial at full length, or the default plan if there were no trials."""
    planner = context.planner
    best = Trial(planner.variants()[0], planner.default_plan(context.seed))
    if trials:
        finished = [trial for trial in trials if trial.weights is not None]
        if not finished:
            raise RecomboError(f"No tuning trial finished. {trials[0].failure}")
        best = max(finished, key=lambda trial: trial.score)
    loss = best.plan.loss
    plan = planner.plan(best.variant, loss.norm_weight, loss.alpha, context.seed)
    return Tuning([network_options(plan)], trials, best)
