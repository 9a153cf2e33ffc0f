"""Gaussian process regression of an outcome, with a product over factors of kernels on levels.

For two different levels i and j of a factor, the kernel is

    exp(sᵢ + sⱼ − cost − ‖eᵢ − eⱼ‖² − Σₖ wₖ (xᵢₖ − xⱼₖ)²),

with a learnt log scale s and embedding e for each level, and a weight w for each descriptor x.
The embeddings have a Gaussian variational posterior, as in the Bayesian GP-LVM (Titsias and
Lawrence 2010), because point estimates overfit a few hundred rows. Unordered factors make the
kernel the mean over their permutations.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from recombo.core.serialization import Arrays
from recombo.data.design import Design
from recombo.methods.base import learnt
from recombo.methods.outcomes.base import CombinationMeans, PredictFunction, RegressionMethod
from recombo.nn.search import pairwise_squared_distances
from recombo.training.gaussians import GaussianProcess

_EMBEDDING_SIZE = 3
_STEPS = 80
_BATCH_SIZE = 400
_MIN_NOISE_VARIANCE = 1e-4
# The mean and standard deviation of each parameter's Gaussian prior, and Adam's step size.
# The embedding e is `embeddings` times the exponential of `log_embedding_scale`.
_PRIORS = {
    "log_amplitude": (0.0, 2.0, 0.1),
    "log_noise": (-2.5, 3.0, 0.1),
    "log_cost": (-2.0, 1.0, 0.1),
    "log_scales": (0.0, 0.11, 0.05),
    "log_weights": (-2.0, 1.5, 0.1),
    "log_embedding_scale": (-1.4, 0.7, 0.05),
    "embeddings": (0.0, 1.0, 0.2),
    "log_embedding_stds": (0.0, 1.0, 0.1),
}
_INITIAL_EMBEDDING_STD = 0.4
# An exact Gaussian process takes O(n³) time, so larger data is subsampled.
_MAX_COMBINATIONS = 2000


@dataclass(frozen=True)
class ProductKernel:
    """The kernel on (rows, factors) level indices, averaged over the embeddings' posterior."""

    design: Design
    parameters: dict[str, Tensor]
    # In training, it draws the embeddings instead. Both arguments must then be the same rows.
    random: np.random.Generator | None = None

    @property
    def noise_variance(self) -> Tensor:
        return self.parameters["log_noise"].exp() + _MIN_NOISE_VARIANCE

    def __call__(self, first: np.ndarray, second: np.ndarray, is_paired: bool = False) -> Tensor:
        """The (first, second) covariance, or with `is_paired` only its diagonal."""
        kernels, rows, columns = {}, {}, {}
        for factors in self.design.level_sets:
            # Each kernel is computed only between the levels that occur.
            first_levels, i = torch.tensor(first[:, factors]).unique(return_inverse=True)
            second_levels, j = torch.tensor(second[:, factors]).unique(return_inverse=True)
            kernel = self._between_levels(factors[0], first_levels, second_levels)
            for position, factor in enumerate(factors):
                kernels[factor], rows[factor], columns[factor] = (
                    kernel,
                    i[:, position],
                    j[:, position],
                )

        def term(factor: int, other: int) -> Tensor:
            if is_paired:
                return kernels[factor][rows[factor], columns[other]]
            return kernels[factor].index_select(1, columns[other]).index_select(0, rows[factor])

        orders = self.design.factor_orders
        products = (reduce(torch.mul, map(term, range(len(order)), order)) for order in orders)
        return self.parameters["log_amplitude"].exp() / len(orders) * reduce(torch.add, products)

    def _between_levels(self, factor: int, first: Tensor, second: Tensor) -> Tensor:
        def parameter(name: str) -> Tensor:
            return self.parameters[f"{factor}.{name}"]

        def per_level(name: str) -> Tensor:
            """A per-level parameter, padded with zeros (the prior) for levels added later."""
            values = parameter(name)
            added = self.design.level_counts[factor] - len(values)
            return torch.cat([values, values.new_zeros(added, *values.shape[1:])])

        scale = parameter("log_embedding_scale").exp()
        means, stds = scale * per_level("embeddings"), scale * per_level("log_embedding_stds").exp()
        points = torch.tensor(self.design.descriptors[factor])
        points = points * (parameter("log_weights").exp() / points.shape[1]).sqrt()
        if self.random:
            noise = torch.from_numpy(self.random.normal(size=(len(first), _EMBEDDING_SIZE)))
            points = torch.hstack([points[first], means[first] + stds[first] * noise])
            distances = pairwise_squared_distances(points, points)
        else:
            distances = pairwise_squared_distances(points[first], points[second])
            for mean, variance in zip(means.T, stds.square().T, strict=True):
                # E[exp(−d²)] for a Gaussian d, in closed form.
                spread = 1 + 2 * (variance[first, None] + variance[second])
                distances += (mean[first, None] - mean[second]).square() / spread + spread.log() / 2
        distances = (distances + parameter("log_cost").exp()).masked_fill(
            first[:, None] == second, 0
        )
        log_scales = per_level("log_scales")
        return (log_scales[first, None] + log_scales[second] - distances).exp()

    def likelihood_loss(
        self, labels: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> Tensor:
        """A surrogate whose gradient is that of the negative log marginal likelihood.

        The gradient for the covariance matrix has a closed form, which is faster than autograd's.
        """
        covariance = self(labels, labels) + (self.noise_variance / torch.from_numpy(weights)).diag()
        gradient = GaussianProcess(covariance.detach().numpy()).log_likelihood_gradient(targets)
        return -(covariance * torch.from_numpy(gradient)).sum()

    def prior_loss(self) -> Tensor:
        """The hyperparameters' negative log prior, plus the embeddings' KL divergence."""
        terms = []
        for name, value in self.parameters.items():
            if name.endswith("stds"):
                terms.append(((2 * value).exp() / 2 - value).sum())
            else:
                mean, std, _ = _prior(name)
                terms.append((value - mean).square().sum() / (2 * std**2))
        return torch.stack(terms).sum()


def _prior(name: str) -> tuple[float, float, float]:
    return _PRIORS[name.rpartition(".")[2]]


def _initial_parameters(
    design: Design, labels: np.ndarray, random: np.random.Generator
) -> dict[str, Tensor]:
    values = {name: np.array(_PRIORS[name][0]) for name in ("log_amplitude", "log_noise")}
    is_measured = design.is_measured(labels)
    for factor, *_ in design.level_sets:
        count, columns = design.descriptors[factor].shape
        shapes = {
            "log_cost": (),
            "log_embedding_scale": (),
            "log_scales": (count,),
            "log_weights": (columns,),
        }
        for name, shape in shapes.items():
            values[f"{factor}.{name}"] = np.full(shape, _PRIORS[name][0])
        # An unmeasured level is initialised at its prior, where its gradient is zero.
        mask = np.tile(is_measured[factor][:, None], _EMBEDDING_SIZE)
        stds = np.where(mask, _INITIAL_EMBEDDING_STD, 1)
        values[f"{factor}.embeddings"] = random.normal(scale=stds) * mask
        values[f"{factor}.log_embedding_stds"] = np.log(stds)
    return {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}


@dataclass(frozen=True)
class ProductKernelProcess(RegressionMethod):
    """Learns the kernel from all combinations, and conditions on at most `_MAX_COMBINATIONS`."""

    description = "A Gaussian process that learns which levels of each factor behave alike."
    is_rival = False

    parameters: Arrays = learnt()
    # Of the combinations that it conditions on.
    labels: np.ndarray = learnt()
    targets: np.ndarray = learnt()
    weights: np.ndarray = learnt()

    def fit(self, training: CombinationMeans, device: str) -> Self:
        """Maximises the evidence lower bound with Adam.

        The noise variance of a target is inversely proportional to its weight. On larger data each
        step takes the neighbours of a random combination.
        """
        labels, targets, weights = training.labels, training.targets, training.weights
        random = np.random.default_rng(self.seed)
        parameters = _initial_parameters(training.design, labels, random)
        kernel = ProductKernel(training.design, parameters, random)
        groups = [{"params": [value], "lr": _prior(name)[2]} for name, value in parameters.items()]
        optimizer = torch.optim.Adam(groups, fused=True)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [round(0.7 * _STEPS)], gamma=0.3)
        for _ in range(_STEPS):
            distances = (labels != random.choice(labels)).sum(1) + random.random(len(labels))
            rows = distances.argpartition(min(_BATCH_SIZE, len(labels) - 1))[:_BATCH_SIZE]
            loss = kernel.likelihood_loss(labels[rows], targets[rows], weights[rows])
            optimizer.zero_grad()
            (loss * len(labels) / len(rows) + kernel.prior_loss()).backward()
            optimizer.step()
            schedule.step()
        rows = np.sort(random.permutation(len(training))[:_MAX_COMBINATIONS])
        arrays = {name: value.detach().numpy() for name, value in parameters.items()}
        return replace(
            self,
            parameters=arrays,
            labels=labels[rows],
            targets=targets[rows],
            weights=weights[rows],
        )

    def predictor(self, design: Design) -> PredictFunction:
        return Posterior(self, design).mean


class Posterior:
    """The fitted process, in standardised units. `labels` are (rows, factors) level indices."""

    def __init__(self, fit: ProductKernelProcess, design: Design) -> None:
        self._fit = fit
        self._kernel = ProductKernel(
            design, {n: torch.tensor(a) for n, a in fit.parameters.items()}
        )
        self.noise_variance = float(self._kernel.noise_variance)

    @cached_property
    def _process(self) -> GaussianProcess:
        noise = np.diag(self.noise_variance / self._fit.weights)
        return GaussianProcess(self._cross_covariance(self._fit.labels) + noise)

    def _cross_covariance(self, labels: np.ndarray) -> np.ndarray:
        return self._kernel(labels, self._fit.labels).numpy()

    def mean(self, labels: np.ndarray) -> np.ndarray:
        return self._process.mean(self._cross_covariance(labels), self._fit.targets)

    def std(self, labels: np.ndarray) -> np.ndarray:
        """The standard deviation of a new measurement, noise included."""
        prior = self._kernel(labels, labels, is_paired=True).numpy()
        variance = self._process.variance(self._cross_covariance(labels), prior)
        return np.sqrt(variance + self.noise_variance)

    def covariance(self, labels: np.ndarray) -> np.ndarray:
        """The (rows, rows) covariance of the true outcomes, without noise."""
        prior = self._kernel(labels, labels).numpy()
        return self._process.covariance(self._cross_covariance(labels), prior)
