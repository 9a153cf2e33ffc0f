"""`recombo.nn` as a user of PyTorch meets it: with their own modules, loop and device."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from recombo.nn import EntropyRegularizer, SlotModel, latent_search

ROWS, FEATURES, SLOT_SIZE, LEVELS = 12, 6, 4, (3, 5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def build_model(**options):
    """Its g and h have layers whose behaviour depends on the training mode."""
    g = [nn.Sequential(nn.Linear(FEATURES, SLOT_SIZE), nn.BatchNorm1d(SLOT_SIZE)) for _ in LEVELS]
    h = nn.Sequential(
        nn.Flatten(),
        nn.BatchNorm1d(2 * SLOT_SIZE),
        nn.Dropout(),
        nn.Linear(2 * SLOT_SIZE, FEATURES),
    )
    return SlotModel(g, h, [nn.Linear(SLOT_SIZE, count) for count in LEVELS], **options)


def batch(shape=(FEATURES,)):
    return torch.randn(ROWS, *shape), torch.randint(min(LEVELS), (ROWS, 2))


def add_slots(slots):
    return slots.sum(1)


def test_it_imports_nothing_but_torch():
    script = (
        "import sys, torch; before = set(sys.modules); import recombo.nn; "
        "print(*set(sys.modules) - before)"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    added = {
        name
        for name in printed.decode().split()
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "torch"}
        and not name.startswith("recombo.nn.")
    }
    # Python runs the parent package first, which exports the exception class.
    assert added == {"recombo.nn", "recombo", "recombo.core", "recombo.core.errors"}


def test_the_regularizer_adds_noise_only_in_training_mode():
    regularizer, slots = EntropyRegularizer(alpha=0.5, weight=0.1), torch.ones(5000, 2, 4)
    noise = regularizer(slots) - slots
    assert noise.std() == pytest.approx(0.5, abs=0.01) and abs(noise.mean()) < 0.01
    assert not regularizer(slots).equal(regularizer(slots))
    assert regularizer.eval()(slots).equal(slots)


@pytest.mark.parametrize("shape", [(ROWS, 8), (ROWS, 2, 4), (ROWS, 2, 2, 2)])
def test_the_penalty_is_the_weighted_mean_of_each_rows_squared_norm(shape):
    slots = torch.full(shape, 3.0, requires_grad=True)
    penalty = EntropyRegularizer(alpha=0.5, weight=0.1).penalty(slots)
    penalty.backward()
    assert penalty.item() == pytest.approx(0.1 * 8 * 9)
    assert_close(slots.grad, torch.full(shape, 0.1 * 2 * 3 / ROWS))


def test_the_loss_is_the_papers_and_reaches_every_parameter():
    regularizer = EntropyRegularizer(alpha=0.3, weight=0.1)
    model = build_model(regularizer=regularizer, reconstruction_weight=2, prediction_weight=3)
    x, y = batch()
    slots = model.eval().g(x)
    prediction = sum(cross_entropy(f(slots[:, k]), y[:, k]) for k, f in enumerate(model.f))
    reconstruction = (model.h(slots) - x).square().sum() / ROWS
    loss = model.loss(x, y)
    assert_close(loss, 3 * prediction + 2 * reconstruction + 0.1 * slots.square().sum() / ROWS)
    assert_close(model(x, y), loss)
    loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    regularizer.train()
    assert model.loss(x, y) != loss


def test_g_h_and_f_can_be_single_modules_and_the_inputs_images():
    g = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(2))
    h = nn.Sequential(nn.Unflatten(2, (4, 6)), nn.ConvTranspose2d(2, 3, 3))
    model, (x, y) = SlotModel(g, h, nn.Linear(24, 3)), batch((3, 6, 8))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(100):
        optimizer.zero_grad()
        model.loss(x, y).backward()
        optimizer.step()
    model.remember(x)
    assert model.predict(x).equal(y)
    assert model.search(x).slots.shape == (ROWS, 2, 24)


def test_a_model_without_a_decoder_predicts_but_cannot_search():
    parts, (x, y) = build_model(), batch()
    model = SlotModel(parts.g, None, parts.f).eval()
    assert model.loss(x, y) < parts.eval().loss(x, y)
    model.remember(x)
    assert model.predict(x).equal(parts.predict(x, steps=0))
    with pytest.raises(ValueError, match="no decoder"):
        model.search(x)


def test_predict_searches_once_there_is_a_memory_which_the_state_dict_keeps():
    model, x = build_model().eval(), 3 * torch.randn(200, FEATURES)
    unsearched = torch.stack([logits.argmax(1) for logits in model(x)], 1)
    assert model.predict(x).equal(unsearched)
    model.remember(x[:50])
    slots = latent_search(model.h, x, model.g(x), model.g(x[:50])).slots
    searched = torch.stack([logits.argmax(1) for logits in model.f(slots)], 1)
    assert model.predict(x).equal(searched) and not searched.equal(unsearched)
    loaded = build_model()
    loaded.load_state_dict(model.state_dict())
    assert loaded.predict(x).equal(searched)


@pytest.mark.parametrize(
    ("h", "slot_shape", "shape"),
    [
        (add_slots, (2, 3), (3,)),
        (nn.Linear(16, 3), (16,), (3,)),
        (nn.ConvTranspose2d(8, 1, 2, stride=2), (8, 2, 3), (1, 4, 6)),
    ],
    ids=["a function", "one latent vector", "images"],
)
def test_the_search_lowers_the_error_of_any_decoder(h, slot_shape, shape):
    start = torch.zeros(ROWS, *slot_shape)
    x = h(torch.randn_like(start)).detach()
    result = latent_search(h, x, start, steps=200)
    assert result.errors.shape == (201, ROWS) and x.shape == (ROWS, *shape)
    for step, slots in [(0, start), (200, result.slots)]:
        assert_close(result.errors[step], (h(slots) - x).square().flatten(1).sum(1))
    assert (result.errors[-1] < 0.05 * result.errors[0]).all()


def test_the_search_is_adam_on_the_papers_objective():
    x, start, memory = torch.randn(ROWS, 3), torch.randn(ROWS, 2, 3), torch.randn(7, 2, 3)
    slots, errors = start.clone().requires_grad_(), []
    optimizer = torch.optim.Adam([slots], 0.2)
    for _ in range(10):
        optimizer.zero_grad()
        errors.append((add_slots(slots) - x).square().sum(1))
        distances = (slots[:, None] - memory).square().sum(3).amin(1)
        (2 * errors[-1].sum() + 0.5 * distances.sum()).backward()
        optimizer.step()
    options = {"learning_rate": 0.2, "memory_weight": 0.5, "reconstruction_weight": 2}
    result = latent_search(add_slots, x, start, memory, steps=10, **options)
    assert_close(result.slots, slots)
    assert_close(result.errors[:-1], torch.stack(errors))


def test_the_memory_pulls_each_slot_to_its_own_neighbour_and_so_allows_new_combinations():
    memory = torch.tensor([[[0.0], [10.0]], [[4.0], [20.0]]])
    x, start = torch.tensor([[20.0]]), torch.tensor([[[1.0], [19.0]]])
    assert latent_search(add_slots, x, start, steps=300).slots.equal(start)
    pulled = latent_search(add_slots, x, start, memory, steps=300).slots
    assert_close(pulled, torch.tensor([[[0.0], [20.0]]]), atol=0.01, rtol=0)


def test_a_rows_search_does_not_depend_on_its_batch():
    model, (x, _) = build_model(), batch()
    model.remember(x)
    assert_close(model.search(x[:1]).slots, model.search(x).slots[:1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_search_works_where_gradients_are_off(mode):
    model, (x, _) = build_model(), batch()
    model.remember(x)
    expected = model.search(x).slots
    with mode():
        model.remember(x)
        assert model.search(x.clone()).slots.equal(expected)


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float64), ("cpu", torch.bfloat16), ("meta", torch.float32)]
)
def test_everything_stays_on_the_models_device_and_in_its_dtype(device, dtype):
    model, (x, y) = build_model().to(device, dtype), batch()
    x, y = x.to(device, dtype), y.to(device)
    loss = model.loss(x, y)
    loss.backward()
    model.remember(x)
    result = model.search(x, steps=2)
    for tensor in (loss, model.memory, result.slots, result.errors):
        assert (tensor.device.type, tensor.dtype) == (device, dtype)
    assert model.predict(x, steps=2).device.type == device


def test_predicting_changes_no_parameter_gradient_mode_or_argument():
    model, (x, y) = build_model(), batch()
    model.loss(x, y).backward()
    model.g[0].eval()
    model.f[0].requires_grad_(False)
    slots = torch.randn(ROWS, 2, SLOT_SIZE, requires_grad=True)

    def state():
        weights = {name: value for name, value in model.state_dict().items() if name != "memory"}
        gradients = [(parameter.grad, parameter.requires_grad) for parameter in model.parameters()]
        modes = [module.training for module in model.modules()]
        return copy.deepcopy([weights, gradients, modes, x, slots, torch.get_rng_state()])

    before = state()
    model.remember(x)
    model.predict(x)
    result = latent_search(model.h, x, slots, model.memory)
    assert_close(state(), before, atol=0, rtol=0)
    assert slots.grad is None and not (result.slots.requires_grad or result.errors.requires_grad)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(5, 1)}, r"h gives shape \(5, 3\), and x has \(5, 1\)"),
        ({"x": torch.ones(4, 3)}, "a row for each row of x"),
        ({"steps": -1}, "steps must be 0 or more"),
        ({"memory": torch.ones(7, 6)}, r"memory has shape \(7, 6\), and slots \(5, 2, 3\)"),
        ({"memory": torch.ones(0, 2, 3)}, "at least one row of memory"),
    ],
)
def test_the_search_names_what_is_wrong_with_its_arguments(arguments, message):
    valid = {"x": torch.ones(5, 3), "slots": torch.zeros(5, 2, 3)}
    with pytest.raises(ValueError, match=message):
        latent_search(add_slots, **valid | arguments)


def test_the_model_names_the_part_whose_shape_is_wrong():
    model, (x, y) = build_model(), batch()
    with pytest.raises(ValueError, match=r"f predicts 2 factor\(s\), and y has shape \(12, 1\)"):
        model.loss(x, y[:, 0])
    with pytest.raises(ValueError, match=r"h gives shape \(12, 8\), and x has \(12, 6\)"):
        SlotModel(model.g, nn.Flatten(), model.f).loss(x, y)
    with pytest.raises(ValueError, match=r"f reads 2 slot\(s\), and g gives shape \(12, 4\)"):
        SlotModel(model.g[0], None, model.f).predict(x)
    with pytest.raises(ValueError, match=r"f reads 2 slot\(s\), and g gives shape \(12, 1, 4\)"):
        SlotModel([model.g[0]], None, model.f).loss(x, y)
    with pytest.raises(ValueError, match="must be 0 or more"):
        EntropyRegularizer(alpha=-1, weight=0)
