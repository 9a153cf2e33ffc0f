"""Rows in memory give a study the dataset that the same rows in a file give."""

import anndata
import numpy as np
import pandas as pd
import pytest

import recombo
from recombo.data.loading.files import load_dataset
from support import label_names, refused

ROWS = np.arange(48)
TABLE = pd.DataFrame(
    np.random.default_rng(0).normal(size=(48, 3)), columns=["p1", "p2", "q"]
).assign(
    id=[f"r{row}" for row in ROWS],
    drug=np.array(list("abc"))[ROWS % 3],
    dose=ROWS // 3 % 4 + 0.5,
    site=np.array(["north", "south"])[ROWS // 12 % 2],
    mouse=[f"m{row // 2}_{row % 2}" for row in ROWS],
    part=np.where(ROWS % 12 == 0, "test", "train"),
    review=[f"remark {row}" for row in ROWS],
)
FACTORS = ["drug", "dose"]


@pytest.fixture
def dataset_of(tmp_path, monkeypatch):
    """Runs a study up to its first stage, and returns the dataset that this would read."""

    class Stop(Exception):
        pass

    def read(study, backend):
        settings = study.settings
        raise Stop(load_dataset(settings.data, settings.split.column, study.data_root))

    def run(settings, **data):
        with pytest.raises(Stop) as stopped:
            recombo.run(tmp_path / "study", settings, **data)
        return stopped.value.args[0]

    monkeypatch.setattr("recombo.estimators.in_process._run_stages", read)
    return run


def assert_same(found, expected):
    assert found.samples.schema.factors == expected.samples.schema.factors
    assert found.samples.schema.nuisance == expected.samples.schema.nuisance
    for name in ("ids", "sources", "labels", "inputs"):
        np.testing.assert_equal(getattr(found.samples, name), getattr(expected.samples, name))
    np.testing.assert_equal(found.split_column, expected.split_column)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"data.bins": {"dose": 2}},
        {"data.nuisance": "site", "data.features": "p*"},
        {"data.nuisance": "q", "data.bins": {"q": [0]}},
        {"data.group": r"mouse:^(m\d+)_"},
        {"split.holdout": "column", "split.column": "part"},
        {"data.text": "review", "data.group": "site"},
        {"data.features": "site,q", "data.decimal": "."},
    ],
    ids=str,
)
def test_a_frame_is_read_as_its_file_is(dataset_of, tmp_path, settings):
    TABLE.to_csv(path := tmp_path / "t.csv", index=False)
    expected = dataset_of({"data.path": str(path), "data.factors": FACTORS, **settings})
    for X, y in (
        (TABLE, FACTORS),
        (TABLE.drop(columns=FACTORS), TABLE[FACTORS]),
        (path, FACTORS),
        (TABLE, TABLE[[*FACTORS, *filter(None, [settings.get("data.nuisance")])]]),
    ):
        assert_same(dataset_of(settings, X=X, y=y), expected)


@pytest.mark.parametrize("features", [None, "counts,g1,g2", "obsm/X_pca"])
def test_an_anndata_is_read_as_its_file_is(dataset_of, tmp_path, features):
    values = TABLE[["p1", "p2", "q"]].to_numpy()
    obs = TABLE[[*FACTORS, "site", "mouse"]].astype(
        dict.fromkeys(["drug", "site", "mouse"], object)
    )
    obs.index = pd.Index(list(TABLE.id), object)
    var = pd.DataFrame(
        {"gene_ids": ["e0", "e1", "e2"]}, pd.Index(["g0", "g1", "g2"], object), dtype=object
    )
    data = anndata.AnnData(values, obs, var, layers={"counts": 2 * values}, obsm={"X_pca": -values})
    with anndata.settings.override(allow_write_nullable_strings=True):
        data.write_h5ad(path := tmp_path / "t.h5ad", convert_strings_to_categoricals=False)
    settings = {"data.features": features, "data.nuisance": "site", "data.group": "mouse"}
    expected = dataset_of({"data.path": str(path), "data.factors": FACTORS, **settings})
    found = dataset_of(settings, X=data, y=FACTORS)
    assert_same(found, expected)
    assert (
        found.samples.schema.input.options["reading"]
        == expected.samples.schema.input.options["reading"]
    )


def test_an_unnamed_factor_never_replaces_a_feature(dataset_of, tmp_path):
    labels = TABLE[FACTORS].to_numpy()
    with refused("X has a column y0", "data frame"):
        recombo.run(
            tmp_path / "other", X=TABLE[["p1", "q"]].set_axis(["x0", "y0"], axis=1), y=labels
        )
    with_labels = TABLE[["p1", *FACTORS]].set_axis(["x0", "y0", "y1"], axis=1)
    assert dataset_of({}, X=with_labels, y=labels).samples.inputs.shape == (48, 1)


def test_a_factor_may_have_the_name_of_the_column_that_holds_the_inputs(dataset_of):
    y = TABLE[FACTORS].set_axis(["text", "file"], axis=1)
    dataset = dataset_of({}, X=list(TABLE.review), y=y)
    assert label_names(dataset.samples)[1] == ("b", "0.5") and dataset.originals[1]() == "remark 1"


def test_a_column_of_several_types_and_a_repeated_title_are_saved_as_they_are(dataset_of, tmp_path):
    mixed = TABLE[FACTORS].assign(q=["1.5", *range(47)])
    assert dataset_of({}, X=mixed, y=FACTORS).samples.inputs[:2, 0].tolist() == [1.5, 0]
    with refused("q occurs twice"):
        dataset_of({}, X=pd.concat([TABLE, TABLE.q], axis=1), y=FACTORS)
