import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from recombo.data.loading.files import convert_inputs
from recombo.data.loading.in_memory import dataset_from_memory
from recombo.data.schema import InputSpec
from support import loaded, refused, write_images, write_recordings

ROWS = pd.DataFrame({"p": [1.5, 2, 3], "q": [4, np.nan, 6]}, [7, 7, "z"])
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
TEXTS = ["Good food", "很好吃", "bad service"]


def spec_of(inputs):
    return dataset_from_memory(inputs, [0, 1, 0]).samples.schema.input


def test_a_frame_keeps_its_index_its_ids_and_its_empty_rows(tmp_path):
    found = convert_inputs(ROWS.assign(id=["007", "NA", "007"]), spec_of(ROWS))
    assert list(found.index) == [7, 7, "z"] and found.ids == ["007", "NA", "007"]
    (tmp_path / "new.csv").write_text("q,p\n1,2\n,\n\n3,4\n,\n")
    found = convert_inputs(tmp_path / "new.csv", spec_of(ROWS))
    assert found.ids == ["row-1", "row-2", "row-3", "row-4"]
    np.testing.assert_equal(found.stored[:, 0], [2, np.nan, 4, np.nan])


@pytest.mark.parametrize("one", [ROWS.iloc[0], {"p": 1.5, "q": 4}, [1.5, 4], np.array([1.5, 4])])
def test_one_row_needs_no_batch_axis(one):
    assert convert_inputs(one, spec_of(ROWS)).stored.tolist() == [[1.5, 4]]


def test_only_the_shape_of_a_training_row_is_one_row():
    series = np.random.default_rng(0).normal(size=(3, 5, 2))
    assert len(convert_inputs(series[0], spec_of(series)).ids) == 1
    with refused("(5, 2)", "10 features"):
        convert_inputs(series[0], spec_of(series.reshape(3, 10)))


@pytest.mark.parametrize("stack", [PIXELS, PIXELS[..., 0], PIXELS.transpose(0, 3, 1, 2)])
def test_one_image_needs_no_batch_axis_and_another_scale_is_refused(stack):
    trained = dataset_from_memory(stack, [0, 1, 0]).samples
    for one in (stack[0], stack[0].astype(float), stack[:1], [stack[0]]):
        np.testing.assert_equal(
            convert_inputs(one, trained.schema.input).stored, trained.inputs[:1]
        )
    np.testing.assert_equal(convert_inputs(stack, spec_of(stack / 255)).stored, trained.inputs)
    for other in (stack * 257.0, stack / 255):
        with refused("takes 0 to 255"):
            convert_inputs(other, trained.schema.input)


def test_pictures_of_different_sizes_are_given_as_pil_images():
    arrays = [PIXELS[0], np.full((20, 30), 9, np.uint8)]
    with refused("one shape", "PIL images"):
        convert_inputs(arrays, spec_of(PIXELS))
    stored = convert_inputs(list(map(Image.fromarray, arrays)), spec_of(PIXELS)).stored
    assert (stored[0] == PIXELS[0].transpose(2, 0, 1)).all() and (stored[1] == 9).all()


@pytest.mark.parametrize("name", ["", "a" * 5000], ids=len)
def test_a_text_that_is_no_path_is_refused_by_a_table_model(name):
    with refused():
        convert_inputs(name, spec_of(ROWS))


def test_the_training_datas_decimal_mark_settles_a_doubt(tmp_path):
    (tmp_path / "t.tsv").write_text("shape\tcolor\tx\na\tx\t10.234\nb\ty\t2,5\n")
    spec = loaded(tmp_path / "t.tsv").samples.schema.input
    (tmp_path / "same.tsv").write_text("id\tx\n1\t10.234\n")
    (tmp_path / "other.csv").write_text("id,x\n1,10.234\n")
    assert convert_inputs(tmp_path / "same.tsv", spec).stored[0] == 10234
    assert convert_inputs(tmp_path / "other.csv", spec).stored[0] == pytest.approx(10.234)


def test_a_spec_without_a_range_converts_deep_files_at_full_scale():
    deep = Image.fromarray(np.full((4, 4), 0x1234, np.uint16))
    floats = Image.fromarray(np.full((4, 4), 0.2, np.float32))
    stored = convert_inputs([deep, floats], InputSpec("image", (1, 4, 4))).stored
    assert stored[:, 0, 0, 0].tolist() == [0x12, 51]


def test_texts_convert_alike_in_any_form(tmp_path):
    frame = pd.DataFrame({"shape": list("aba"), "color": list("xyx"), "Review": TEXTS})
    frame.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "t.txt").write_text("\n".join(TEXTS), encoding="utf-16")
    dataset = loaded(tmp_path / "t.csv", text="review")
    spec, inputs = dataset.samples.schema.input, dataset.samples.inputs
    assert spec.kind == "document" and [load() for load in dataset.originals] == TEXTS
    assert np.linalg.norm(inputs, axis=1) == pytest.approx(1)
    for given in (TEXTS, frame, frame.Review, np.array(TEXTS), *map(str, tmp_path.glob("t.*"))):
        np.testing.assert_equal(convert_inputs(given, spec).stored, inputs)
    near = convert_inputs("好吃", spec).stored[0] @ inputs.T
    assert near.argmax() == 1 and near[1] > 0.2


@pytest.mark.parametrize("write", [write_images, write_recordings])
def test_an_original_is_decoded_without_its_file(tmp_path, write):
    settings = write(tmp_path / "d", takes=1)
    dataset = loaded(
        tmp_path / "d", settings["data.factors"], pattern=settings["data.pattern"], image_size=4
    )
    new = convert_inputs(tmp_path / "d", dataset.samples.schema.input)
    sent = [pickle.dumps(source.originals[3]) for source in (dataset, new)]
    shutil.rmtree(tmp_path / "d")
    for original in (pickle.loads(content)() for content in sent):
        if write is write_images:
            assert (original.mode, original.size) == ("RGB", (12, 12))
        else:
            assert (original[0].dtype, original[0].shape, original[1]) == (
                np.float32,
                (2400,),
                8000,
            )


@pytest.mark.parametrize(
    "naming",
    [
        str,
        lambda path: path,
        lambda path: str(path.parent),
        lambda path: np.array(str(path)),
        lambda path: np.array([str(path)]),
        lambda path: [str(path)],
        lambda path: {"file_name": [str(path)]},
        lambda path: pd.Series([path]),
        lambda path: pd.DataFrame({"id": [1], "photo": [str(path)]}),
        lambda path: [
            {"image": {"bytes": None, "path": str(path)}},
            {"image": {"bytes": b"", "path": str(path)}},
        ],
    ],
)
def test_no_path_is_opened_when_that_is_forbidden(tmp_path, naming):
    Image.fromarray(PIXELS[0]).save(tmp_path / "a.png")
    spec = spec_of(PIXELS)
    np.testing.assert_equal(
        convert_inputs(naming(tmp_path / "a.png"), spec).stored[0], PIXELS[0].transpose(2, 0, 1)
    )
    # The refusal does not tell whether a file exists.
    for name in ("a.png", "absent.png"):
        with refused("serving.read_paths"):
            convert_inputs(naming(tmp_path / name), spec, reads_paths=False)
    assert len(convert_inputs((tmp_path / "a.png").read_bytes(), spec, reads_paths=False).ids) == 1


def test_a_path_is_only_text_to_a_text_model_that_may_open_none(tmp_path):
    (tmp_path / "t.txt").write_text("private")
    found = convert_inputs(str(tmp_path / "t.txt"), spec_of(TEXTS), reads_paths=False)
    assert found.originals[0]() == str(tmp_path / "t.txt")


@pytest.mark.parametrize("inputs", [ROWS, PIXELS, TEXTS])
@pytest.mark.parametrize(
    "given",
    [
        None,
        5,
        object(),
        [],
        {},
        [[1, 2], [3]],
        [object()],
        np.zeros((0, 2)),
        np.ones((2, 2), complex),
        pd.DataFrame(),
        {"a": [1], "b": [1, 2]},
        [{"a": {"b": 1}, "c": 2}],
    ],
)
def test_a_wrong_type_is_refused(inputs, given):
    with refused():
        convert_inputs(given, spec_of(inputs))
