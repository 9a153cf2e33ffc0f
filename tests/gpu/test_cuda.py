"""Needs only PyTorch and its usual company: `make gpu`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from finetuning_task import assert_same_weights, text_task, trained, training_accuracy
from recombo.core.errors import RecomboError
from recombo.data.pretrained import ENCODERS
from recombo.data.pretrained.weights import EncoderSpec, fetch
from recombo.training.batches import Examples
from recombo.training.config import LossSpec, ModelSpec, SearchSpec, TrainConfig
from recombo.training.cuda_graphs import WARM_UP_CALLS, CudaGraphs, GraphedStep
from recombo.training.finetuning.loop import FinetuneTrainer
from recombo.training.loop import Trainer, run_interleaved, train_network
from recombo.training.networks import frozen
from recombo.training.search import LocalSearcher
from tiny_encoders import write_encoder

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


KINDS = {"table": ((12,), "mlp"), "audio": ((8, 8), "conv"), "image": ((1, 16, 16), "conv")}


def task(kind):
    (shape, encoder), random = KINDS[kind], np.random.default_rng(0)
    labels = random.integers(0, 4, (400, 2))
    parts = sum(random.uniform(0, 120, (4, *shape))[column] for column in labels.T)
    inputs = parts.astype(np.uint8 if kind == "image" else np.float32)
    spec = ModelSpec(kind, shape, (4, 4), encoder, hidden=32, prior_scale=0.5)
    plan = TrainConfig(spec, LossSpec(0.3, 0.5, 1, 10, True, True), 0, 300, augment=kind == "audio")
    return plan, Examples(inputs, labels)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_trains_as_the_eager_step_does(monkeypatch, kind, precision):
    plan, examples = task(kind)
    plan = replace(plan, steps=30, precision=precision)
    graphed = Trainer(plan, examples, "cuda")
    monkeypatch.setattr("recombo.training.loop.graphs_for", lambda model: None)
    eager = Trainer(plan, examples, "cuda")
    # Atomic additions round in no fixed order.
    assert graphed.run_until(30) == pytest.approx(eager.run_until(30), rel=0.02)
    assert all(step.is_captured for step in graphed.graphed_steps)


def test_no_step_makes_the_host_wait():
    fit = Trainer(*task("image"), "cuda")
    fit.run_until(100)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_interleaved([fit.steps_until(190)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(fit.losses()["loss"])


@pytest.mark.parametrize("encoder", ["mlp", "plugin_encoders:WithDropout"])
def test_fits_side_by_side_and_a_resumed_one_end_as_they_would_alone(encoder):
    plan, examples = task("table")
    plan = replace(plan, model=replace(plan.model, encoder=encoder))
    plans = [replace(plan, seed=seed, steps=40) for seed in range(4)]
    fits = [Trainer(seeded_plan, examples, "cuda") for seeded_plan in plans]
    run_interleaved(fit.steps_until(17) for fit in fits)
    fits[0].losses()
    state, fits[0] = fits[0].state(), Trainer(plans[0], examples, "cuda")
    fits[0].restore(state)
    run_interleaved(fit.steps_until(40) for fit in fits)
    for seeded_plan, fit in zip(plans, fits, strict=True):
        fit.losses()
        alone = train_network(seeded_plan, examples, "cuda")
        torch.testing.assert_close(fit.snapshot().memory, alone.memory, atol=1e-2, rtol=0)


def test_training_leaves_the_callers_random_state_alone():
    plan, examples = task("table")
    model = replace(plan.model, encoder="plugin_encoders:WithDropout")
    torch.cuda.manual_seed(123)
    expected = torch.rand(4, device="cuda")
    torch.cuda.manual_seed(123)
    train_network(replace(plan, model=model, steps=20), examples, "cuda")
    assert torch.equal(torch.rand(4, device="cuda"), expected)


def test_a_graph_owns_the_memory_that_it_writes():
    # A long inner dimension makes cuBLAS use its workspace.
    left = torch.randn(64, 16_384, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step = GraphedStep(CudaGraphs(left.device))
        for _ in range(WARM_UP_CALLS + 1):
            expected = step(lambda: left @ left.T).clone()
        assert step.is_captured
        # Newer releases of PyTorch do this when any other graph of the stream is deleted.
        torch._C._cuda_clearCublasWorkspaces()
        bystanders = [torch.zeros(1 << 19, device="cuda") for _ in range(128)]
        assert torch.equal(step(None), expected)
        assert not any(tensor.any() for tensor in bystanders)


def test_deleted_graphs_give_their_memory_back():
    plan, examples = task("image")
    reserved = []
    for _ in range(12):
        train_network(replace(plan, steps=12), examples, "cuda")
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= 1.1 * reserved[1]


def test_a_plug_in_that_breaks_its_capture_trains_eagerly(caplog):
    plan, examples = task("table")
    plan = replace(plan, steps=20)
    losses = []
    for name in ("Synchronizing", "WithDropout"):
        model = replace(plan.model, encoder=f"plugin_encoders:{name}")
        fit = Trainer(replace(plan, model=model), examples, "cuda")
        losses.append(fit.run_until(plan.steps))
        assert fit.graphed_steps[1].is_captured == (name == "WithDropout")
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert "without a CUDA graph" in caplog.text


@pytest.mark.parametrize("kind", ENCODERS)
def test_a_pretrained_encoder_gives_the_features_of_the_cpu(tmp_path, kind):
    write_encoder(tmp_path, kind)
    random = np.random.default_rng(0)
    inputs = {
        "image": [Image.fromarray(random.integers(0, 255, (16, 16, 3), np.uint8))] * 20,
        "audio": [(0.1 * random.normal(size=length), 8000) for length in (4000, 9000)],
        "document": ["", "a cat", "a long story " * 50],
    }[kind]
    originals = [lambda value=value: value for value in inputs]
    encoder_class = ENCODERS[kind]
    folder, revision = fetch(str(tmp_path), None)
    spec = EncoderSpec(kind, str(folder), revision, encoder_class.options_for(folder, originals))
    on_cpu, fp32, bf16 = (
        np.hstack(list(encoder_class(spec, *arguments)(originals).values()))
        for arguments in (("cpu", False), ("cuda", False), ("cuda", True))
    )
    assert np.linalg.norm(fp32 - on_cpu) < 1e-5 * np.linalg.norm(on_cpu)
    assert np.linalg.norm(bf16 - on_cpu) < 0.03 * np.linalg.norm(on_cpu)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_gpu_fine_tunes_as_the_cpu_does(tmp_path, is_cached):
    plan, rows = text_task(tmp_path, 1, is_cached)
    on_cpu, on_gpu = (trained(plan, rows, device=device).weights() for device in ("cpu", "cuda"))
    assert_same_weights(on_gpu, on_cpu, 1e-3)


def test_fine_tuning_in_bf16_learns(tmp_path):
    plan, rows = text_task(tmp_path, steps=200)
    plan = replace(plan, head=replace(plan.head, precision="bf16"))
    assert training_accuracy(trained(plan, rows, device="cuda"), rows) > 0.95


def test_a_gpu_out_of_memory_names_the_settings_to_lower(tmp_path):
    fit = FinetuneTrainer(*text_task(tmp_path), "cuda")
    fit.head.f.register_forward_hook(lambda *_: torch.empty(1 << 40, device="cuda"))
    with pytest.raises(RecomboError, match=r"finetune\.micro_batch_size"):
        run_interleaved([fit.steps_until(1)])


def test_fp32_rounds_as_on_the_cpu():
    plan, examples = task("image")
    model = train_network(plan, examples)
    found = [
        LocalSearcher(frozen(plan.model, model.weights()).to(device))(examples.inputs).slots
        for device in ("cpu", "cuda")
    ]
    # TF32 would differ by about a thousandth.
    np.testing.assert_allclose(*found, atol=5e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_learns_and_searches_as_the_cpu_does(kind, precision):
    plan, examples = task(kind)
    spec, inputs, labels = plan.model, examples.inputs, examples.targets
    model = train_network(replace(plan, precision=precision), examples, "cuda")
    specs = [
        SearchSpec(5),
        SearchSpec(5, "prior", tolerance=0.01, confidence=0.9, optimizer="newton"),
    ]
    on_cpu = LocalSearcher(frozen(spec, model.weights()))(inputs, specs).outputs
    assert model.memory.is_cuda and (on_cpu == labels).mean() > 0.95
    for bf16 in (False, True):
        search = LocalSearcher(model, bf16)
        assert (search(inputs, specs).outputs == on_cpu).mean() > 0.95
        assert (search(inputs[::-1].copy(), specs).outputs[:, ::-1] == on_cpu).mean() > 0.95


@pytest.mark.parametrize("structure", ["primitive_function", None])
def test_a_gpu_learns_to_copy_a_sequence(structure):
    tokens = np.random.default_rng(0).integers(2, 8, (400, 4), np.int32)
    tokens[:, -1] = 1
    spec = ModelSpec(
        "sequence", (4,), (8, 8), "lstm", composition=None, hidden=32, target="sequence"
    )
    spec = replace(spec, target_shape=(4,), structure=structure)
    plan = TrainConfig(spec, LossSpec(0.3, 0.05, alignment=True), 0, 300, 64, 0.01, clip=1.0)
    fit = Trainer(plan, Examples(tokens, tokens), "cuda")
    fit.run_until(plan.steps)
    assert (LocalSearcher(fit.snapshot())(tokens).outputs == tokens).mean() > 0.95
    assert fit.graphed_steps[0].is_captured
