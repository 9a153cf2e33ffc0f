"""Each architecture's features do not depend on padding, or on caching its frozen layers."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from recombo.data.schema import InputSpec
from recombo.training.embedding import configure_encoder, find_encoder
from recombo.training.finetuning.backbones import SPLITTABLE_MODELS, load_backbone
from recombo.training.finetuning.features import BackboneRunner, split_among_workers
from support import chord, write_encoder

RANDOM = np.random.default_rng(0)
INPUTS = {
    "document": ["a cat", "", "a rather longer story 123", "word " * 100],
    "image": [Image.fromarray(RANDOM.integers(0, 256, (20, 20, 3), np.uint8)) for _ in range(3)],
    "audio": [(chord([440], seconds=seconds), 8000) for seconds in (0.01, 0.31, 0.5, 0.32)],
}
SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 80, "intermediate_size": 32, "max_position_embeddings": 70}
ARCHITECTURES = {
    **dict.fromkeys(["bert", "mpnet", "roberta", "xlm-roberta"], ("document", TEXT)),
    "distilbert": ("document", {"dim": 32, "n_layers": 3, "n_heads": 2, "vocab_size": 80}),
    "t5": ("document", {"d_model": 32, "num_layers": 3, "d_ff": 32, "vocab_size": 80}),
    "dinov2": ("image", None),
    "vit": ("image", SIZES | {"image_size": 16, "patch_size": 4, "intermediate_size": 32}),
    "resnet": ("image", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "whisper": ("audio", None),
    "wav2vec2": ("audio", SIZES | {"conv_dim": [8] * 7, "intermediate_size": 32}),
}


def tiny_spec(folder, architecture):
    kind, sizes = ARCHITECTURES[architecture]
    write_encoder(folder, kind)
    if sizes:
        config = transformers.AutoConfig.for_model(architecture, **sizes)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    if architecture == "wav2vec2":
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    originals = [lambda value=value: value for value in INPUTS[kind]]
    spec = find_encoder(str(folder), kind, Path())[0]
    return configure_encoder(spec, InputSpec(kind, (1,)), originals, "fp32"), originals


def test_every_splittable_architecture_is_tested():
    assert set(SPLITTABLE_MODELS) < set(ARCHITECTURES)


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("architecture", ["bert", "whisper"])
def test_the_end_of_a_long_input_counts_in_features_and_gradients(
    tmp_path, architecture, is_cached
):
    spec = tiny_spec(tmp_path, architecture)[0]
    inputs = ["a " * 100 + end * 20 for end in ("b ", "c ")] + ["a"]
    if architecture == "whisper":
        start = chord([440], seconds=30)
        waves = [np.append(start, chord([pitch], seconds=3)) for pitch in (440, 2000)]
        inputs = [(wave, 8000) for wave in (*waves, start[:800])]
    runner = BackboneRunner(load_backbone(spec, 1, "cpu"))
    arrays = list(map(runner.backbone.to_array, inputs))
    expected = runner.features(arrays)
    assert np.abs(expected[0] - expected[1]).max() > 0.02
    if is_cached:
        arrays = runner.frozen_states(arrays)
        runner = BackboneRunner(load_backbone(spec, 1, "cpu"), is_cached=True)
    weight = next(iter(runner.backbone.trainable.values())).requires_grad_()
    features = runner.forward(*runner.pad(arrays))
    np.testing.assert_allclose(features.detach(), expected, atol=1e-2)
    (features[0] - features[1]).square().sum().backward()
    assert weight.grad.any()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_features_are_the_same_alone_in_a_batch_and_from_cached_states(tmp_path, architecture):
    spec, originals = tiny_spec(tmp_path, architecture)
    runner = BackboneRunner(load_backbone(spec, 1, "cpu"))
    arrays = runner.to_arrays(originals)
    together = runner.features(arrays)
    assert len(np.unique(together, axis=0)) == len(arrays)
    alone = np.concatenate([runner.features([array]) for array in arrays])
    np.testing.assert_allclose(alone, together, atol=5e-3)
    assert runner.backbone.is_splittable == (architecture in SPLITTABLE_MODELS)
    if runner.backbone.is_splittable:
        upper = BackboneRunner(load_backbone(spec, 1, "cpu"), is_cached=True)
        np.testing.assert_allclose(upper.features(runner.frozen_states(arrays)), alone, atol=1e-2)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_only_the_top_layers_and_what_follows_them_are_trainable(tmp_path, architecture):
    backbone = load_backbone(tiny_spec(tmp_path, architecture)[0], 1, "cpu")
    trainable = set(backbone.trainable.values())
    assert backbone.layer_count in (2, 3)
    assert set(backbone.layers[-1].parameters()) <= trainable
    assert not trainable & {w for layer in backbone.layers[:-1] for w in layer.parameters()}
    assert not any("embed" in name for name in backbone.trainable)


def test_an_image_reaches_the_network_as_its_processor_would_send_it(tmp_path):
    spec, originals = tiny_spec(tmp_path, "vit")
    processor = transformers.ViTImageProcessorPil(image_mean=[0.1, 0.4, 0.7], image_std=[1, 2, 3])
    processor.size = {"height": 16, "width": 16}
    processor.save_pretrained(tmp_path)
    spec = find_encoder(str(tmp_path), "image", Path())[0]
    spec = configure_encoder(spec, InputSpec("image", (1,)), originals, "fp32")
    runner, received = BackboneRunner(load_backbone(spec, 1, "cpu")), []
    runner.backbone.network.register_forward_pre_hook(
        lambda _, args, kwargs: received.append(kwargs["pixel_values"]), with_kwargs=True
    )
    runner.features(runner.to_arrays(originals))
    images = [image.resize((16, 16), Image.Resampling.BICUBIC) for image in INPUTS["image"]]
    expected = processor(images, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(received[0], expected)


def test_augmentation_shifts_an_image_a_little_and_keeps_its_colours(tmp_path):
    backbone = load_backbone(tiny_spec(tmp_path, "dinov2")[0], 1, "cpu")
    images = torch.tensor(RANDOM.integers(0, 256, (2, 32, 32, 3), np.uint8))
    shifted = backbone.augment(images, None, torch.tensor([[0.5, 0.5], [0.999, 0.0]]))
    assert torch.equal(shifted[0], images[0])
    assert torch.equal(shifted[1, :-2, 2:], images[1, 2:, :-2])


def test_augmentation_masks_at_most_a_tenth_of_a_recording(tmp_path):
    backbone = load_backbone(tiny_spec(tmp_path, "whisper")[0], 1, "cpu")
    frames, mask = torch.ones(1, 200, 80), torch.arange(200)[None] < 100
    masked = backbone.augment(frames, mask, torch.tensor([[0.999, 0.25]]))
    assert masked[0, :, 0].eq(0).nonzero()[:, 0].tolist() == list(range(25, 35))


@pytest.mark.parametrize(
    ("lengths", "options", "expected"),
    [
        ([10, 12, 11], {}, [[1, 2, 0]]),
        ([100, 20, 100, 18], {}, [[0, 2], [1, 3]]),
        ([1500, 1500], {}, [[0], [1]]),
        ([10, 10, 10], {"max_rows": 2}, [[0, 1], [2]]),
        ([10, 11, 10], {"can_pad": False}, [[1], [0, 2]]),
    ],
)
def test_micro_batches_limit_padding_and_memory(tmp_path, lengths, options, expected):
    backbone = load_backbone(tiny_spec(tmp_path, "bert")[0], 1, "cpu")
    backbone.can_pad = options.get("can_pad", True)
    runner = BackboneRunner(backbone, max_rows=options.get("max_rows"))
    assert runner.micro_batches(lengths) == expected


def test_workers_get_rows_of_similar_length_and_an_equal_total():
    shares = split_among_workers(np.array([10, 30, 10, 10, 30, 10, 10, 10]), 2)
    assert [share.tolist() for share in shares] == [[1, 4], [0, 2, 3, 5, 6, 7]]


def test_every_row_goes_to_one_worker_and_every_worker_gets_a_row():
    random = np.random.default_rng(0)
    for _ in range(500):
        lengths = random.integers(1, random.choice([2, 4, 30]), random.integers(1, 12)) ** 2
        workers = random.integers(1, len(lengths) + 1)
        shares = split_among_workers(lengths, workers)
        assert len(shares) == workers and all(map(len, shares))
        assert sorted(np.concatenate(shares)) == list(range(len(lengths)))
