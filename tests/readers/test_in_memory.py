import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from PIL import Image

from recombo.core.params import settings_from
from recombo.data.kinds import KINDS
from recombo.data.loading.files import convert_inputs, load_dataset
from recombo.data.loading.in_memory import dataset_from_memory, save_data_to_study
from recombo.data.writers import write_imagined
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
    samples = dataset_from_memory(X, Y, groups).samples
    assert set(tmp_path.iterdir()) == before
    assert samples.schema.input.kind == kind and label_names(samples) == LABELS
    if kind == "table":
        np.testing.assert_allclose(
            samples.inputs - samples.inputs[0], VALUES - VALUES[0], atol=1e-4
        )
    elif kind == "image":
        np.testing.assert_equal(samples.inputs, PIXELS.transpose(0, 3, 1, 2))
    settings = settings_from(
        save_data_to_study(X, Y, groups, tmp_path / "study", settings_from({}).data)
    )
    saved = load_dataset(settings.data, None, tmp_path / "study").samples
    assert label_names(saved) == LABELS and saved.sources[:, 0].tolist() == ["5", "5", "6", "6"]
    for rows in (samples, saved):
        np.testing.assert_equal(rows.inputs, samples.inputs)
        np.testing.assert_equal(convert_inputs(X, rows.schema.input).stored, samples.inputs)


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
        samples = dataset_from_memory(X, y, groups).samples
        assert label_names(samples) == LABELS
        np.testing.assert_equal(samples.inputs, VALUES)
    assert dataset_from_memory(VALUES, list("wxyz")).samples.schema.factors == {"y": tuple("wxyz")}
    assert dataset_from_memory(VALUES, np.ones(4)).samples.schema.factors == {"y": ("1",)}
    months = pd.Series(pd.PeriodIndex(["2024-01", None, "2024-02", "2024-01"], freq="M"))
    assert dataset_from_memory(VALUES, months).samples.schema.factors == {
        "y": ("2024-01", "2024-02")
    }
    assert dataset_from_memory(both, "shape").samples.schema.factors == {"shape": ("a", "b")}
    with refused("X has 4 rows, and y has 3"):
        dataset_from_memory(VALUES, [1, 2, 3])
    with refused("no column shap", "shape"):
        dataset_from_memory(both, ["shap", "color"])
    with refused("NoneType"):
        dataset_from_memory(VALUES, None)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("who", ["1_a", "1_b", "2_a", "2_b"]),
        (r"who:^\d", list("1122")),
        (list("ppqq"), list("ppqq")),
    ],
)
def test_groups_are_the_same_in_memory_and_when_saved(tmp_path, groups, expected):
    X = FRAME.assign(who=["1_a", "1_b", "2_a", "2_b"])
    settings = settings_from(save_data_to_study(X, Y, groups, tmp_path, settings_from({}).data))
    for dataset in (dataset_from_memory(X, Y, groups), load_dataset(settings.data, None, tmp_path)):
        assert dataset.samples.sources[:, 0].tolist() == expected
        np.testing.assert_equal(dataset.samples.inputs, VALUES)
    with refused("Neither y nor X has a column whom", "who?"):
        dataset_from_memory(X, Y, "whom")


def test_a_group_is_never_confused_with_the_ids_or_an_unnamed_label(tmp_path):
    cells = anndata.AnnData(VALUES, pd.DataFrame({"id": list("ppqq")}, list("wxyz")))
    settings = settings_from(save_data_to_study(cells, Y, "id", tmp_path, settings_from({}).data))
    assert load_dataset(settings.data, None, tmp_path).samples.sources[:, 0].tolist() == [*"ppqq"]
    with refused("y is also a factor"):
        dataset_from_memory(FRAME.assign(y=[1, 1, 2, 2]), [0, 1, 0, 1], "y")


def rendered(X):
    samples = dataset_from_memory(X, Y).samples
    spec = samples.schema.input
    return KINDS[spec.kind].to_user_format(samples.inputs, spec), samples


def test_imagined_pictures_make_a_contact_sheet(tmp_path):
    pictures, samples = rendered(PIXELS)
    spec = samples.schema.input
    np.testing.assert_equal(pictures, PIXELS)
    write_imagined(pictures, pd.DataFrame(), tmp_path / "sheet.png", spec)
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    np.testing.assert_equal(sheet[104:200:12, 4:100:12], PIXELS[2])
    bands = np.arange(40.0)[None, :, None].repeat(32, 2)
    write_imagined(bands, pd.DataFrame(), tmp_path / "sound.png", spec)
    assert np.asarray(Image.open(tmp_path / "sound.png"))[[4, -5], 4, 0].tolist() == [255, 0]
    with refused("sheet.csv", ".png, .npy, .npz"):
        write_imagined(pictures, pd.DataFrame(), tmp_path / "sheet.csv", spec)
    with refused("cannot be turned back"):
        rendered(TEXTS)
