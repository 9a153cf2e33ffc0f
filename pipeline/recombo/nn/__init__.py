"""Yuanpeng Li's method for compositional generalization, in plain PyTorch.

An encoder g maps an input X to a latent vector, or slot, for each factor. A predictor f reads each
factor from its slot, and a decoder h reconstructs X from all the slots. At test time the slots are
optimised until h reconstructs the input. This package imports nothing but torch.
"""

from recombo.nn.model import EntropyRegularizer, SlotModel
from recombo.nn.search import SearchResult, latent_search

__all__ = ["EntropyRegularizer", "SearchResult", "SlotModel", "latent_search"]
