"""AnnData in every layout: the right values, genes matched by name or id, and barcodes kept."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csc_matrix, csr_matrix

from recombo.data.loading.files import convert_inputs
from recombo.data.loading.in_memory import dataset_from_memory
from support import label_names, loaded, refused

VALUES = np.random.default_rng(0).poisson(2, (8, 6)).astype(np.float32)
LABELS = [(shape, color) for shape in "ab" for color in "xy"] * 2
BARCODES = [f"cell{row}" for row in range(8)]
SYMBOLS = ["CD4", "CD8A", "IFNγ", "TBCE", "TBCE", "XIST"]
IDS = [f"ENSG{gene}" for gene in range(6)]
ORDER = [4, 2, 0, 5, 3, 1]
pytestmark = pytest.mark.filterwarnings("ignore:Variable names are not unique")


def cells(form=np.asarray, names=IDS, **var):
    obs = pd.DataFrame(LABELS, pd.Index(BARCODES, object), ["shape", "color"], object)
    return anndata.AnnData(
        form(VALUES), obs, pd.DataFrame(var, pd.Index(names, object), dtype=object)
    )


def written(data, path):
    write = data.write_zarr if path.suffix == ".zarr" else data.write_h5ad
    with anndata.settings.override(allow_write_nullable_strings=True):
        write(path, convert_strings_to_categoricals=False)
    return path


def spec_of(data):
    return dataset_from_memory(data, ["shape", "color"]).samples.schema.input


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", [np.asarray, csr_matrix, csc_matrix])
@pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])
@pytest.mark.parametrize(("matrix", "gain"), [("X", 1), ("counts", 2), ("raw", 3)])
def test_each_matrix_of_each_store_is_read(tmp_path, form, suffix, matrix, gain):
    data = cells(form)
    data.layers["counts"], data.raw = form(2 * VALUES), cells(lambda x: form(3 * x))
    samples = loaded(written(data, tmp_path / f"t{suffix}"), features=matrix).samples
    np.testing.assert_equal(samples.inputs, gain * VALUES)
    assert label_names(samples) == LABELS and list(samples.ids) == BARCODES


@pytest.mark.parametrize("form", [np.asarray, csr_matrix, csc_matrix])
def test_a_backed_object_and_a_view_of_it_are_read(tmp_path, form):
    backed = anndata.read_h5ad(written(cells(form), tmp_path / "t.h5ad"), backed="r")
    spec = spec_of(backed)
    np.testing.assert_equal(convert_inputs(backed, spec).stored, VALUES)
    for rows in ([6, 1, 2], slice(2, 5), VALUES[:, 0] > 1):
        view = convert_inputs(backed[rows, ORDER], spec)
        np.testing.assert_equal(view.stored, VALUES[rows])
        assert view.ids == list(np.array(BARCODES)[rows])


def test_the_layout_before_0_7_is_matched_by_name(tmp_path):
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        file["X"] = VALUES[:, ORDER]
        records = [
            (code, shape == "b", color)
            for code, (shape, color) in zip(BARCODES, LABELS, strict=True)
        ]
        file["obs"] = np.array(records, [("index", "S8"), ("shape", "i1"), ("color", "S1")])
        file["var"] = np.array([(IDS[gene],) for gene in ORDER], [("index", "S8")])
        file["uns/shape_categories"] = np.array([b"a", b"b"])
    new = convert_inputs(tmp_path / "old.h5ad", spec_of(cells()))
    np.testing.assert_equal(new.stored, VALUES)
    assert new.ids == BARCODES and label_names(loaded(tmp_path / "old.h5ad").samples) == LABELS


def test_names_stored_as_bytes_are_text(tmp_path):
    names = ["IFNγ", *IDS[1:]]
    with h5py.File(written(cells(names=names), tmp_path / "t.h5ad"), "r+") as file:
        for key, texts in (("var/_index", names), ("obs/_index", BARCODES)):
            del file[key]
            file[key] = np.char.encode(texts)
            file[key].attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    new = convert_inputs(tmp_path / "t.h5ad", spec_of(cells(names=names)))
    np.testing.assert_equal(new.stored, VALUES)
    assert new.ids == BARCODES and not new.notes


@pytest.mark.parametrize(
    ("training", "new"),
    [
        ({"names": SYMBOLS, "gene_ids": IDS}, {}),
        ({}, {"names": SYMBOLS, "gene_ids": IDS}),
        # The symbol TBCE occurs twice, so only the ids can tell its columns apart.
        ({"names": SYMBOLS, "gene_ids": IDS}, {"names": SYMBOLS, "ensembl": IDS}),
    ],
)
def test_genes_are_matched_by_their_ids(training, new):
    spec = spec_of(cells(**training))
    np.testing.assert_equal(convert_inputs(cells(**new)[:, ORDER], spec).stored, VALUES)


def test_a_table_may_name_the_genes_by_their_ids():
    spec = spec_of(cells(names=list("pqrstu"), gene_ids=IDS))
    table = pd.DataFrame(VALUES, columns=IDS).iloc[:, ORDER]
    np.testing.assert_equal(convert_inputs(table, spec).stored, VALUES)


def test_a_few_absent_genes_are_gaps_and_many_are_refused():
    new = convert_inputs(cells()[:, 1:], spec_of(cells()))
    np.testing.assert_equal(new.stored, np.where(np.arange(6) == 0, np.nan, VALUES))
    assert "lacks 1 of the model's features" in new.notes[0] and "ENSG0" in new.notes[0]
    with refused("lacks the model's features ENSG0", "has ENSG4"):
        convert_inputs(cells()[:, 4:], spec_of(cells()))


def test_an_id_column_is_used_only_without_barcodes():
    data = cells()
    data.obs["id"] = list("ppppqqqq")
    assert convert_inputs(data, spec_of(data)).ids == BARCODES
    data.obs_names = list(map(str, range(8)))
    assert convert_inputs(data, spec_of(data)).ids == list("ppppqqqq")


def test_a_folder_that_is_no_store_is_named(tmp_path):
    (tmp_path / "t.zarr").mkdir()
    with refused("t.zarr is not a readable AnnData file"):
        loaded(tmp_path / "t.zarr")
