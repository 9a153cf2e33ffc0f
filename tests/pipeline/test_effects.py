"""`effect` and `imagine(like=...)`, on cells whose true changes are known."""

from itertools import product

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import recombo
from support import CHECKOUT, refused

TYPES, GENES = list("ABCDEF"), 60
RANDOM = np.random.default_rng(0)
BASE = dict(zip(TYPES, RANDOM.normal(0, 2, (6, GENES)), strict=True))
# The first third of the genes respond, and a little differently in each cell type.
RESPONDS = np.arange(GENES) < 20
RESPONSE = {name: RESPONDS * (3 + RANDOM.normal(0, 0.3, GENES)) for name in TYPES}
HOLE = {"type": "A", "condition": "stim"}


def cells():
    random = np.random.default_rng(1)
    y = pd.DataFrame(list(product(TYPES, ["ctrl", "stim"])) * 50, columns=["type", "condition"])
    means = [
        BASE[name] + (condition == "stim") * RESPONSE[name] for name, condition in y.to_numpy()
    ]
    X = pd.DataFrame(means + random.normal(size=(len(y), GENES))).add_prefix("g")
    X["count"] = random.poisson(np.where(y.condition == "stim", 4, 0.2))
    return pd.concat([X, y], axis=1).query("type != 'A' or condition == 'ctrl'")


def fit(X, y, **parameters):
    classifier = recombo.Classifier("additive", folds=2, settings={"train.steps": 2}, **parameters)
    return classifier.fit(X, y)


@pytest.fixture(scope="module")
def model():
    return fit(cells(), ["type", "condition"])


def test_the_effect_in_a_hole_calls_the_genes_that_respond_and_few_others(model):
    effect = model.effect(HOLE, {"condition": "ctrl"})
    assert list(effect) == ["change", "low", "high", "additive"] and effect.index[-1] == "count"
    genes, truth = effect[:GENES], RESPONSE["A"]
    assert (genes.low[RESPONDS] > 0).all() and (genes.low * genes.high > 0)[~RESPONDS].sum() <= 2
    assert ((genes.low < truth) & (truth < genes.high)).mean() >= 0.9
    assert (genes.high - genes.low).mean() < 2
    reverse = model.effect({"type": "A", "condition": "ctrl"}, HOLE)
    pd.testing.assert_series_equal(reverse.low, -effect.high, check_names=False)
    assert (model.effect(HOLE, HOLE).abs() < 1e-9).all(axis=None)


def test_between_seen_combinations_it_is_welchs_interval(model):
    rows = cells().query("type == 'B'").drop(columns="type").groupby("condition")
    stim, ctrl = (rows.get_group(name).filter(like="g") for name in ("stim", "ctrl"))
    expected = stats.ttest_ind(stim, ctrl, equal_var=False).confidence_interval(0.9)
    effect = model.effect({"type": "B", "condition": "stim"}, {"condition": "ctrl"}, 0.9)[:GENES]
    assert list(effect.low) == pytest.approx(expected.low, abs=0.01)
    assert list(effect.high) == pytest.approx(expected.high, abs=0.01)


def test_from_singles_a_double_is_their_plain_sum_and_says_so():
    random = np.random.default_rng(0)
    y = pd.DataFrame([(0, 0), (1, 0), (2, 0), (0, 1), (0, 2)] * 40, columns=["u", "v"])
    X = pd.DataFrame({"count": random.poisson(0.3 + 2 * y.u + 3 * y.v)})
    X["huge"] = 1e25 * (y.u - y.v + random.normal(0, 0.1, len(y)))
    means, model = X.groupby([y.u, y.v]).mean(), fit(X, y)
    with pytest.warns(UserWarning, match="plain sum"):
        effect = model.effect({"u": 2, "v": 1}, {"u": 0, "v": 0})
    expected = means.loc[2, 0] + means.loc[0, 1] - 2 * means.loc[0, 0]
    for column in ("change", "additive"):
        assert list(effect[column]) == pytest.approx(list(expected), rel=0.02)


def test_a_nuisance_is_averaged_over_on_both_sides():
    rows = cells().assign(site=lambda frame: np.where(frame.index // 12 % 2, "east", "west"))
    rows["g0"] += 40 * (rows.site == "west") + 4 * (
        (rows.site == "west") & (rows.condition == "stim")
    )
    model = fit(rows, ["type", "condition"], nuisance="site")
    levels = {"type": "B", "condition": "stim"}
    for more, expected in (({}, 2), ({"site": "west"}, 4), ({"site": "east"}, 0)):
        change = model.effect(levels | more, {"condition": "ctrl"}).change.g0
        assert change == pytest.approx(RESPONSE["B"][0] + expected, abs=0.6)


def test_like_changes_the_users_own_rows(model):
    rows = cells().query("type == 'A'")
    rows.loc[rows.index[0], "g1"] = np.nan
    changed = model.imagine({"condition": "stim"}, like=rows)
    assert changed.index.equals(rows.index) and changed.isna().sum().sum() == 1
    difference = (changed - rows[list(changed)]).filter(like="g")
    assert difference.std().max() < 1e-4
    assert np.abs(difference.mean() - RESPONSE["A"]).mean() < 0.3
    counts = changed["count"]
    assert (counts == counts.round()).all() and 3 < counts.mean() < 5 and counts.std() > 1
    # Without labels, each row's own levels are predicted.
    pd.testing.assert_frame_equal(model.imagine(HOLE, like=rows[list(changed)]), changed)
    back = model.imagine({"condition": "ctrl"}, like=cells().query("condition == 'stim'"))["count"]
    assert back.min() == 0 and back.mean() < 0.4
    unchanged = model.imagine({"condition": "ctrl"}, like=rows)
    np.testing.assert_allclose(unchanged, rows[list(changed)], atol=1e-5)


def test_the_command_keeps_each_rows_id_and_levels_and_never_overwrites_them(
    model, tmp_path, typed
):
    model.save(tmp_path / "model")
    rows = cells().query("condition == 'ctrl'")[:6].assign(id=list("uvwxyz"))
    rows.to_csv(source := tmp_path / "mine.csv", index=False)
    line = f"imagine {tmp_path}/model condition=stim --like {source} -o {tmp_path}"
    assert "synthetic" in typed(f"{line}/out.csv") + typed(f"{line}/out.h5ad")
    table, cells_file = pd.read_csv(tmp_path / "out.csv"), anndata.read_h5ad(tmp_path / "out.h5ad")
    for labels in (table.set_index("id"), cells_file.obs):
        assert list(labels.index) == list(rows.id) and list(labels.type) == TYPES
        assert set(labels.condition) == {"stim"} and labels.synthetic.all()
    assert "would be lost" in typed(f"{line}/mine.csv", status=2)
    assert "Leave out -n" in typed(f"{line}/out.csv -n 5", status=2)


def test_a_wrong_request_or_an_old_model_is_refused(model):
    with refused("versus: 'none' is not a level of condition"):
        model.effect(HOLE, {"condition": "none"})
    with refused("Name a level"):
        model.imagine({}, like=cells())
    old = recombo.load(CHECKOUT / "tests/fixtures/format-3/table/model")
    levels = {factor: names[0] for factor, names in old.factors.items()}
    with refused("earlier release"):
        old.effect(levels, levels)
    rows = pd.read_csv(CHECKOUT / "tests/fixtures/format-3/table/input.csv")
    assert len(old.imagine(levels, like=rows)) == len(rows)


def test_intervals_allow_for_rows_of_one_donor():
    random = np.random.default_rng(0)
    donor = np.repeat(np.arange(36), 30)
    y = np.column_stack([donor % 3, donor // 3 % 2])
    X = random.normal(size=(36, 100))[donor] + random.normal(size=(len(y), 100))
    model = recombo.Classifier("additive", folds=2, settings={"train.steps": 2}).fit(X, y, donor)
    effect = model.effect({"y0": 0, "y1": 0}, versus={"y1": 1})
    assert ((effect.low < 0) & (effect.high > 0)).mean() > 0.88
