"""Needs only PyTorch and its usual company: PYTHONPATH=pipeline pytest --noconftest tests/gpu."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from recombo.models.build import frozen
from recombo.models.spec import ModelSpec
from recombo.search.answers import LocalSearcher
from recombo.search.objective import SearchSpec
from recombo.training.examples import Examples
from recombo.training.loop import fit_model
from recombo.training.plan import FitPlan, LossSpec

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("kind", "shape", "encoder"),
    [("table", (12,), "mlp"), ("audio", (8, 8), "conv"), ("image", (1, 16, 16), "conv")],
)
def test_a_gpu_learns_and_searches_as_the_cpu_does(kind, shape, encoder, precision):
    random = np.random.default_rng(0)
    labels = random.integers(0, 4, (400, 2))
    parts = sum(random.uniform(0, 120, (4, *shape))[column] for column in labels.T)
    inputs = parts.astype(np.uint8 if kind == "image" else np.float32)
    spec = ModelSpec(kind, shape, (4, 4), encoder, hidden=32, prior_scale=0.5)
    plan = FitPlan(spec, LossSpec(0.3, 0.5, 1, 10, True, True), 0, 300, augment=kind == "audio")
    model = fit_model(replace(plan, precision=precision), Examples(inputs, labels), "cuda")
    specs = [
        SearchSpec(5),
        SearchSpec(5, "prior", tolerance=0.01, confidence=0.9, optimizer="newton"),
    ]
    on_cpu = LocalSearcher(frozen(spec, model.weights()))(inputs, specs).outputs
    assert model.memory.is_cuda and (on_cpu == labels).mean() > 0.95
    for bf16 in (False, True):
        assert (LocalSearcher(model, bf16)(inputs, specs).outputs == on_cpu).mean() > 0.95


@pytest.mark.parametrize("structure", ["primitive_function", None])
def test_a_gpu_learns_to_copy_a_sequence(structure):
    tokens = np.random.default_rng(0).integers(2, 8, (400, 4), np.int32)
    tokens[:, -1] = 1
    spec = ModelSpec(
        "sequence", (4,), (8, 8), "lstm", composition=None, hidden=32, target="sequence"
    )
    spec = replace(spec, target_shape=(4,), structure=structure)
    plan = FitPlan(spec, LossSpec(0.3, 0.05, alignment=True), 0, 300, 64, 0.01, clip=1.0)
    model = fit_model(plan, Examples(tokens, tokens), "cuda")
    assert (LocalSearcher(model)(tokens).outputs == tokens).mean() > 0.95
