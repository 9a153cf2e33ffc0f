"""How `model.finetune` becomes a number of layers."""

import pytest

from finetuning_task import text_task
from recombo.core.params import settings_from
from recombo.training.finetuning.jobs import Budget, EncoderProfile, profile_encoder, training_steps
from support import refused

# About BERT-base on 30 tokens.
BASE = EncoderProfile(768, 0, [420_000_000] * 12, [7_000_000] * 12, is_splittable=True)


def budget(rows, setting="auto", profile=BASE, **more):
    return Budget(profile, settings_from({"model.finetune": setting, **more}), rows)


def test_the_count_of_operations_is_that_of_the_layers(tmp_path):
    profile = profile_encoder(text_task(tmp_path)[0].encoder, [lambda: "a b c"])
    # Five tokens through six matrices of 32 × 32.
    assert profile.layer_flops[0] == pytest.approx(2 * 5 * 6 * 32 * 32, rel=0.1)
    # Outside the layers there is only the pooler's one matrix, on one token.
    assert (profile.layer_count, profile.width, profile.stem_flops) == (2, 32, 2 * 32 * 32)


@pytest.mark.parametrize(
    ("rows", "setting", "has_gpu", "layers"),
    [
        (100, "auto", False, 12),
        (50_000, "auto", False, 0),
        (50_000, "auto", True, 12),
        (50_000, True, False, 12),
        (50_000, 1, False, 1),
        (100, 3, True, 3),
        (100, 99, False, 12),
    ],
)
def test_the_number_of_layers(rows, setting, has_gpu, layers):
    assert budget(rows, setting).layers(has_gpu) == layers


def test_auto_trains_as_many_layers_as_twenty_minutes_allow():
    costs = budget(500)
    layers = costs.layers(has_gpu=False)
    assert 3 <= layers < 12 and costs.minutes(layers) <= 20 < costs.minutes(layers + 1)
    assert f"top {layers} of 12 layers" in costs.describe(has_gpu=False)


def test_a_refusal_gives_the_cost_and_the_setting():
    text = budget(50_000).describe(has_gpu=False)
    assert "stays frozen" in text and "hours" in text and "model.finetune" in text


def test_a_huge_encoder_trains_only_its_top_layers():
    huge = EncoderProfile(4096, 0, [1] * 30, [150_000_000] * 30, is_splittable=False)
    assert budget(100, True, huge).layers(has_gpu=True) == 2


def test_frozen_layers_cost_time_only_if_they_cannot_be_cached():
    cached, augmented = budget(1000), budget(1000, **{"finetune.augment": True})
    assert augmented.minutes(3) == pytest.approx(2 * cached.minutes(3))


@pytest.mark.parametrize(("rows", "steps"), [(64, 20), (1600, 300), (32_000, 3000)])
def test_small_data_gets_more_epochs(rows, steps):
    assert training_steps(settings_from({}), rows) == steps


@pytest.mark.parametrize("value", [0, -1, 1.5, "yes"])
def test_an_invalid_setting_is_refused(value):
    with refused("model.finetune"):
        settings_from({"model.finetune": value})
