"""Gaussian process regression of an outcome, with a product over factors of kernels on levels.

For two different levels i and j of a factor, the kernel is

    exp(sᵢ + sⱼ − cost − ‖eᵢ − eⱼ‖² − Σₖ wₖ (xᵢₖ − xⱼₖ)²),

with a learnt log scale s and embedding e for each level, and a weight w for each descriptor x.
The embeddings have a Gaussian variational posterior, as in the Bayesian GP-LVM (Titsias and
Lawrence 2010), because point estimates overfit a few hundred rows. Unordered factors make the
kernel the mean over their permutations.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from recombo.core.serialization import Arrays
from recombo.data.design import Design
from recombo.methods.base import learnt
from recombo.methods.outcomes.base import CombinationMeans, PredictFunction, RegressionMethod
from recombo.training.gaussians import GaussianProcess

_EMBEDDING_SIZE = 3
_STEPS = 80
_BATCH_SIZE = 400
_MIN_NOISE_VARIANCE = 1e-4
# The mean and standard deviation of each parameter's Gaussian prior, and Adam's step size for it.
# The embedding e is `embeddings` times the exponential of `log_embedding_scale`.
_SHARED_PARAMETERS = {"log_amplitude": (0.0, 2.0, 0.1), "log_noise": (-2.5, 3.0, 0.1)}
_FACTOR_PARAMETERS = {
    "log_cost": (-2.0, 1.0, 0.1),
    "log_scales": (0.0, 0.11, 0.05),
    "log_weights": (-2.0, 1.5, 0.1),
    "log_embedding_scale": (-1.4, 0.7, 0.05),
    "embeddings": (0.0, 1.0, 0.2),
}
_INITIAL_EMBEDDING_STD = 0.4
# An exact Gaussian process takes O(n³) time, so larger data is subsampled.
_MAX_COMBINATIONS = 2000


class ProductKernel:
    """The fitted kernel, averaged over the posterior of the embeddings."""

    def __init__(self, design: Design, parameters: Arrays) -> None:
        self._design = design
        self._parameters = parameters
        self._amplitude = float(np.exp(parameters["log_amplitude"]))
        self.noise_variance = float(np.exp(parameters["log_noise"])) + _MIN_NOISE_VARIANCE

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The (first, second) covariance of two (rows, factors) arrays of level indices."""
        kernels, first, second = self._level_kernels(first, second)
        return reduce(np.add, _product_terms(self._design, self._amplitude, kernels, first, second))

    def diagonal(self, labels: np.ndarray) -> np.ndarray:
        """Each row's prior variance."""
        kernels, labels, _ = self._level_kernels(labels, labels)
        terms = [
            np.prod([kernels[k][labels[:, k], labels[:, j]] for k, j in enumerate(order)], axis=0)
            for order in self._design.factor_orders
        ]
        return self._amplitude * np.mean(terms, axis=0)

    def _level_kernels(
        self, first: np.ndarray, second: np.ndarray
    ) -> tuple[dict[int, np.ndarray], np.ndarray, np.ndarray]:
        """Each factor's kernel between the levels that occur, and the rows as indices into it."""
        first_levels, first = _renumber(self._design, first)
        second_levels, second = _renumber(self._design, second)
        kernels: dict[int, np.ndarray] = {}
        for index, factors in enumerate(self._design.level_sets):
            kernel = self._expected_kernel(factors[0], first_levels[index], second_levels[index])
            kernels |= dict.fromkeys(factors, kernel)
        return kernels, first, second

    def _expected_kernel(self, factor: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        def parameter(name: str) -> np.ndarray:
            return self._parameters[f"{factor}.{name}"]

        def per_level(name: str) -> np.ndarray:
            """A per-level parameter, padded with zeros (the prior) for levels added later."""
            values = parameter(name)
            added = self._design.level_counts[factor] - len(values)
            return np.concatenate([values, np.zeros((added, *values.shape[1:]))])

        scale = np.exp(parameter("log_embedding_scale"))
        means = scale * per_level("embeddings")
        variances = np.square(scale * np.exp(per_level("log_embedding_stds")))
        descriptors = self._design.descriptors[factor]
        weighted = descriptors * np.sqrt(np.exp(parameter("log_weights")) / descriptors.shape[1])
        distances = np.exp(parameter("log_cost")) + np.zeros((len(first), len(second)))
        if weighted.size:
            distances += cdist(weighted[first], weighted[second], "sqeuclidean")
        for mean, variance in zip(means.T, variances.T, strict=True):
            # E[exp(−d²)] for a Gaussian d, in closed form.
            spread = 1 + 2 * (variance[first, None] + variance[second])
            distances += np.square(mean[first, None] - mean[second]) / spread + np.log(spread) / 2
        distances[first[:, None] == second] = 0
        log_scales = per_level("log_scales")
        return np.exp(log_scales[first, None] + log_scales[second] - distances)


def _renumber(design: Design, labels: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The distinct levels of each of `design.level_sets`, and `labels` as indices into those."""
    distinct, indices = [], np.empty_like(labels)
    for factors in design.level_sets:
        levels, inverse = np.unique(labels[:, factors], return_inverse=True)
        indices[:, factors] = inverse.reshape(len(labels), -1)
        distinct.append(levels)
    return distinct, indices


def _product_terms(
    design: Design,
    amplitude: float,
    kernels: dict[int, np.ndarray],
    first: np.ndarray,
    second: np.ndarray,
) -> Iterator[np.ndarray]:
    """The (first, second) term of each of `design.factor_orders`. Their sum is the covariance."""
    for order in design.factor_orders:
        scale = amplitude / len(design.factor_orders)
        term = (scale * kernels[0]).take(second[:, order[0]], axis=1)[first[:, 0]]
        for factor in range(1, len(order)):
            term *= kernels[factor].take(second[:, order[factor]], axis=1)[first[:, factor]]
        yield term


def fit_kernel(
    design: Design,
    labels: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    random: np.random.Generator,
) -> Arrays:
    """Maximises the evidence lower bound with Adam, and returns the kernel's parameters.

    `targets` are standardised, and the noise variance of each is inversely proportional to
    `weights`. On larger data each step takes the neighbours of a random combination.
    """
    parameters, optimizer = _initial_parameters(design, labels, random)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [round(0.7 * _STEPS)], gamma=0.3)
    for _ in range(_STEPS):
        distances = (labels != random.choice(labels)).sum(1) + random.random(len(labels))
        rows = distances.argpartition(min(_BATCH_SIZE, len(labels) - 1))[:_BATCH_SIZE]
        loss = _likelihood_loss(
            design, parameters, labels[rows], targets[rows], weights[rows], random
        )
        optimizer.zero_grad()
        (loss * len(labels) / len(rows) + _prior_loss(parameters)).backward()
        optimizer.step()
        schedule.step()
    return {name: value.detach().numpy() for name, value in parameters.items()}


def _initial_parameters(
    design: Design, labels: np.ndarray, random: np.random.Generator
) -> tuple[dict[str, Tensor], torch.optim.Optimizer]:
    values = {name: np.array(mean) for name, (mean, _, _) in _SHARED_PARAMETERS.items()}
    is_measured = design.is_measured(labels)
    for factor, *_ in design.level_sets:
        count, columns = design.descriptors[factor].shape
        shapes = {"log_scales": (count,), "log_weights": (columns,)}
        for name, (mean, _, _) in _FACTOR_PARAMETERS.items():
            values[f"{factor}.{name}"] = np.full(shapes.get(name, ()), mean)
        # An unmeasured level is initialised at its prior, where its gradient is zero.
        mask = np.tile(is_measured[factor][:, None], _EMBEDDING_SIZE)
        stds = np.where(mask, _INITIAL_EMBEDDING_STD, 1)
        values[f"{factor}.embeddings"] = random.normal(scale=stds) * mask
        values[f"{factor}.log_embedding_stds"] = np.log(stds)
    parameters = {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}
    by_step_size: dict[float, list[Tensor]] = {}
    for name, value in parameters.items():
        step_size = _prior(name)[2] if not name.endswith("stds") else 0.1
        by_step_size.setdefault(step_size, []).append(value)
    groups = [{"params": values, "lr": step_size} for step_size, values in by_step_size.items()]
    return parameters, torch.optim.Adam(groups, fused=True)


def _prior(name: str) -> Sequence[float]:
    return (_SHARED_PARAMETERS | _FACTOR_PARAMETERS)[name.rpartition(".")[2]]


def _prior_loss(parameters: dict[str, Tensor]) -> Tensor:
    """The ELBO's regulariser: the hyperparameters' negative log prior, and the embeddings' KL."""
    terms = []
    for name, value in parameters.items():
        if name.endswith("stds"):
            terms.append(((2 * value).exp() / 2 - value).sum())
        else:
            mean, std, _ = _prior(name)
            terms.append((value - mean).square().sum() / (2 * std**2))
    return torch.stack(terms).sum()


def _sample_log_kernel(
    design: Design,
    parameters: dict[str, Tensor],
    factor: int,
    levels: np.ndarray,
    random: np.random.Generator,
) -> Tensor:
    """The (levels, levels) log kernel for one draw of the embeddings, by reparameterization."""

    def parameter(name: str) -> Tensor:
        return parameters[f"{factor}.{name}"]

    indices = torch.from_numpy(levels)
    noise = torch.from_numpy(random.normal(size=(len(levels), _EMBEDDING_SIZE)))
    points = (
        parameter("embeddings")[indices] + parameter("log_embedding_stds")[indices].exp() * noise
    )
    points = points * parameter("log_embedding_scale").exp()
    if columns := design.descriptors[factor].shape[1]:
        descriptors = torch.from_numpy(design.descriptors[factor][levels])
        points = torch.hstack(
            [points, descriptors * (parameter("log_weights").exp() / columns).sqrt()]
        )
    offsets = parameter("log_scales")[indices] - points.square().sum(1)
    cost = parameter("log_cost").exp() * (1 - torch.eye(len(levels), dtype=torch.float64))
    return offsets[:, None] + offsets + 2 * points @ points.T - cost


def _likelihood_loss(
    design: Design,
    parameters: dict[str, Tensor],
    labels: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    random: np.random.Generator,
) -> Tensor:
    """A surrogate whose gradient is that of the negative log marginal likelihood.

    The gradient for the covariance matrix has a closed form. It is summed over the rows of each
    level here, so that autograd only handles (levels, levels) matrices.
    """
    distinct, labels = _renumber(design, labels)
    log_kernels: dict[int, Tensor] = {}
    for factors, levels in zip(design.level_sets, distinct, strict=True):
        log_kernel = _sample_log_kernel(design, parameters, factors[0], levels, random)
        log_kernels |= dict.fromkeys(factors, log_kernel)
    kernels = {factor: values.detach().exp().numpy() for factor, values in log_kernels.items()}
    amplitude = parameters["log_amplitude"].exp().item()
    noise = parameters["log_noise"].exp() + _MIN_NOISE_VARIANCE
    terms = list(_product_terms(design, amplitude, kernels, labels, labels))
    covariance = np.sum(terms, axis=0)
    np.fill_diagonal(covariance, covariance.diagonal() + noise.item() / weights)
    gradient = GaussianProcess(covariance).log_likelihood_gradient(targets)

    one_hot = [np.eye(len(kernels[factor]))[column] for factor, column in enumerate(labels.T)]
    total = noise * (gradient.diagonal() / weights).sum()
    for order, term in zip(design.factor_orders, terms, strict=True):
        term *= gradient
        total = total + parameters["log_amplitude"] * term.sum()
        for factor, other in enumerate(order):
            by_level = one_hot[factor].T @ term @ one_hot[other]
            total = total + (log_kernels[factor] * torch.from_numpy(by_level)).sum()
    return -total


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
        random = np.random.default_rng(self.seed)
        data = {"labels": training.labels, "targets": training.targets, "weights": training.weights}
        parameters = fit_kernel(training.design, **data, random=random)
        rows = np.sort(random.permutation(len(training))[:_MAX_COMBINATIONS])
        kept: dict[str, Any] = {name: array[rows] for name, array in data.items()}
        return replace(self, parameters=parameters, **kept)

    def predictor(self, design: Design) -> PredictFunction:
        return Posterior(self, design).mean


class Posterior:
    """The fitted process, in standardised units. `labels` are (rows, factors) level indices."""

    def __init__(self, fit: ProductKernelProcess, design: Design) -> None:
        self._fit = fit
        self._kernel = ProductKernel(design, fit.parameters)
        self.noise_variance = self._kernel.noise_variance

    @cached_property
    def _process(self) -> GaussianProcess:
        noise = np.diag(self.noise_variance / self._fit.weights)
        return GaussianProcess(self._cross_covariance(self._fit.labels) + noise)

    def _cross_covariance(self, labels: np.ndarray) -> np.ndarray:
        return self._kernel(labels, self._fit.labels)

    def mean(self, labels: np.ndarray) -> np.ndarray:
        return self._process.mean(self._cross_covariance(labels), self._fit.targets)

    def std(self, labels: np.ndarray) -> np.ndarray:
        """The standard deviation of a new measurement, noise included."""
        prior = self._kernel.diagonal(labels)
        variance = self._process.variance(self._cross_covariance(labels), prior)
        return np.sqrt(variance + self.noise_variance)

    def covariance(self, labels: np.ndarray) -> np.ndarray:
        """The (rows, rows) covariance of the true outcomes, without noise."""
        prior = self._kernel(labels, labels)
        return self._process.covariance(self._cross_covariance(labels), prior)
