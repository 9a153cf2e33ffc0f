"""The methods that train a PyTorch network: Li's g, h and f, and the ordinary network."""

from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import torch

from recombo.methods.base import (
    ClassificationMethod,
    Fits,
    Scorer,
    TrainingContext,
    TrainingSet,
    learnt,
)
from recombo.methods.grid import Grid
from recombo.methods.mixed_effects import KrigedMeans, MixedEffects, large_grid_scorer
from recombo.methods.scores import Distances, Product, Scores
from recombo.training.architectures import Weights
from recombo.training.config import LossSpec, SearchSpec, TrainConfig
from recombo.training.gaussians import Moments, ledoit_wolf_shrinkage, whitening
from recombo.training.loop import train_network
from recombo.training.networks import frozen
from recombo.training.search import local_searcher
from recombo.training.search_tuning import default_search
from recombo.training.targets import TARGETS, Target

SLOTS = "slots"
# The same fit without the search.
ENCODER_ONLY = "encoder_only"
FINETUNED = "finetuned"
_MANY_LEVELS_WEIGHT_DECAY = 1.0

# Rows of one combination are seldom independent, so this many count as one. However many there
# are, a seen mean keeps at most the given share of its residual.
_ROWS_PER_SAMPLE = 12
_MAX_KEPT = 0.6
# The fraction of the interaction covariance that is added to the noise covariance, for seen
# combinations and for unseen ones (holes).
_SEEN_SHARE, _HOLE_SHARE = 0.1, 0.5
# Unseen combinations also get this fraction of the between-combination covariance. That is the
# closed form of optimising their latent vectors with an L2 penalty on the distance moved.
_BETWEEN_SHARE = 0.05
# A hole may also differ in directions in which no training row varies.
_ISOTROPIC_SHARE = 0.02


@dataclass(frozen=True)
class NetworkMethod(ClassificationMethod):
    """A network's configuration and weights, and the latent search with which it predicts."""

    reads = "inputs"
    runs_on = "gpu"

    # The planner gives it. The registry's instance has none.
    config: TrainConfig = cast(TrainConfig, None)
    search: SearchSpec = SearchSpec()
    weights: Weights = learnt()

    def applies_to(self, target: Target) -> bool:
        return True

    def for_folds(self, context: TrainingContext) -> Self:
        return type(self)(context.planner.shortened(self.config), self.search)

    def fit(self, training: TrainingSet, device: str) -> Self:
        return replace(self, weights=train_network(self.config, training.rows, device).weights())

    def network(self) -> Any:
        """The fitted network, as a frozen PyTorch module."""
        return frozen(self.config.model, self.weights)

    def scorer(self, grid: Grid, device: str, precision: str) -> Scorer:
        searcher = local_searcher(self.config.model, self.weights, precision, device)
        target = TARGETS[self.config.model.target]
        f = self.network().f if target.predicts_levels else None

        def score(rows: np.ndarray) -> Scores:
            result = searcher(rows, [self.search])
            if f is None:
                return Scores(result.outputs[0], None, result.confidence[0], result.steps[0])
            logits = torch.cat(f(torch.from_numpy(result.slots[0])), 1).double().numpy()
            return Scores(grid.from_level_logits(logits), search_steps=result.steps[0])

        return score


@dataclass(frozen=True)
class Slots(NetworkMethod):
    """g, h and f. Its fit is so long that `steps.slots` gives it stages of its own."""

    description = (
        "Li's method. A network g gives each factor a slot, a search moves the slots until a "
        "second network h rebuilds the input from them, and a third, f, reads the levels off."
    )
    is_rival = False

    # For the exact search. Without it, h alone decides.
    memory: MixedEffects | None = learnt()

    def candidates(self, context: TrainingContext) -> list[Self]:
        plan = context.planner.plan(context.seed)
        search = default_search(context.settings.search, plan)
        return [replace(self, config=plan, search=search)]

    def fit(self, training: TrainingSet, device: str) -> Self:
        fit = super().fit(training, device)
        return fit.with_memory(training) if self.search.is_exact else fit

    def with_memory(self, training: TrainingSet) -> Self:
        """Adds the memory of the seen combinations, if h has a product term."""
        if not self.config.model.product_rank:
            return self
        network = self.network()
        product, metric = _at_centres(network)[1], network.scaler.metric.double().numpy()
        assert product is not None
        return replace(
            self, memory=fit_memory(training, product.transformed(np.linalg.inv(metric)), metric)
        )

    def scorer(self, grid: Grid, device: str, precision: str) -> Scorer:
        """The exact search tries the levels' centres as the slots, and h says which fit best.

        On an enumerated grid it tries them all. On a larger one, g proposes the candidates, from
        slots that the gradient search has refined.
        """
        if not self.search.is_exact:
            return super().scorer(grid, device, precision)
        if self.memory and grid.is_enumerated:
            return self.memory.scorer(grid, device, precision)
        propose = super().scorer(grid, device, precision)
        if self.memory:
            return large_grid_scorer(self.memory, grid, propose)
        network = self.network()
        effects, product = _at_centres(network)

        def score(rows: np.ndarray) -> Scores:
            distances = Distances(network.preprocess(rows).numpy(), effects, product=product)
            if grid.is_enumerated:
                return Scores(distances.of_holes(grid, grid.combinations[None]))
            return replace(propose(rows), distances=distances)

        return score

    def with_variants(self, name: str) -> Fits:
        if self.config.model.composition is None:
            return {name: self}
        return {name: self, _without_search(name): replace(self, search=SearchSpec(), memory=None)}

    def members(self, name: str) -> list[str]:
        """After the exact search, f's reading of g(X) still counts, as far as validation says."""
        return [name, _without_search(name)] if self.memory else [name]


def _without_search(name: str) -> str:
    return ENCODER_ONLY if name == SLOTS else f"{name}.{ENCODER_ONLY}"


def _at_centres(network: Any) -> tuple[np.ndarray, Product | None]:
    """h's part for each level's centre, (all levels, whitened features), and its product term."""
    h, centres = network.h, list(enumerate(network.f.centres))
    effects = torch.cat([h.decoders[k](slots) for k, slots in centres]).numpy()
    if h.product is None:
        return effects, None
    codes = torch.cat([h.product.code(slots, k) for k, slots in centres])
    return effects, Product(codes.numpy(), h.product.output.numpy())


class Finetuned(NetworkMethod):
    """The slots, h and f that were trained together with a pretrained encoder, as the top of g."""

    description = "Li's method with the pretrained encoder trained as the body of g."
    is_rival = False
    reads = "finetuned"


class Plain(NetworkMethod):
    """The encoders, data and steps of g, h and f, with cross-entropy alone.

    It is tuned over the learning rate and weight decay, with as many trials as g, h and f get.
    """

    description = "An ordinary network."
    is_gated = False

    def candidates(self, context: TrainingContext) -> list[Self]:
        planner, trials = context.planner, context.settings.tune.trials
        unregularized = planner.with_values({"model.lambda": 0.0, "model.alpha": 0.0})
        plan = unregularized.plan_from_scratch(context.seed)
        spec = replace(plan.model, composition=None, prior_scale=None, structure=None)
        spec = replace(spec, target=planner.target.supervised().name)
        if spec.encoder == "linear" and planner.has_many_levels:
            # With few rows for each of many levels, a deeper or freer network only overfits.
            spec = replace(spec, encoder="residual")
            plan = replace(plan, weight_decay=max(plan.weight_decay, _MANY_LEVELS_WEIGHT_DECAY))
        elif spec.encoder == "linear":
            # A hidden layer is what this rival has over the linear ones.
            spec = replace(spec, encoder="mlp")
        plan = replace(plan, model=spec, loss=LossSpec(), memory=1)
        augments = [plan.augment]
        if plan.augment and context.settings.train.augment == "auto":
            augments.append(False)
        plans = [replace(plan, augment=augment) for augment in augments]
        random = np.random.default_rng([plan.seed, 3])
        for _ in range(trials):
            rate = plan.learning_rate * 10 ** random.uniform(-1, 0.4)
            decay = 10 ** random.uniform(-3, 0)
            plans.append(replace(plan, learning_rate=rate, weight_decay=decay))
        return [replace(self, config=plan) for plan in plans[: max(trials, 1)]]


def fit_memory(training: TrainingSet, product: Product, metric: np.ndarray) -> MixedEffects:
    """The memory of the exact search: what h leaves unexplained in each seen combination.

    A hole borrows that from similar combinations by kriging, which also fits h's additive parts
    again. A seen combination keeps its own residual, as far as that is interaction and not noise.
    `product` is h's product term at the levels' centres, and `metric` is h's whitener.
    """
    kriged = KrigedMeans.of(training, product, metric)
    moments, interaction = kriged.moments, kriged.interaction
    of_holes = (
        moments.noise + _HOLE_SHARE * interaction + _BETWEEN_SHARE * moments.between_covariance
    )
    of_holes += _ISOTROPIC_SHARE * of_holes.diagonal().mean() * np.eye(len(of_holes))
    # The part of a residual that its levels' effects take up stays in the mean.
    noise = (1 - kriged.leverages[:, None]) * _noise_in(kriged.residuals, moments)
    kriged = replace(kriged, seen_means=moments.means - noise)
    return MixedEffects.of(kriged, moments.noise + _SEEN_SHARE * interaction, of_holes)


def _noise_in(residuals: np.ndarray, moments: Moments) -> np.ndarray:
    """Estimates the sampling noise in the leave-one-out `residuals` of the combination means.

    This is the best linear unbiased predictor of a random effect, in each direction on its own.
    Where the residuals vary no more than noise does, they are all noise.
    """
    whitener = whitening(moments.noise)
    whitened = residuals @ whitener
    variances, axes = np.linalg.eigh(whitened.T @ whitened / len(whitened))
    variances += ledoit_wolf_shrinkage(whitened) * (variances.mean() - variances)
    interaction = (variances - np.mean(1 / moments.counts)).clip(min=0)
    kept = _MAX_KEPT * interaction / (interaction + _ROWS_PER_SAMPLE / moments.counts[:, None])
    basis = whitener @ axes
    return np.asarray((residuals @ basis * (1 - kept)) @ np.linalg.inv(basis))
