"""Image-text encoders: the rival zero_shot, and levels that only their names tell."""

import json
import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from rich.console import Console
from tokenizers import Tokenizer, models, pre_tokenizers

import recombo
from recombo.core.params import settings_from
from recombo.data.pretrained.encoders import VisionEncoder
from recombo.data.schema import InputSpec, Schema
from recombo.data.study import Study
from recombo.methods import zero_shot
from recombo.methods.grid import Grid
from recombo.model.calibration import softmax_of
from recombo.training.embedding import find_input_encoder
from recombo_stages.check import check_study
from support import QUICK, refused, write_encoder, write_images

PLACES, COLORS = ["top", "upper", "middle", "lower", "bottom", "floor"], ["red", "green", "blue"]
CELLS = pd.DataFrame(product(PLACES, COLORS), columns=["place", "color"])
PROMPT = "A {color} bar at the {place}"
BRIEF = {"train.steps": 30, "tune.steps": 10}


def photos(cells, seed=0):
    random, images = np.random.default_rng(seed), []
    for place, color in cells.to_numpy():
        pixels, top = random.integers(0, 40, (12, 12, 3), np.uint8), 2 * PLACES.index(place)
        pixels[top : top + 2, :, COLORS.index(color)] = 230
        images.append(Image.fromarray(pixels))
    return images


def repeated(cells, count):
    return cells.loc[cells.index.repeat(count)].reset_index(drop=True)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A tiny SigLIP, trained until it matches these photos with their prompts."""
    folder, words = tmp_path_factory.mktemp("siglip"), ["pad", "a", "bar", "at", "the"]
    vocabulary = {word: index for index, word in enumerate([*words, *PLACES, *COLORS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "pad"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="pad", model_input_names=["input_ids"]
    )
    processor = transformers.SiglipImageProcessorPil(size={"height": 12, "width": 12})
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SiglipConfig(
        text_config={"vocab_size": len(vocabulary), "max_position_embeddings": 8, **sizes},
        vision_config={"image_size": 12, "patch_size": 12, **sizes},
    )
    torch.manual_seed(0)
    model = transformers.SiglipModel(config)
    model.logit_scale.data.fill_(3.0)
    texts = [PROMPT.format(**cell).lower() for cell in CELLS.to_dict("records")]
    tokens = tokenizer(texts, padding="max_length", max_length=8, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(100):
        logits = model(**tokens, **processor(photos(CELLS, step), return_tensors="pt"))[0]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.arange(len(CELLS))).backward()
        optimizer.step()
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return folder


def classifier(encoder, **parameters):
    return recombo.Classifier(
        encoder=str(encoder), finetune=False, folds=2, settings=BRIEF, **parameters
    )


def test_a_level_that_only_possible_names_is_predicted_without_the_text_tower(encoder, tmp_path):
    own = shutil.copytree(encoder, tmp_path / "encoder")
    y = repeated(CELLS[CELLS.place != "floor"].drop([0, 4]), 10)
    with pytest.warns(UserWarning, match="predicted by their names alone: floor"):
        model = classifier(own, prompt=PROMPT, possible=CELLS).fit(photos(y), y)
    assert model.method_ in ("joined", "zero_shot") and "floor" in model.classes_[0]
    model.save(tmp_path / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(transformers.SiglipModel, "get_text_features")
        found = recombo.load(tmp_path / "model").predict(photos(CELLS, 1))
    assert found.place_pred.tolist() == CELLS.place.tolist()
    assert (found.color_pred == CELLS.color).mean() > 0.9
    probabilities = model.predict_proba(photos(CELLS, 1))[0]
    assert probabilities.sum(1) == pytest.approx(1)
    with refused("no training row"):
        model.imagine({"place": "floor", "color": "red"})


def test_a_study_tests_a_whole_level_and_reports_the_prompts_as_a_rival(encoder, tmp_path):
    y, held_out = repeated(CELLS, 12), [["top", color] for color in COLORS]
    settings = QUICK | BRIEF | {"embed.model": str(encoder), "embed.prompt": PROMPT}
    settings |= {"split.holdout": "list", "split.combinations": held_out}
    metrics = recombo.run(tmp_path / "study", settings, X=photos(y), y=y)
    assert metrics["zero_shot"]["role"] == "rival"
    assert min(metrics[name]["unseen"] for name in ("model", "zero_shot")) > 0.9
    assert metrics["logistic"]["unseen"] == 0
    description = json.loads((tmp_path / "study/outputs/embed/encoder.json").read_text())
    assert "pooled" in description["layers"]
    with refused("no training row for place=top"):
        recombo.run(tmp_path / "other", settings | {"embed.prompt": "{color}"}, X=photos(y), y=y)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"prompt": "a bar"}, "names of factors in braces"),
        ({"prompt": "{colour} {place}"}, "names of factors in braces"),
        ({"prompt": "{place.__class__}"}, "names of factors in braces"),
        ({"prompt": PROMPT, "possible": CELLS.replace("top", "Top")}, "as the data does"),
        ({"prompt": "{color}", "possible": CELLS.replace("top", "roof")}, "not a level of place"),
    ],
)
def test_a_prompt_or_a_name_that_is_not_plain_is_refused(encoder, parameters, words):
    y = repeated(CELLS, 3)
    with refused(words):
        classifier(encoder, **parameters).fit(photos(y), y)


def test_a_prompt_needs_an_image_text_encoder(tmp_path):
    write_encoder(tmp_path / "plain", "image")
    settings = write_images(tmp_path / "files") | {"embed.prompt": "{color}"}
    with refused("image-text encoder"):
        recombo.run(tmp_path / "study", settings | {"embed.model": str(tmp_path / "plain")})
    with refused("raw inputs"):
        settings_from(settings | {"model.inputs": "raw"})


def test_a_gpu_or_a_prompt_takes_the_larger_encoder(encoder, tmp_path, monkeypatch):
    write_encoder(tmp_path / "small", "image")
    monkeypatch.setattr(VisionEncoder, "default", str(tmp_path / "small"))
    monkeypatch.setattr(VisionEncoder, "larger", str(encoder))

    def chosen(**facts):
        settings = settings_from({"data.path": "X", "data.factors": "a,b"})
        return find_input_encoder(settings, "image", tmp_path, **facts)[0].name

    assert chosen() == str(tmp_path / "small")
    assert chosen(has_gpu=True) == chosen(has_prompt=True) == str(encoder)


def test_check_advises_the_larger_encoder_for_levels_that_are_words(tmp_path, monkeypatch):
    write_encoder(tmp_path / "small", "image")
    monkeypatch.setattr(VisionEncoder, "default", str(tmp_path / "small"))
    settings = settings_from(write_images(tmp_path / "files"))

    def advice():
        console = Console(record=True, width=1000)
        check_study(Study(tmp_path, settings), console)
        return console.export_text()

    assert "may not pay" in advice()
    for path in list((tmp_path / "files").iterdir()):
        place, color, take = path.name.split("_")
        path.rename(path.with_name(f"{place}_{COLORS['rgb'.index(color)]}_{take}"))
    assert "embed.prompt: a photo of {color}. It would download 1.5 GB" in advice()


def test_an_image_text_encoder_is_fine_tuned_beside_its_prompts(encoder):
    y = repeated(CELLS[CELLS.place != "floor"].drop([0, 4]), 10)
    model = classifier(encoder, prompt=PROMPT, possible=CELLS).set_params(finetune=True)
    with pytest.warns(UserWarning, match="predicted by their names alone: floor"):
        model.fit(photos(y), y)
    assert "finetuned" in model.validation_.index
    assert model.score(photos(CELLS, 1), CELLS) > 0.9


@pytest.mark.parametrize("counts", [(4, 5), (60, 50), (90, 80)], ids=["small", "table", "sums"])
def test_the_prompts_score_a_grid_of_any_size(counts):
    random = np.random.default_rng(0)
    factors = {f: tuple(f"{f}_{k}" for k in range(n)) for f, n in zip("ab", counts, strict=True)}
    meanings = {
        name.replace("_", " "): random.normal(size=64) for ls in factors.values() for name in ls
    }

    def embed(texts):
        vectors = np.array([sum(meanings[name] for name in text.split(", ")) for text in texts])
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)

    schema = Schema(factors, InputSpec("image", (1,)), prompt="{b}, {a}")
    fit, labels = (
        zero_shot.ZeroShot().with_prompts(schema, embed),
        random.integers(0, counts, (50, 2)),
    )
    images = embed([zero_shot.prompt_of(schema, row) for row in labels])
    grid = Grid(counts, np.unique(labels[:10], axis=0))
    predicted = softmax_of(fit.scorer(grid, "cpu", "fp32")(100 * images), grid).most_probable()
    assert (fit.vectors is None) == (counts == (90, 80))
    assert (predicted == labels).all(1).mean() > 0.9
