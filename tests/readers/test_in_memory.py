import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from PIL import Image

from recombo.core.params import settings_from
from recombo.data.kinds import KINDS
from recombo.data.readers.in_memory import dataset_of, saved_settings
from recombo.data.readers.load import load_dataset
from recombo.data.readers.new_inputs import convert_inputs
from recombo.serving.export import write_imagined
from support import label_names, refused

Y = pd.DataFrame({"shape": list("aabb"), "color": [1, 2, 1, 2]}, [9, 8, 7, 6])
LABELS = [("a", "1"), ("a", "2"), ("b", "1"), ("b", "2")]
VALUES = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
FRAME = pd.DataFrame(VALUES, columns=["p", "=q", "r"])
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
TEXTS = ["good food", "bad food", "see a.png", "slow"]


def files(folder):
    for row, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(folder / f"{row}.png")
    return sorted(folder.glob("*.png"))


def csv(folder):
    FRAME.to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


FORMS = {
    "frame": ("table", lambda _: FRAME),
    "far from zero": ("table", lambda _: FRAME.astype(float) + 1.7e9),
    "array": ("table", lambda _: VALUES),
    "lists": ("table", lambda _: VALUES.tolist()),
    "sparse": ("table", lambda _: scipy.sparse.coo_array(VALUES)),
    "anndata": ("table", lambda _: anndata.AnnData(scipy.sparse.csr_matrix(VALUES))),
    "path": ("table", csv),
    "pixels": ("image", lambda _: PIXELS),
    "pictures": ("image", lambda _: list(map(Image.fromarray, PIXELS))),
    "picture column": ("image", lambda _: pd.DataFrame({"a": list(map(Image.fromarray, PIXELS))})),
    "paths": ("image", files),
    "folder": ("image", lambda folder: files(folder)[0].parent),
    "file column": ("image", lambda folder: pd.DataFrame({"a": files(folder), "width": 8})),
    "texts": ("document", lambda _: TEXTS),
    "text column": ("document", lambda _: pd.DataFrame({"review": TEXTS})),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_in_memory_trains_predicts_and_is_saved_alike(tmp_path, form):
    kind, make = FORMS[form]
    X, groups = make(tmp_path), [5, 5, 6, 6]
    before = set(tmp_path.iterdir())
    samples = dataset_of(X, Y, groups).samples
    assert set(tmp_path.iterdir()) == before
    assert samples.schema.input.kind == kind and label_names(samples) == LABELS
    if kind == "table":
        np.testing.assert_allclose(
            samples.inputs - samples.inputs[0], VALUES - VALUES[0], atol=1e-4
        )
    elif kind == "image":
        np.testing.assert_equal(samples.inputs, PIXELS.transpose(0, 3, 1, 2))
    settings = settings_from(saved_settings(X, Y, groups, tmp_path / "study"))
    saved = load_dataset(settings.data, None, tmp_path / "study").samples
    assert label_names(saved) == LABELS and saved.sources[:, 0].tolist() == ["5", "5", "6", "6"]
    for own in (samples, saved):
        np.testing.assert_equal(own.inputs, samples.inputs)
        np.testing.assert_equal(convert_inputs(X, own.schema.input).stored, samples.inputs)


def test_labels_come_in_any_form():
    both = FRAME.join(Y.reset_index(drop=True)).assign(who=[1, 1, 2, 2])
    cells = anndata.AnnData(VALUES, both.set_axis(list("wxyz")))
    for X, y, groups in (
        (VALUES, Y.to_numpy(), None),
        (VALUES, LABELS, None),
        (VALUES, Y.to_dict("list"), None),
        (both, ["shape", "color"], "who"),
        (both, Y, both.who),
        (cells, ["shape", "color"], "who"),
    ):
        samples = dataset_of(X, y, groups).samples
        assert label_names(samples) == LABELS
        np.testing.assert_equal(samples.inputs, VALUES)
    assert dataset_of(VALUES, list("wxyz")).samples.schema.factors == {"y": tuple("wxyz")}
    assert dataset_of(VALUES, np.ones(4)).samples.schema.factors == {"y": ("1",)}
    months = pd.Series(pd.PeriodIndex(["2024-01", None, "2024-02", "2024-01"], freq="M"))
    assert dataset_of(VALUES, months).samples.schema.factors == {"y": ("2024-01", "2024-02")}
    assert dataset_of(both, "shape").samples.schema.factors == {"shape": ("a", "b")}
    with refused("X has 4 rows, and y has 3"):
        dataset_of(VALUES, [1, 2, 3])
    with refused("no column shap", "shape"):
        dataset_of(both, ["shap", "color"])
    with refused("NoneType"):
        dataset_of(VALUES, None)


def rendered(X):
    samples = dataset_of(X, Y).samples
    spec = samples.schema.input
    return KINDS[spec.kind].rendered(samples.inputs, spec), samples


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".h5ad", ".npz"])
def test_imagined_rows_are_read_back_with_their_levels(tmp_path, suffix):
    X = pd.DataFrame({"time": 1.7e9 + np.arange(4), "p": VALUES[:, 0]})
    X = X if suffix == ".h5ad" else X.assign(vector=list(np.tile(VALUES, 400)))
    frame, samples = rendered(X)
    assert list(frame) == list(X) and frame.time.tolist() == X.time.tolist()
    write_imagined(frame, {"shape": "a", "color": "2"}, path := tmp_path / f"rows{suffix}")
    np.testing.assert_allclose(
        convert_inputs(path, samples.schema.input).stored, samples.inputs, 1e-6
    )
    assert label_names(dataset_of(path, ["shape", "color"]).samples) == [("a", "2")] * 4
    if suffix == ".h5ad":
        assert list(anndata.read_h5ad(path).var_names) == ["time", "p"]


def test_imagined_pictures_make_a_contact_sheet(tmp_path):
    pictures, _ = rendered(PIXELS)
    np.testing.assert_equal(pictures, PIXELS)
    write_imagined(pictures, {}, tmp_path / "sheet.png")
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    np.testing.assert_equal(sheet[104:200:12, 4:100:12], PIXELS[2])
    bands = np.arange(40.0)[None, :, None].repeat(32, 2)
    write_imagined(bands, {}, tmp_path / "sound.png")
    assert np.asarray(Image.open(tmp_path / "sound.png"))[[4, -5], 4, 0].tolist() == [255, 0]
    with refused("sheet.csv", ".png, .npy, .npz"):
        write_imagined(pictures, {}, tmp_path / "sheet.csv")
    with refused("cannot be turned back"):
        rendered(TEXTS)
