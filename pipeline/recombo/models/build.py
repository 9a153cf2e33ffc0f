"""Builds the model that a spec describes."""

import torch

from recombo.models.network import Weights
from recombo.models.sequence import PrimitiveFunctionModel, Seq2Seq, SequenceModel
from recombo.models.slot_model import SlotModel
from recombo.models.spec import ModelSpec
from recombo.models.targets import TARGETS

Model = SlotModel | SequenceModel


def build_model(spec: ModelSpec) -> Model:
    if TARGETS[spec.target].has_slots:
        return SlotModel(spec)
    return PrimitiveFunctionModel(spec) if spec.structure else Seq2Seq(spec)


def frozen(spec: ModelSpec, weights: Weights) -> Model:
    with torch.random.fork_rng(devices=[]):
        return build_model(spec).freeze(weights)
