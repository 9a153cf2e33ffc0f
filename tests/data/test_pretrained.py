"""Pretrained encoders: what they compute, where they come from, and which are refused."""

import hashlib
import json
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants
from PIL import Image

from recombo.core.params import settings_from
from recombo.data.pretrained import ENCODERS
from recombo.data.pretrained.encoders import color_histogram
from recombo.data.pretrained.weights import fetch
from recombo.data.schema import InputSpec
from recombo.training.embedding import (
    configure_encoder,
    find_encoder,
    find_input_encoder,
    load_encoder,
)
from support import chord, refused, write_encoder, write_images

COMMIT = "c0ffee" + "0" * 34
INPUTS = {
    "image": [
        Image.new("RGB", size, (size[0] % 256, 9, 90)) for size in ((1, 1), (12, 12), (900, 40))
    ],
    "audio": [
        (chord([440], rate, seconds), rate)
        for rate, seconds in ((8000, 0.001), (44100, 0.5), (8000, 65))
    ],
    "document": ["", "a cat", "🙂 猫", "a long story " * 500],
}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    for kind in ENCODERS:
        write_encoder(folder / kind, kind)
    return folder


def features(setting, kind, inputs):
    originals = [lambda value=value: value for value in inputs]
    spec = find_encoder(str(setting), kind, Path())[0]
    encoder = load_encoder(configure_encoder(spec, InputSpec(kind, (1,)), originals, "fp32"), "cpu")
    return np.hstack(list(encoder(originals).values()))


def test_an_encoder_runs_without_tf32(encoders):
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda *_: seen.add(torch.backends.cudnn.allow_tf32)
    ):
        features(encoders / "image", "image", INPUTS["image"])
    assert seen == {False} and torch.backends.cudnn.allow_tf32


def test_the_colour_histogram_weighs_the_centre_above_the_border():
    pixels = np.full((20, 20, 3), 255, np.uint8)
    pixels[5:15, 5:15] = (0, 40, 200)
    shares = np.square(color_histogram(pixels))
    assert np.flatnonzero(shares).tolist() == [8 * 1 + 6, 511]
    assert shares.sum() == pytest.approx(1) and shares[14] > 0.6


@pytest.mark.parametrize("kind", ENCODERS)
def test_an_input_of_any_size_has_the_same_features_in_any_batch(encoders, kind):
    together = features(encoders / kind, kind, INPUTS[kind])
    assert together.shape == (len(INPUTS[kind]), 128 + 512 * (kind == "image"))
    assert np.isfinite(together).all()
    assert len(np.unique(together, axis=0)) == len(together)
    np.testing.assert_allclose(
        features(encoders / kind, kind, INPUTS[kind][1:2]), together[1:2], atol=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "endings"),
    [
        (
            "audio",
            [
                (np.append(chord([440], seconds=40), chord([p], seconds=2)), 8000)
                for p in (440, 2000)
            ],
        ),
        ("document", ["a long story " * 200 + ending for ending in ("of cats", "of dogs")]),
    ],
)
def test_the_end_of_a_long_input_is_read(encoders, kind, endings):
    first, second = features(encoders / kind, kind, endings)
    assert np.abs(first - second).max() > 1e-3


def test_a_whole_window_has_the_states_of_whispers_own_forward(encoders):
    from transformers import WhisperFeatureExtractor, WhisperModel

    wave = chord([300, 900], 16000, 30)
    given = WhisperFeatureExtractor()(wave, sampling_rate=16000, return_tensors="pt")
    states = WhisperModel.from_pretrained(encoders / "audio").encoder(**given)[0].detach()
    found = features(encoders / "audio", "audio", [(wave, 16000)])
    np.testing.assert_allclose(found[:, 64:96], states.mean(1), atol=1e-4)


SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))


def test_the_processor_of_a_model_is_used_wherever_it_is_saved(tmp_path):
    import transformers

    network = transformers.CLIPVisionModel(
        transformers.CLIPVisionConfig(image_size=32, patch_size=8, **SMALL)
    )
    network.eval().save_pretrained(tmp_path)
    processor = transformers.MobileViTImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    (tmp_path / "processor_config.json").write_text(
        json.dumps({"image_processor": json.loads(processor.to_json_string())})
    )
    expected = network(**processor(NOISE, return_tensors="pt")).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(features(tmp_path, "image", [NOISE])[:, 32:48], expected, atol=1e-4)


def test_an_encoder_of_format_3_keeps_its_preprocessing(encoders):
    from transformers import Dinov2Model

    spec = find_encoder(str(encoders / "image"), "image", Path())[0]
    encoder = load_encoder(replace(spec, options={"side": 32, "precision": "fp32"}), "cpu")
    pixels = torch.tensor(np.asarray(NOISE)).permute(2, 0, 1)[None] / 127.5 - 1
    expected = Dinov2Model.from_pretrained(encoders / "image")(pixels).last_hidden_state[:, 0]
    np.testing.assert_allclose(encoder([lambda: NOISE])["2"][:, :32], expected.detach(), atol=1e-4)


def test_a_masked_autoencoder_sees_every_patch_each_time(tmp_path):
    import transformers

    config = transformers.ViTMAEConfig(image_size=32, patch_size=8, **SMALL)
    transformers.ViTMAEModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size=32).save_pretrained(tmp_path)
    pictures = [NOISE.copy() for _ in range(17)]
    for patch in range(16):
        pictures[patch].putpixel((8 * (patch % 4), 8 * (patch // 4)), (255, 0, 255))
    first = features(tmp_path, "image", pictures)
    np.testing.assert_array_equal(features(tmp_path, "image", pictures), first)
    assert np.abs(first[:16] - first[16]).max(1).min() > 1e-4


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_a_long_text_fits_the_networks_positions(encoders, tmp_path, family):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        encoders / "document", model_max_length=10**30
    )
    tokenizer.save_pretrained(tmp_path)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(tokenizer), max_position_embeddings=20, **SMALL
    )
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    assert np.isfinite(features(tmp_path, "document", ["a long story " * 50])).all()


def save_text_encoder(folder, family):
    import transformers

    sizes = {"vocab_size": 384, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2}
    if family == "ByT5":
        tokenizer = transformers.ByT5Tokenizer()
        network = transformers.T5EncoderModel(transformers.T5Config(num_heads=2, **sizes))
    else:
        words = ["<cls>", "<pad>", "<eos>", "<unk>", *"ACDEFG", "<mask>"]
        (folder / "vocab.txt").write_text("\n".join(words))
        tokenizer = transformers.EsmTokenizer(str(folder / "vocab.txt"))
        config = transformers.EsmConfig(
            vocab_size=11, pad_token_id=1, position_embedding_type="rotary", **SMALL
        )
        network = transformers.EsmModel(config, add_pooling_layer=False)
    tokenizer.save_pretrained(folder)
    network.eval().save_pretrained(folder)
    return tokenizer, network


@pytest.mark.parametrize("family", ["ByT5", "ESM"])
def test_an_encoder_with_a_python_tokenizer_gives_its_own_states(tmp_path, family):
    tokenizer, network = save_text_encoder(tmp_path, family)
    expected = network(**tokenizer("ACDEFG", return_tensors="pt"))[0].mean(1).detach()
    found = features(tmp_path, "document", ["ACDEFG", "AC" * 400 + "D", "AC" * 400 + "E"])
    np.testing.assert_allclose(found[:1, 32:48], expected, atol=1e-4)
    assert np.abs(found[1] - found[2]).max() > 1e-4


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode_mean_tokens": True}, lambda states: states.mean(0)),
        ({"pooling_mode": "mean", "include_prompt": False}, lambda states: states[2:].mean(0)),
        ({"pooling_mode": "weightedmean"}, lambda states: torch.arange(1.0, 8) @ states / 28),
    ],
)
def test_a_sentence_encoder_has_its_own_pooling_and_prompt(encoders, tmp_path, pooling, pool):
    from transformers import AutoModel, AutoTokenizer

    folder = shutil.copytree(encoders / "document", tmp_path / "encoder")
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}],
        "1_Pooling/config.json": pooling,
        "config_sentence_transformers.json": {"prompts": {"q": "q "}, "default_prompt_name": "q"},
    }.items():
        (folder / name).write_text(json.dumps(content))
    tokens = AutoTokenizer.from_pretrained(folder)("q a cat", return_tensors="pt")
    expected = pool(AutoModel.from_pretrained(folder)(**tokens)[0][0].detach())
    np.testing.assert_allclose(
        features(folder, "document", ["a cat"])[0, 64:96], expected, atol=1e-4
    )


@pytest.mark.parametrize("family", ["one channel", "any aspect"])
def test_an_unusual_image_encoder_gives_its_own_states(tmp_path, family):
    import transformers

    if family == "one channel":
        config = transformers.ViTConfig(image_size=32, patch_size=8, num_channels=1, **SMALL)
        network, image = transformers.ViTModel(config), NOISE.convert("L")
        processor = transformers.ViTImageProcessorPil(size=32, image_mean=[0.4], image_std=[0.2])
    else:
        config = transformers.Siglip2VisionConfig(num_patches=16, patch_size=8, **SMALL)
        network, image = transformers.Siglip2VisionModel(config), NOISE
        processor = transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16)
    network.eval().save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = network(**processor(image, return_tensors="pt"))[0][:, 0].detach()
    np.testing.assert_allclose(features(tmp_path, "image", [NOISE])[:, 32:48], expected, atol=1e-4)


def test_a_timm_model_gives_the_features_that_timm_does():
    timm = pytest.importorskip("timm")
    from huggingface_hub import try_to_load_from_cache

    name = "timm/resnet18.a1_in1k"
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"{name} is not cached. Run `hf download {name}`.")
    folder = fetch(name, None)[0]
    network = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    config = timm.data.resolve_model_data_config(network) | {"crop_pct": 1.0}
    expected = network(timm.data.create_transform(**config)(NOISE)[None]).detach()
    np.testing.assert_allclose(features(name, "image", [NOISE])[:, -1024:-512], expected, atol=1e-3)


def pickled(folder):
    weights = folder / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), folder / "pytorch_model.bin")
    weights.unlink()


def with_custom_code(folder):
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()\n")


def with_other_weights(folder):
    safetensors.torch.save_file({"other": torch.zeros(1)}, folder / "model.safetensors")


def without_a_tokenizer(folder):
    (folder / "tokenizer.json").unlink()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (pickled, "Pickled weights are never loaded"),
        (with_custom_code, "custom code"),
        (with_other_weights, "not those of the network"),
        (without_a_tokenizer, "tokenizer"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_an_unsafe_or_incomplete_encoder_is_refused(encoders, tmp_path, damage, words):
    damage(folder := shutil.copytree(encoders / "document", tmp_path / "encoder"))
    with refused(words):
        features(folder, "document", ["a cat"])
    assert not (folder / "ran").exists()


def test_an_encoder_of_another_kind_is_refused(encoders):
    with refused("takes pixel_values, not document inputs"):
        features(encoders / "image", "document", ["a cat"])


class HubFiles(BaseHTTPRequestHandler):
    """Answers for a model's commit, its listing and its files, from the server's folders."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        if not self.server.is_reachable:
            return b""
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models")[1:].split("/")
        name, (action, revision, *rest) = "/".join(parts[:2]), parts[2:] or ("revision", "main")
        folder, status, code, content = self.server.models.get(name), 200, None, b""
        if not folder:
            status, code = (403, "GatedRepo") if "gated" in name else (404, "RepoNotFound")
        elif revision not in ("main", "v1", COMMIT):
            status, code = 404, "RevisionNotFound"
        elif action == "revision":
            content = json.dumps({"id": name, "sha": COMMIT}).encode()
        elif action == "tree":
            files = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": COMMIT}
                for file in folder.iterdir()
            ]
            content = json.dumps(files).encode()
        else:
            content = folder.joinpath(*rest).read_bytes()
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(encoders, tmp_path, monkeypatch):
    """A hub on loopback that has tiny encoders under the default names, and an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubFiles) as server:
        server.asked, server.is_reachable = [], True
        server.models = {encoder.default: encoders / kind for kind, encoder in ENCODERS.items()}
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_fetched_encoder_needs_no_network(hub, encoders, tmp_path, is_sharded):
    from transformers import AutoModel

    hub.models["an/encoder"] = folder = shutil.copytree(encoders / "document", tmp_path / "theirs")
    (folder / "pytorch_model.bin").write_text("never fetched")
    if is_sharded:
        (folder / "model.safetensors").unlink()
        AutoModel.from_pretrained(encoders / "document").save_pretrained(
            folder, max_shard_size="30KB"
        )
    assert find_encoder("an/encoder", "document", tmp_path)[0].revision == COMMIT
    assert not any(path.endswith(".bin") for path in hub.asked)
    hub.asked.clear()
    found = features("an/encoder", "document", ["a cat"])
    np.testing.assert_allclose(
        found, features(encoders / "document", "document", ["a cat"]), atol=1e-5
    )
    assert not hub.asked


def test_a_model_that_the_hub_lacks_or_has_only_pickled_is_refused(hub, encoders, tmp_path):
    with refused("Cannot get the encoder no/such", "embed.model"):
        find_encoder("no/such", "image", tmp_path)
    hub.models["an/old"] = folder = shutil.copytree(encoders / "image", tmp_path / "theirs")
    pickled(folder)
    with refused("an/old", "it has no model.safetensors"):
        find_encoder("an/old", "image", tmp_path)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no/such", "has not found it"),
        ("a/gated", "it is gated"),
        ("facebook/dinov2-small@v9", "no revision v9"),
    ],
)
def test_a_failed_download_names_its_cause(hub, tmp_path, name, words):
    with refused(words):
        find_encoder(name, "image", tmp_path)


def test_a_revision_can_be_pinned(hub, tmp_path):
    spec, _ = find_encoder("facebook/dinov2-small@v1", "image", tmp_path)
    assert (spec.name, spec.revision) == ("facebook/dinov2-small", COMMIT)
    assert hub.asked[0].endswith("/v1") and "/main" not in " ".join(hub.asked)


def test_a_cache_without_a_listing_works_offline(hub, encoders, tmp_path):
    expected = features(encoders / "document", "document", ["a cat"])
    for hub.is_reachable in (True, False):
        np.testing.assert_allclose(features("auto", "document", ["a cat"]), expected, atol=1e-5)
        for listing in (tmp_path / "cache").glob("*/trees"):
            shutil.rmtree(listing)
        assert hub.is_reachable or not any("/tree/" in path for path in hub.asked)
        hub.asked.clear()


def test_without_a_network_one_try_gives_an_error_or_under_auto_a_note(hub, tmp_path):
    hub.is_reachable = False
    with refused("Cannot get the encoder an/encoder", "recombo check"):
        find_encoder("an/encoder", "image", tmp_path)
    spec, (note,) = find_encoder("auto", "image", tmp_path)
    assert spec is None and "facebook/dinov2-small is not available" in note
    assert len([path for path in hub.asked if "/models/" in path]) == 2


def test_a_built_in_task_downloads_nothing(hub, tmp_path):
    assert find_input_encoder(settings_from({}), "image", tmp_path) == (None, [])
    spec, (note,) = find_input_encoder(settings_from({"embed.model": "a/b"}), "image", tmp_path)
    assert spec is None and "not used" in note and not hub.asked


def test_check_fetches_the_weights_and_says_so(hub, typed, tmp_path, monkeypatch):
    write_images(tmp_path / "files", 2)
    monkeypatch.chdir(tmp_path)
    typed("init study --data files --pattern {place}_{color}_{take}.png --factors place,color")
    monkeypatch.chdir(tmp_path / "study")
    printed = typed("check")
    assert "Encoder: facebook/dinov2-small at c0ffee00" in printed and "needs no network" in printed
    assert "On features, tuning searches" in printed
    assert list((tmp_path / "cache").rglob("model.safetensors"))
    assert "not image inputs" in typed("check -S embed.model=openai/whisper-base", status=2)
