"""A small fine-tuning task that needs nothing but PyTorch and transformers."""

import numpy as np
import torch

from recombo.core.storage import Storage
from recombo.data.pretrained.weights import EncoderSpec, fetch
from recombo.training.config import LossSpec, ModelSpec, TrainConfig
from recombo.training.finetuning.backbones import load_backbone
from recombo.training.finetuning.features import BackboneRunner, RowFile
from recombo.training.finetuning.loop import FinetuneConfig, FinetuneTrainer, LabelledRows
from recombo.training.loop import run_interleaved
from tiny_encoders import write_encoder


def text_task(folder, layers=2, is_cached=False, steps=12):
    """Texts of uneven length, in which one letter names each factor's level among other letters."""
    write_encoder(folder / "encoder", "document")
    name = str(folder / "encoder")
    revision = fetch(name, None)[1]
    spec = EncoderSpec("document", name, revision, {"precision": "fp32"})
    random = np.random.default_rng(0)
    labels = random.integers(0, 3, (200, 2))
    texts = [
        " ".join(["abc"[first], "def"[second], *random.choice(list("uvwxyz"), random.integers(30))])
        for first, second in labels
    ]
    runner = BackboneRunner(load_backbone(spec, layers, "cpu"))
    arrays = list(map(runner.backbone.to_array, texts))
    arrays = runner.frozen_states(arrays) if is_cached else arrays
    file = RowFile.write(Storage(str(folder / "rows")), arrays)
    model = ModelSpec("features", (32,), (3, 3), "linear", hidden=16)
    head = TrainConfig(model, LossSpec(0.1, 0.002, 0.003, 1, True), 0, steps, 15, 3e-3, clip=1.0)
    rows = LabelledRows(file, is_cached, np.arange(len(labels)), labels)
    return FinetuneConfig(spec, layers, 3e-3, head), rows


def trained(plan, rows, **options):
    fit = FinetuneTrainer(plan, rows, **options)
    run_interleaved([fit.steps_until(plan.steps)])
    return fit


def training_accuracy(fit, rows):
    with rows.file.open() as read, torch.no_grad():
        features = fit.head.preprocess(fit.runner.features(read(rows.indices)))
        predicted = fit.head.outputs(fit.head.g(features))[0].cpu().numpy()
    return (predicted == rows.labels).all(1).mean()


def assert_same_weights(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name, weight in ours.items():
        # Attention ignores the keys' bias, so its gradient is rounding error, which Adam amplifies.
        if not name.endswith("key.bias"):
            np.testing.assert_allclose(weight, theirs[name], atol=tolerance, err_msg=name)
