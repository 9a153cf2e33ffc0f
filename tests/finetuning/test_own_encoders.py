"""A user's own module, or a timm model, as the encoder."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import recombo
from finetuning_task import text_task
from recombo.core.plugins import importable_from
from recombo.data.schema import InputSpec
from recombo.model.files import read_model
from recombo.training.embedding import configure_encoder, find_encoder, load_encoder
from recombo.training.finetuning.backbones import ALL_LAYERS, load_backbone
from recombo.training.finetuning.features import BackboneRunner
from recombo.training.finetuning.loop import FinetuneTrainer
from recombo.training.loop import run_interleaved
from support import QUICK, chord, refused, write_images

SHORT = QUICK | {"tune.trials": 0, "tune.steps": 4, "train.steps": 10, "embed.precision": "fp32"}
PLUGINS = """
import torch
from torch import nn

class Photos(nn.Sequential):
    image_size = 8

    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(128, 24))

class Sounds(nn.Conv1d):
    sample_rate = 4000

    def __init__(self):
        super().__init__(1, 6, 9)

    def forward(self, waves):
        return super().forward(waves[:, None]).abs().mean(2)

class Letters(nn.EmbeddingBag):
    def __init__(self):
        super().__init__(256, 6)

    def tokenize(self, text):
        return list(text.encode()) or [0]

class OptionalOffset(Letters):
    adds_offset = True

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(32))
        self.weight = nn.Parameter(torch.randn(256, 32))

    def forward(self, ids):
        return super().forward(ids) + (self.offset if self.adds_offset else 0)

class Unpooled(Sounds):
    def forward(self, waves):
        return waves[:, :, None]

class Fixed(nn.Flatten):
    image_size = 4
"""


@pytest.fixture
def plugins(tmp_path):
    folder = tmp_path / "study/plugins"
    folder.mkdir(parents=True)
    (folder / "bodies.py").write_text(PLUGINS)
    return folder


def configured(name, kind, inputs):
    originals = [lambda value=value: value for value in inputs]
    spec = find_encoder(name, kind, Path())[0]
    return configure_encoder(spec, InputSpec(kind, (1,)), originals, "fp32"), originals


def test_a_plug_in_is_one_shared_body_that_is_trained_and_stored(plugins, tmp_path):
    settings = {"embed.model": "bodies:Photos", "model.finetune": True, "finetune.epochs": 60}
    settings |= {"finetune.learning_rate": 3e-3, "methods.choose": "finetuned"}
    metrics = recombo.run(plugins.parent, SHORT | write_images(tmp_path / "files") | settings)
    assert metrics["finetuned"]["seen"] > 0.8 and "bodies" not in sys.modules
    folder = Path(shutil.move(plugins.parent / "outputs/model", tmp_path))
    shutil.rmtree(plugins.parent)
    weights = read_model(folder).finetuned.weights
    assert set(weights) == {"0.weight", "0.bias", "3.weight", "3.bias"}
    predicted = recombo.load(folder).predict(tmp_path / "files")
    assert (predicted.color_pred == predicted.id.str[2]).mean() > 0.7

    (folder / "plugins/bodies.py").write_text(PLUGINS.replace("128, 24", "128, 25"))
    with refused("bodies:Photos no longer has the weights"):
        recombo.load(folder).predict(tmp_path / "files")


@pytest.mark.parametrize(
    ("name", "kind", "inputs"),
    [
        ("Sounds", "audio", [(chord([440], seconds=length), 8000) for length in (0.1, 0.2, 0.1)]),
        ("Letters", "document", ["a cat", "", "a dog"]),
    ],
)
def test_frozen_and_trainable_features_agree(plugins, name, kind, inputs):
    with importable_from([plugins]):
        spec, originals = configured(f"bodies:{name}", kind, inputs)
        (frozen,) = load_encoder(spec, "cpu")(originals).values()
        runner = BackboneRunner(load_backbone(spec, ALL_LAYERS, "cpu"))
    standardised = (frozen - frozen.mean(1, keepdims=True)) / frozen.std(1, keepdims=True)
    np.testing.assert_allclose(
        runner.features(runner.to_arrays(originals)), standardised, atol=0.01
    )


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_ddp_does_not_update_a_weight_that_a_step_skips(plugins, process_group, tmp_path):
    plan, rows = text_task(tmp_path / "task")
    with importable_from([plugins]):
        spec = configured("bodies:OptionalOffset", "document", ["a cat"])[0]
        fit = FinetuneTrainer(replace(plan, encoder=spec), rows, workers=2)
    run_interleaved([fit.steps_until(3)])
    before = fit.weights()
    fit.runner.backbone.network.adds_offset = False
    run_interleaved([fit.steps_until(5)])
    after = fit.weights()
    assert before["encoder.offset"].any()
    np.testing.assert_equal(after["encoder.offset"], before["encoder.offset"])
    assert not np.array_equal(after["encoder.weight"], before["encoder.weight"])


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("Unpooled", "audio", "(rows, features)"),
        ("Sounds", "document", "tokenize"),
        ("Missing", "audio", "Cannot import the plug-in"),
    ],
)
def test_an_unusable_plug_in_is_refused(plugins, name, kind, words):
    with importable_from([plugins]), refused(f"bodies:{name}", words):
        spec, originals = configured(f"bodies:{name}", kind, [(chord([440]), 8000)])
        load_encoder(spec, "cpu")(originals)


def test_auto_leaves_an_encoder_without_weights_frozen(plugins, tmp_path):
    settings = {"embed.model": "bodies:Fixed", "model.finetune": "auto"}
    with pytest.warns(UserWarning, match="stays frozen.*no weights"):
        metrics = recombo.run(plugins.parent, SHORT | write_images(tmp_path / "files") | settings)
    assert "finetuned" not in metrics


@pytest.mark.parametrize(
    "architecture", ["test_resnet", "test_vit", "swin_tiny_patch4_window7_224"]
)
def test_a_timm_model_gives_features_and_trains(tmp_path, architecture):
    timm = pytest.importorskip("timm")
    from PIL import Image

    timm.models._hub.save_for_hf(timm.create_model(architecture), tmp_path, safe_serialization=True)
    images = [Image.new("RGB", (30, 20), color) for color in ("red", "blue")]
    spec, originals = configured(str(tmp_path), "image", images)
    # The colour histogram follows the network's layers.
    *_, last, _ = load_encoder(spec, "cpu")(originals).values()
    runner = BackboneRunner(load_backbone(spec, 1, "cpu"))
    standardised = (last - last.mean(1, keepdims=True)) / np.sqrt(last.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(
        runner.features(runner.to_arrays(originals)), standardised, atol=0.01
    )
    assert 0 < len(runner.backbone.trainable) < len(list(runner.backbone.parameters())) / 2
