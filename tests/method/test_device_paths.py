"""What a GPU runs, as far as a CPU can run it: fixed buffers, no host reads, and replay."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from recombo.training import loop
from recombo.training.batches import BatchStream, DeviceFeed, Examples
from recombo.training.config import LossSpec, ModelSpec, SearchSpec, TrainConfig
from recombo.training.cuda_graphs import WARM_UP_CALLS, GraphedStep, may_capture
from recombo.training.kernels import kernel_for
from recombo.training.loop import Trainer, run_interleaved, train_network
from recombo.training.networks import SlotNetwork
from recombo.training.optimizer import one_cycle
from recombo.training.search import LocalSearcher, parallel_searcher, run_searches, search_chunks
from support import CHECKOUT, additive_samples, as_shards, fitted, plan_for

CPU = torch.device("cpu")
SAMPLES = additive_samples()
KINDS = ("table", "audio", "image", "primitive_function", "seq2seq")


def task(kind):
    random = np.random.default_rng(0)
    if kind in KINDS[3:]:
        tokens = random.integers(2, 8, (64, 16), np.int32)
        ends = random.integers(1, 14, (64, 1))
        tokens = np.where(np.arange(16) < ends, tokens, np.arange(16) == ends).astype(np.int32)
        structure = None if kind == "seq2seq" else kind
        spec = ModelSpec("sequence", (16,), (8, 8), "lstm", "mlp", None, 4, 8)
        spec = replace(spec, target="sequence", target_shape=(16,), structure=structure)
        plan = TrainConfig(spec, LossSpec(0.3, 0.05, alignment=True), 0, 16, 16, clip=1.0)
        return plan, Examples(tokens, tokens)
    shape = {"table": (12,), "audio": (8, 8), "image": (1, 8, 8)}[kind]
    inputs = random.uniform(0, 255, (64, *shape)).astype(np.uint8 if kind == "image" else "f")
    encoder = "mlp" if kind == "table" else "conv"
    spec = ModelSpec(kind, shape, (4, 4), encoder, hidden=16, prior_scale=0.5)
    plan = TrainConfig(
        spec, LossSpec(0.3, 0.5, 1, 10, True, True), 0, 16, 16, augment=kind == "audio"
    )
    return plan, Examples(inputs, random.integers(0, 4, (64, 2)))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args, kwargs or {}, function(*args, **(kwargs or {}))))
        return self.calls[-1][-1]

    def reads(self):
        """Operators whose result, or its shape, the host must wait for."""
        aten, found = torch.ops.aten, []
        for function, args, _, _ in self.calls:
            if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
                found += [function for index in tree_leaves(args[1]) if is_mask(index)]
            elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
                *function.tags
            }:
                found.append(function)
        return found


def is_mask(index):
    return index is not None and index.dtype == torch.bool


class Conversions(TorchFunctionMode):
    """Those that bypass the operators on a CPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.found += [function] * (function.__name__ in ("tolist", "numpy", "__array__", "cpu"))
        return function(*args, **(kwargs or {}))


def host_reads(work):
    with Conversions() as conversions, Operators() as operators:
        work()
    return conversions.found + operators.reads()


class RecordedGraphs:
    """As CUDA does, it replays the operators with the tensors and the numbers that it first saw."""

    def warm_up(self, step):
        with Operators() as operators:
            return step(), bool(operators.reads())

    def capture(self, step):
        with Operators() as operators:
            output = step()
        # Recording has run the step, and so stands for the first replay.
        unused = [output]

        @torch.no_grad()
        def replay():
            if unused:
                return unused.pop()
            fresh = {}

            def current(tree):
                return tree_map_only(
                    torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), tree
                )

            for function, args, kwargs, before in operators.calls:
                # An LSTM keeps its workspace only where gradients are on.
                with torch.set_grad_enabled("rnn_layer.default" in str(function)):
                    after = function(*current(args), **current(kwargs))
                fresh.update(zip(map(id, tree_leaves(before)), tree_leaves(after), strict=True))
            return current(output)

        return replay


@pytest.fixture
def device_feed(monkeypatch):
    monkeypatch.setattr(loop, "Feed", DeviceFeed)
    monkeypatch.setattr("recombo.training.batches._MAX_BLOCK_STEPS", 5)


def test_the_counter_sees_each_kind_of_read():
    values = torch.ones(2)
    for read in (values.tolist, lambda: float(values[0]), lambda: values[values > 0]):
        assert host_reads(read)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_training_step_reads_no_value(request, kind, on_device):
    if on_device:
        request.getfixturevalue("device_feed")
    fit = Trainer(*task(kind))
    assert host_reads(lambda: run_interleaved([fit.steps_until(8)])) == []
    assert len(host_reads(fit.losses)) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_replayed_fit_ends_as_an_eager_one(device_feed, monkeypatch, kind):
    eager = Trainer(*task(kind))
    monkeypatch.setattr(loop, "graphs_for", lambda model: RecordedGraphs())
    replayed = Trainer(*task(kind))
    assert replayed.run_until(16) == pytest.approx(eager.run_until(16), rel=1e-5)
    assert [step.is_captured for step in replayed.graphed_steps] == [
        True,
        replayed.plan.loss.replay,
    ]
    torch.testing.assert_close(replayed.model.state_dict(), eager.model.state_dict())


def test_the_recording_shows_up_a_step_that_keeps_state_on_the_host(monkeypatch):
    eager = Trainer(*task("table")).run_until(16)
    monkeypatch.setattr(loop, "graphs_for", lambda model: RecordedGraphs())
    assert Trainer(*task("table")).run_until(16) != pytest.approx(eager, rel=1e-3)


@pytest.mark.parametrize("kind", KINDS[3:])
def test_sequences_of_fixed_shape_have_the_loss_of_trimmed_ones(request, kind):
    plan, examples = task(kind)
    plan = replace(plan, loss=replace(plan.loss, alpha=0))
    trimmed = Trainer(plan, examples).run_until(3)
    request.getfixturevalue("device_feed")
    assert Trainer(plan, examples).run_until(3) == pytest.approx(trimmed, rel=1e-4)


@pytest.mark.parametrize("memory_mib", [256, 1], ids=["resident", "streamed"])
def test_device_draws_depend_on_the_seed_and_the_step_alone(device_feed, tmp_path, memory_mib):
    samples = additive_samples((4, 4, 2), rows_each=300)
    rows, plan = as_shards(tmp_path / "rows.parquet", samples, memory_mib), plan_for(samples)
    assert (rows.window_count == 1) == (memory_mib == 256)

    def stream():
        return BatchStream(rows, "labels", plan.seed, plan.batch_size)

    def batches(steps, rank=0, workers=1, seed=0):
        feed = DeviceFeed(replace(plan, seed=seed), stream(), rank, workers, CPU)
        return [(feed.prepare(step), feed.batch())[1] for step in steps]

    *earlier, whole = batches(range(24))
    np.testing.assert_equal(whole.inputs.numpy(), stream().batch(23, slice(None)).inputs)
    assert whole.rate_factor == pytest.approx(one_cycle(23, plan.steps))
    others = [*earlier, *batches([23], seed=1)]
    assert not any(torch.equal(batch.noise, whole.noise) for batch in others)
    shares = [batches([23], rank, 3)[0] for rank in range(3)]
    assert torch.equal(torch.cat([share.noise for share in shares]), whole.noise)
    donated = torch.cat([share.inputs[share.donors] for share in shares])
    assert torch.equal(donated, whole.inputs[whole.donors])
    is_swapped = whole.donors != torch.arange(plan.batch_size)[:, None]
    assert set(is_swapped.sum(1).tolist()) == {1, 2}
    assert torch.equal(is_swapped[::2], is_swapped[1::2])


def test_fits_that_take_turns_end_as_they_would_alone(device_feed):
    plan, examples = task("table")
    plans = [replace(plan, seed=seed, steps=8 + seed) for seed in range(3)]
    fits = [Trainer(seeded_plan, examples) for seeded_plan in plans]
    run_interleaved(fit.steps_until(fit.plan.steps) for fit in fits)
    for seeded_plan, fit in zip(plans, fits, strict=True):
        np.testing.assert_equal(
            fit.snapshot().weights(), train_network(seeded_plan, examples).weights()
        )


@pytest.mark.parametrize("fault", ["reads", "fails"])
def test_a_step_that_cannot_be_captured_runs_eagerly(caplog, fault):
    class Failing(RecordedGraphs):
        def capture(self, step):
            raise RuntimeError("not permitted when stream is capturing")

    count, replayed = (
        torch.zeros(()),
        GraphedStep(RecordedGraphs() if fault == "reads" else Failing()),
    )
    for _ in range(WARM_UP_CALLS + 3):
        replayed(lambda: count.add_(1).item() if fault == "reads" else count.add_(1))
    assert count == WARM_UP_CALLS + 3 and not replayed.is_captured
    assert caplog.text.count("without a CUDA graph") == 1


@pytest.mark.parametrize("part", [{"encoder": "LogEncoder"}, {"composition": "Gain"}])
def test_a_plug_in_is_captured_only_if_it_says_so(monkeypatch, part):
    monkeypatch.syspath_prepend(CHECKOUT / "examples")
    ((key, name),) = part.items()
    model = SlotNetwork(ModelSpec("table", (4,), (2, 2), **{key: f"gain_decoder:{name}"}))
    for says in (False, True):
        monkeypatch.setattr(f"gain_decoder.{name}.capturable", says, raising=False)
        assert may_capture(model) == says


def test_a_search_step_on_a_device_without_values_runs():
    """The meta device raises at any read, and at any tensor that was left on the CPU."""
    model = fitted(plan_for(SAMPLES, {"train.steps": 2}), SAMPLES).to("meta")
    inputs = torch.zeros(9, 12, device="meta")
    (end,) = run_searches(kernel_for(model), inputs, [SearchSpec(3, "memory")])
    assert end.iterate.is_meta and end.steps.shape == (9,)


def test_a_gpu_takes_larger_chunks_unless_rows_are_large():
    def first(shape, on_gpu):
        return len(next(search_chunks(np.broadcast_to(np.uint8(0), (20_000, *shape)), on_gpu)))

    assert first((1, 28, 28), False) == first((3, 224, 224), True) == 250
    assert first((1, 28, 28), True) == 16_384


@pytest.mark.parametrize(("on_gpu", "sizes"), [(False, [250, 250, 100]), (True, [600])])
def test_actors_are_sent_chunks_that_suit_their_device(on_gpu, sizes):
    plan, sent = task("table")[0], []

    def on_cpu(build, items):
        sent.extend(items)
        return map(build.function(*build.arguments, "cpu"), sent)

    backend = SimpleNamespace(maps_on_gpu=lambda: on_gpu, map=on_cpu)
    search = parallel_searcher(plan.model, SlotNetwork(plan.model).weights(), "fp32", backend)
    assert search(np.zeros((600, *plan.model.shape), np.float32)).outputs.shape[1] == 600
    assert [len(chunk) for chunk, *_ in sent] == sizes


@pytest.mark.parametrize(
    "asked",
    ["pass", "torch.set_float32_matmul_precision('high')", "matmul.fp32_precision = 'tf32'"],
)
@pytest.mark.slow
def test_tf32_is_off_however_it_was_asked_for(asked):
    """In a new process, since mixing the old and new TF32 settings cannot be undone."""
    script = f"""
import torch
from recombo.core.precision import without_tf32
cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
{asked}
uses = lambda: [backend.fp32_precision == "tf32" for backend in (cudnn.conv, cudnn.rnn, matmul)]
before = uses()
with without_tf32():
    assert not any(uses())
assert uses() == before and any(before)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_training_and_search_run_without_tf32():
    seen = set()
    fit = Trainer(*task("image"))
    with torch.nn.modules.module.register_module_forward_hook(
        lambda *_: seen.add(torch.backends.cudnn.allow_tf32)
    ):
        fit.run_until(1)
        LocalSearcher(fit.snapshot())(task("image")[1].inputs, [SearchSpec(1, optimizer="newton")])
    assert seen == {False} and torch.backends.cudnn.allow_tf32


def test_the_gpu_suite_needs_no_ray_dvc_mlflow_or_pydantic():
    script = """
import sys
sys.modules.update(dict.fromkeys(["ray", "dvc", "mlflow", "pydantic", "optuna"]))
sys.path[:0] = ["benchmarks", "tests", "tests/gpu"]
import gpu, test_cuda
"""
    subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT, check=True)
