import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from finetuning_task import assert_same_weights, text_task, trained, training_accuracy
from recombo.core.storage import Storage
from recombo.training.finetuning.backbones import load_backbone
from recombo.training.finetuning.features import RowFile
from recombo.training.finetuning.loop import COMPILE_STEPS, FinetuneTrainer, split_weights
from recombo.training.loop import run_interleaved
from support import refused


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return text_task(tmp_path_factory.mktemp("task"))


def test_training_the_encoder_learns_what_a_frozen_one_cannot(task):
    plan, rows = task
    plan = replace(plan, head=replace(plan.head, steps=200))
    frozen = trained(replace(plan, learning_rate=0.0), rows)
    assert (
        training_accuracy(frozen, rows) < 0.8 < 0.95 < training_accuracy(trained(plan, rows), rows)
    )


def test_the_stored_weights_are_those_of_the_trained_layers(tmp_path):
    plan, rows = text_task(tmp_path, layers=1)
    weights = split_weights(trained(plan, rows).weights())[0]
    pretrained = load_backbone(plan.encoder, 1, "cpu").trainable
    changed = {name for name in weights if not np.array_equal(weights[name], pretrained[name])}
    assert changed == {name for name in pretrained if name.startswith("encoder.layer.1.")}
    assert not any("layer.0" in name for name in weights)


def test_cached_frozen_layers_train_as_the_whole_network_does(tmp_path):
    whole, cached = (
        trained(*text_task(tmp_path / str(is_cached), 1, is_cached)) for is_cached in (False, True)
    )
    assert cached.losses() == pytest.approx(whole.losses(), rel=1e-3)
    assert_same_weights(cached.weights(), whole.weights(), 2e-3)


def test_micro_batches_do_not_change_the_result(task):
    assert_same_weights(
        trained(*task, micro_batch_size=4).weights(), trained(*task).weights(), 1e-4
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize("is_cached", [False, True])
def test_compiled_and_eager_steps_agree(tmp_path, monkeypatch, is_cached):
    task = text_task(tmp_path, 2 - is_cached, is_cached)
    eager = trained(*task)
    monkeypatch.setitem(COMPILE_STEPS, "cpu", task[0].steps)
    compiled = trained(*task)
    assert compiled.is_compiled and not eager.is_compiled
    assert_same_weights(compiled.weights(), eager.weights(), 2e-3)


def test_a_fit_that_cannot_compile_says_why_and_runs_eagerly(task, monkeypatch):
    def broken_backend(graph, inputs):
        raise RuntimeError("No compiler.")

    eager = trained(*task)
    monkeypatch.setitem(COMPILE_STEPS, "cpu", 0)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken_backend))
    with pytest.warns(UserWarning, match="runs eagerly.*broken_backend"):
        np.testing.assert_equal(trained(*task).weights(), eager.weights())


def test_a_restored_fit_ends_as_an_uninterrupted_one(task):
    stopped, resumed = FinetuneTrainer(*task), FinetuneTrainer(*task)
    run_interleaved([stopped.steps_until(5)])
    resumed.restore(stopped.state())
    run_interleaved([resumed.steps_until(task[0].steps)])
    np.testing.assert_equal(resumed.weights(), trained(*task).weights())


def test_the_reconstruction_has_no_gradient_through_its_target(task):
    fit = FinetuneTrainer(*task)
    torch.nn.init.zeros_(fit.head.g[0][1].weight)
    torch.nn.init.zeros_(fit.head.g[1][1].weight)
    features = torch.randn(4, 32, requires_grad=True)
    terms = fit._loss.head_loss(features, torch.zeros(4, 2).long(), torch.zeros(4, 2, 16), None)
    terms["reconstruction"].backward()
    assert terms["reconstruction"] > 0 and not features.grad.any()


def test_a_diverged_loss_names_the_encoders_learning_rate(task):
    with refused("diverged at step", "finetune.learning_rate (now 1e+30)"):
        trained(replace(task[0], learning_rate=1e30), task[1]).losses()


def test_a_failed_allocation_names_the_settings_to_lower(task):
    fit = FinetuneTrainer(*task)
    fit.head.f.register_forward_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with refused("out of memory", "finetune.micro_batch_size", "model.finetune"):
        run_interleaved([fit.steps_until(1)])


def test_a_batch_too_small_for_the_workers_is_refused(task):
    with refused("finetune.batch_size is 15", "16 workers"):
        FinetuneTrainer(*task, workers=16)


def test_a_row_file_is_found_only_once_it_is_complete(tmp_path):
    folder, arrays = Storage(str(tmp_path)), [np.full((n, 2), n, np.float16) for n in (3, 1, 2)]
    assert RowFile.find(folder) is None
    written = RowFile.write(folder, arrays)
    with RowFile.find(folder).open() as read:
        np.testing.assert_equal(read([2, 0]), [arrays[2], arrays[0]])
    assert repr(written) != repr(RowFile.write(folder / "other", arrays[::-1]))
    (tmp_path / "rows").unlink()
    assert RowFile.find(folder) is None


def test_bf16_on_a_cpu_leaves_attention_in_fp32_and_trains_alike(task):
    plan, rows = task
    fit = FinetuneTrainer(replace(plan, head=replace(plan.head, precision="bf16")), rows)
    with torch.profiler.profile(record_shapes=True) as profile:
        run_interleaved([fit.steps_until(1)])

    def input_types(operator):
        return {event.input_dtypes[0] for event in profile.events() if event.name == operator}

    assert "c10::BFloat16" in input_types("aten::addmm")
    assert input_types("aten::_scaled_dot_product_flash_attention_for_cpu_backward") == {"float"}
    run_interleaved([fit.steps_until(plan.steps)])
    assert fit.losses() == pytest.approx(trained(*task).losses(), rel=0.02)
