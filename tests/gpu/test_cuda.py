"""Needs only PyTorch, NumPy and pytest: PYTHONPATH=pipeline pytest --noconftest tests/gpu."""

import numpy as np
import pytest
import torch

from recombo.models.slot_model import SlotModel
from recombo.models.spec import ModelSpec
from recombo.search import SearchSpec, predict
from recombo.training.loop import fit_model
from recombo.training.plan import FitPlan, LossSpec

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.mark.parametrize(
    ("kind", "shape", "encoder"),
    [("table", (12,), "mlp"), ("audio", (8, 8), "conv"), ("image", (1, 16, 16), "conv")],
)
def test_a_gpu_learns_and_searches_as_the_cpu_does(kind, shape, encoder):
    random = np.random.default_rng(0)
    labels = random.integers(0, 4, (400, 2))
    parts = sum(random.uniform(0, 120, (4, *shape))[column] for column in labels.T)
    inputs = parts.astype(np.uint8 if kind == "image" else np.float32)
    spec = ModelSpec(kind, shape, (4, 4), encoder, hidden=32, prior_scale=0.5)
    plan = FitPlan(spec, LossSpec(0.3, 0.5, 1, 10, True, True), 0, 300, augment=kind == "audio")
    model = fit_model(plan, inputs, labels, "cuda")
    on_cpu = predict(SlotModel.frozen(spec, model.weights()), inputs, [SearchSpec(5)]).labels[0]
    assert model.memory.is_cuda and (on_cpu == labels).mean() > 0.95
    for bf16 in (False, True):
        assert (predict(model, inputs, [SearchSpec(5)], bf16).labels[0] == on_cpu).mean() > 0.95
