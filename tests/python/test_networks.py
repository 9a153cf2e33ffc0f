"""What a fitted model gives of g, h and f, and a user's own classes in their place."""

import pickle
import pickletools

import numpy as np
import pytest
import torch
from torch import nn

import recombo
from plugin_encoders import Head, WithDropout
from support import QUICK, additive_samples, refused

ROWS = additive_samples((4, 3))
X, Y = ROWS.inputs, ROWS.labels
SEARCH_STEPS = 5


def fit(method="slots", **plugins):
    settings = {"train.steps": 100, "tune.steps": 4, "search.steps": SEARCH_STEPS}
    settings |= {f"model.{key}": plugin for key, plugin in plugins.items()}
    return recombo.Classifier(method, folds=2, settings=settings).fit(X, Y)


@pytest.fixture(scope="module")
def classifier():
    return fit(encoder=WithDropout, predictor=Head)


@pytest.fixture(scope="module")
def loaded(classifier, tmp_path_factory):
    classifier.save(folder := tmp_path_factory.mktemp("model"))
    return recombo.load(folder)


@pytest.fixture(params=["classifier", "loaded"])
def model(request):
    return request.getfixturevalue(request.param)


def test_encode_gives_the_slots_before_and_after_the_search(model, loaded):
    before, after = model.encode(X, search=False), model.encode(X, search=True)
    assert before.shape == after.shape and before.shape[:2] == (len(X), 2)
    with torch.no_grad():
        np.testing.assert_allclose(before, model.network.g(loaded.network_inputs(X)), atol=1e-5)
    np.testing.assert_allclose(after, loaded.search(X).slots, atol=1e-5)
    assert np.abs(after - before).max() > 1e-3
    np.testing.assert_array_equal(model.encode(X), after)
    np.testing.assert_array_equal(model.transform(X), after.reshape(len(X), -1))


def test_the_searchs_errors_are_those_of_h_and_they_fall(classifier, loaded):
    result, x = loaded.search(X), loaded.network_inputs(X)
    assert result.errors.shape == (SEARCH_STEPS + 1, len(X))
    with torch.no_grad():
        for errors, slots in zip(
            result.errors[[0, -1]], (loaded.network.g(x), result.slots), strict=True
        ):
            torch.testing.assert_close(errors, (loaded.network.h(slots) - x).square().sum(1))
    assert result.errors[-1].mean() < result.errors[0].mean()
    torch.testing.assert_close(classifier.model_.search(X, steps=2).errors, result.errors[:3])
    with refused("steps"):
        loaded.search(X, steps=-1)


def test_the_network_is_a_slot_model_that_predicts_and_can_be_trained(model, loaded):
    network, x, y = model.network, loaded.network_inputs(X), torch.tensor(Y)
    assert isinstance(network, recombo.nn.SlotModel) and not network.training
    assert (network.predict(x) == y).all(1).float().mean() > 0.9
    network.loss(x, y).backward()
    assert all(weight.grad is not None for weight in network.parameters())


def test_changing_the_network_changes_no_prediction(classifier):
    model = pickle.loads(pickle.dumps(classifier))
    for weight in model.network.parameters():
        nn.init.zeros_(weight)
    np.testing.assert_array_equal(model.encode(X), classifier.encode(X))
    np.testing.assert_array_equal(model.predict(X), classifier.predict(X))


def test_plug_ins_may_be_classes_and_f_is_built_for_each_factor(model, classifier):
    network = model.network
    assert [type(encoder) for encoder in network.g] == [WithDropout] * 2
    assert [(type(head), head[-1].out_features) for head in network.f] == [(Head, 4), (Head, 3)]
    assert classifier.score(X, Y) > 0.9


def test_a_class_of_a_function_is_fitted_but_not_saved(tmp_path):
    class Decoder(nn.Sequential):
        def __init__(self, shape, slots, slot_size):
            super().__init__(nn.Flatten(), nn.Linear(slots * slot_size, *shape))

    model = fit(composition=Decoder)
    assert any(isinstance(module, Decoder) for module in model.network.h.modules())
    with refused("Move it to a module"):
        model.save(tmp_path)


def test_an_f_of_the_wrong_shape_is_refused():
    with refused("model.predictor"):
        fit(predictor=lambda slot_size, levels: nn.Linear(slot_size, levels + 1))


def test_a_study_keeps_a_class_by_its_import_path(tmp_path):
    settings = QUICK | {"tune.trials": 0, "tune.steps": 4, "train.steps": 4}
    recombo.run(tmp_path, settings | {"model.predictor": Head}, X=X, y=Y)
    assert "predictor: plugin_encoders:Head" in (tmp_path / "params.yaml").read_text()
    assert isinstance(recombo.load(tmp_path / "outputs/model").network.f[0], Head)


def test_a_method_without_slots_trains_no_network():
    model = fit("additive")
    assert model.network is None and not hasattr(model, "transform")
    with refused("trains no g, h and f"):
        model.encode(X)


def test_a_pickle_names_only_public_classes(classifier):
    regressor = recombo.Regressor("additive").fit(Y, X[:, 0])
    named = set()
    for value in (classifier, regressor, recombo.CombinationKFold()):
        # Protocol 3 spells each class out, as "module name".
        operations = pickletools.genops(pickle.dumps(value, protocol=3))
        named |= {name for operation, name, _ in operations if operation.name == "GLOBAL"}
    public = ("Classifier", "Predictor", "Regressor", "OutcomePredictor", "CombinationKFold")
    assert {name for name in named if "recombo" in name} == {f"recombo {name}" for name in public}
