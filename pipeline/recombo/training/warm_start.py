"""Starts linear g, h and f from the additive model, in closed form.

With hundreds of levels and few rows of each, gradient descent from random weights overfits: its
classifier has far more variance than one made of class means. So g starts as linear discriminant
analysis for each factor, with the other factors counted as noise. h starts as its inverse, which
lets the latent search subtract those factors again.
"""

import numpy as np
import torch
from torch import nn

from recombo.data.grid import Unordered, combination_ids
from recombo.nn.compositions import Sum
from recombo.nn.layers import LevelPrior
from recombo.training.batches import Examples
from recombo.training.gaussians import Moments, whitening
from recombo.training.kriging import AdditiveKriging
from recombo.training.networks import SlotNetwork


@torch.no_grad()
def warm_start(model: SlotNetwork, examples: Examples) -> None:
    """Sets the weights from stored rows of features. The scaler must be fitted."""
    spec, unordered = model.spec, Unordered(model.spec.unordered)
    labels, rows = unordered.mirrors(examples.targets)
    moments = Moments.of(model.preprocess(examples.inputs).numpy()[rows], labels)
    groups = combination_ids(unordered.canonical(moments.combinations))
    kriging = AdditiveKriging.of(moments, spec.levels, groups, examples.ranks)
    residuals = kriging.leave_one_out_residuals
    interaction = residuals.T @ residuals / len(residuals)
    effects = np.split(kriging.effects, np.cumsum(spec.levels)[:-1])
    mean = np.sum([by_level.mean(0) for by_level in effects], axis=0)
    effects = [by_level - by_level.mean(0) for by_level in effects]
    covariances = [by_level.T @ by_level / len(by_level) for by_level in effects]
    # At this scale, the level prior's logits are Gaussian log likelihoods.
    scale = (2 * (spec.prior_scale or 0.5)) ** -0.5
    for factor, between in enumerate(covariances):
        whitener = whitening(moments.noise + interaction + sum(covariances) - between)
        axes = np.linalg.eigh(whitener.T @ between @ whitener)[1][:, ::-1][:, : spec.slot_size]
        axes = np.pad(axes, ((0, 0), (0, spec.slot_size - axes.shape[1])))
        encoder = scale * whitener @ axes
        centres = effects[factor] @ encoder
        _set_linear(model.g[factor], encoder, -mean @ encoder)
        if isinstance(model.f, LevelPrior):
            model.f.centres[factor].copy_(torch.from_numpy(centres))
        else:
            _set_linear(model.f[factor], centres.T, -np.square(centres).sum(1) / 2)
        if isinstance(model.h, Sum):
            decoder = axes.T @ np.linalg.inv(whitener) / scale
            _set_linear(model.h.decoders[factor], decoder, mean / spec.slots)
        if spec.product_rank:
            # A softmax would bend the parts to suit the seen combinations, at the holes' cost.
            model.h.decoders[factor].requires_grad_(False)
            dimensions = max(min(len(centres) - 1, spec.slot_size), 1)
            model.h.product.scales[factor] = (
                np.square(centres).sum(1).mean() / dimensions
            ) ** 0.5 or 1


def _set_linear(network: nn.Module, weights: np.ndarray, bias: np.ndarray) -> None:
    """Makes a network of one linear layer compute x @ weights + bias."""
    weight_parameter, bias_parameter = network.parameters()
    weight_parameter.copy_(torch.from_numpy(weights).T)
    bias_parameter.copy_(torch.from_numpy(bias))
