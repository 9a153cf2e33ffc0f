import io
import zipfile

import h5py
import numpy as np
import pytest

from support import label_names, loaded, refused

FEATURES = np.arange(12.0).reshape(4, 3) - 5
SHAPES, COLORS = np.array(["a", "a", "b", "b"]), np.array([0, 1, 0, 1])


class Trap:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_every_array_format_reads_the_same(tmp_path):
    np.savez(tmp_path / "all.npz", x=FEATURES, shape=SHAPES, color=COLORS)
    np.save(tmp_path / "x.npy", FEATURES)
    (tmp_path / "labels.csv").write_text("shape,color\na,0\na,1\nb,0\nb,1\n")
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.update({"x": FEATURES, "labels/shape": SHAPES.astype("S"), "labels/color": COLORS})
    for dataset in (
        loaded(tmp_path / "all.npz"),
        loaded(tmp_path / "all.h5"),
        loaded(tmp_path / "x.npy", labels=str(tmp_path / "labels.csv")),
    ):
        assert label_names(dataset.samples) == [("a", "0"), ("a", "1"), ("b", "0"), ("b", "1")]
        np.testing.assert_array_equal(dataset.samples.inputs, FEATURES)
    with refused("4 rows", "--labels"):
        loaded(tmp_path / "x.npy")


def test_dsprites_opens_without_its_pickle(tmp_path):
    classes = np.zeros((4, 6), int)
    classes[:, 1], classes[:, 4] = [0, 0, 2, 2], [5, 31, 5, 31]
    np.savez(
        tmp_path / "sprites.npz",
        imgs=np.ones((4, 64, 64), np.uint8),
        latents_classes=classes,
        latents_values=classes / 2,
        metadata=np.array(Trap(tmp_path / "sprung")),
    )
    samples = loaded(tmp_path / "sprites.npz", "shape,posX").samples
    assert samples.schema.factors == {"shape": ("0", "2"), "posX": ("5", "31")}
    assert samples.inputs.shape == (4, 1, 32, 32) and (samples.inputs == 255).all()
    assert not (tmp_path / "sprung").exists()


def test_shapes3d_names_its_label_columns(tmp_path):
    labels = np.zeros((4, 6))
    labels[:, 2], labels[:, 4] = [0.1, 0.1 * 3, 0.1, 0.1 * 3], [0, 0, 3, 3]
    with h5py.File(tmp_path / "3dshapes.h5", "w") as file:
        file.update(images=np.tile(np.uint8([200, 100, 0]), (4, 64, 64, 1)), labels=labels)
    samples = loaded(tmp_path / "3dshapes.h5", "object_hue,shape", image_size=16).samples
    assert samples.schema.factors == {"object_hue": ("0.1", "0.3"), "shape": ("0", "3")}
    assert samples.inputs.shape == (4, 3, 16, 16)
    assert samples.inputs[0, :, 8, 8].tolist() == [200, 100, 0]


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_pickles_are_refused(tmp_path, name):
    objects = np.array([Trap(tmp_path / "sprung")])
    np.save(tmp_path / "x.npy", objects)
    np.savez(tmp_path / "x.npz", x=FEATURES, shape=objects)
    with refused("pickled"):
        loaded(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


def test_a_huge_array_is_refused_from_its_header(tmp_path):
    header = io.BytesIO()
    described = {"descr": "<f4", "fortran_order": False, "shape": (1 << 45, 1024)}
    np.lib.format.write_array_header_1_0(header, described)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with refused("134217728.0 GiB", "TMPDIR"):
        loaded(tmp_path / "huge.npz")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.h5"])
def test_a_damaged_array_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"no array in here")
    with refused(name, "not a readable array file"):
        loaded(tmp_path / name)


def saved(folder, inputs):
    np.savez(folder / "t.npz", x=inputs, shape=SHAPES, color=COLORS)
    return loaded(folder / "t.npz").samples


def test_a_pixel_just_past_white_changes_no_other(tmp_path):
    pixels = np.random.default_rng(0).random((4, 8, 8), np.float32)
    pixels[0, 0, :3] = 1.02
    np.testing.assert_equal(saved(tmp_path, pixels).inputs[:, 0], (255 * pixels.clip(0, 1)).round())


@pytest.mark.parametrize("shape", [(200, 3), (128, 9), (12, 100)])
def test_series_of_measurements_are_no_images(tmp_path, shape):
    series = np.random.default_rng(0).random((4, *shape), np.float32)
    np.testing.assert_equal(saved(tmp_path, series).inputs, series.reshape(4, -1))


def test_a_feature_far_from_zero_keeps_its_digits(tmp_path):
    inputs = saved(tmp_path, FEATURES + np.array([1.7e9, 0, 2020])).inputs
    np.testing.assert_equal(inputs[:, 0] - inputs[0, 0], [0, 3, 6, 9])
    np.testing.assert_equal(inputs[:, 1:], FEATURES[:, 1:] + np.array([0, 2020]))
