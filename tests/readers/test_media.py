import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

from recombo.core.params import settings_from
from recombo.data.kinds import KINDS
from recombo.data.loading.files import convert_inputs
from recombo.data.study import Study
from recombo_stages.graph import data_dependencies
from support import chord, label_names, loaded, refused, write_images

PATTERN = "{shape}_{color}.png"
PIXELS = np.zeros((8, 12, 3), np.uint8)
PIXELS[:4, :6] = 200


@pytest.fixture
def folder(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a_x.png")
    Image.fromarray(PIXELS[::-1]).save(tmp_path / "b_y.png")
    return tmp_path


def test_an_image_reads_the_same_however_it_was_saved(folder):
    image, turned = Image.fromarray(PIXELS), Image.Exif()
    turned[0x0112] = 6
    image.convert("L").save(folder / "c_grey.png")
    image.convert("RGBA").save(folder / "c_rgba.PNG")
    image.quantize().save(folder / "c_palette.gif")
    image.rotate(90, expand=True).save(folder / "c_exif.png", exif=turned)
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(folder / "c_deep.png")
    image.resize((120, 80), Image.Resampling.NEAREST).save(folder / "d_large.bmp")
    for clutter in (".DS_Store", "._a_x.png", "Thumbs.db"):
        (folder / clutter).write_bytes(b"\0")
    dataset = loaded(folder, pattern=PATTERN)
    by_label = dict(zip(label_names(dataset.samples), dataset.samples.inputs, strict=True))
    for color in ("grey", "rgba", "palette", "exif", "deep"):
        np.testing.assert_array_equal(by_label["c", color], PIXELS[None, ..., 0])
    assert np.abs(by_label["d", "large"] - PIXELS[..., 0].astype(float)).mean() < 8
    assert not dataset.notes


def test_a_manifest_and_hugging_face_parquet_match_the_pattern(folder, tmp_path_factory):
    expected = loaded(folder, pattern=PATTERN).samples
    (folder / "metadata.csv").write_text("File_Name;shape;color\na_x.png;a;x\n b_y.png ;b;y\n")
    files = [{"bytes": (folder / n).read_bytes(), "path": n} for n in ("a_x.png", "b_y.png")]
    features = {"info": {"features": {"shape": {"names": ["b", "a"], "_type": "ClassLabel"}}}}
    columns = {"image": files, "shape": [1, 0], "color": ["x", "y"]}
    shard = tmp_path_factory.mktemp("hub") / "train-00000.parquet"
    pq.write_table(pa.table(columns, metadata={"huggingface": json.dumps(features)}), shard)
    for path in (folder, folder / "metadata.csv", shard, shard.parent):
        samples = loaded(path).samples
        assert label_names(samples) == [("a", "x"), ("b", "y")]
        np.testing.assert_array_equal(samples.inputs, expected.inputs)


def test_the_manifests_of_a_train_and_a_test_folder_are_joined(folder):
    for split, row in (("train", "../a_x.png,a,x"), ("test", "../b_y.png,b,y")):
        (folder / split).mkdir()
        (folder / split / "metadata.csv").write_text(f"file_name,shape,color\n{row}\n")
    assert sorted(loaded(folder).samples.ids) == ["a_x.png", "b_y.png"]


def test_a_pattern_reads_folder_names(folder):
    for shape, color in (("a", "x"), ("b", "y")):
        (folder / shape).mkdir()
        (folder / f"{shape}_{color}.png").rename(folder / shape / f"{color}-1.png")
    samples = loaded(folder, pattern="{shape}/{color}-*.png").samples
    assert label_names(samples) == [("a", "x"), ("b", "y")]


def png_header(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("c_z.png", b"not a picture", "not a readable image"),
        ("c_z.png", png_header(13_000), "150,000,000 pixels"),
        ("c_z.png", png_header(60_000), "150,000,000 pixels"),
        ("c_light_blue.png", b"", "('c', 'light_blue') and as ('c_light', 'blue')"),
    ],
)
def test_a_bad_file_is_named(folder, name, content, words):
    (folder / name).write_bytes(content)
    with refused(name, words):
        loaded(folder, pattern=PATTERN)


def test_a_manifest_row_without_its_file_is_named(folder):
    (folder / "metadata.csv").write_text("file_name,shape,color\na_x.png,a,x\ngone.png,b,y\n")
    with refused("line 3", "gone.png"):
        loaded(folder)


def test_a_recording_reads_the_same_however_it_was_saved(tmp_path):
    def melody(rate, pitches=(400, 1800)):
        return np.concatenate([chord([pitch], rate) for pitch in pitches])

    soundfile.write(tmp_path / "a_plain.wav", melody(8000), 8000)
    soundfile.write(tmp_path / "b_stereo.flac", np.stack([melody(44_100)] * 2, 1), 44_100)
    soundfile.write(tmp_path / "c_padded.wav", np.pad(melody(16_000), 8000), 16_000, "FLOAT")
    soundfile.write(tmp_path / "d_other.wav", melody(8000, (1800, 400)), 8000)
    plain, stereo, padded, other = loaded(tmp_path, pattern="{shape}_{color}.wav").samples.inputs
    assert plain.shape == (40, 32)
    for same in (stereo, padded):
        assert (same.argmax(0) == plain.argmax(0)).mean() > 0.9
        assert np.median(np.abs(same.max(0) - plain.max(0))) < 0.05
    assert (other.argmax(0) == plain.argmax(0)).mean() < 0.1


def test_silence_is_finite_and_an_empty_recording_is_named(tmp_path):
    soundfile.write(tmp_path / "a_x.wav", np.zeros(800), 8000)
    soundfile.write(tmp_path / "b_y.wav", [0.5], 8000)
    assert np.isfinite(loaded(tmp_path, pattern="{shape}_{color}.wav").samples.inputs).all()
    soundfile.write(tmp_path / "c_z.wav", [], 8000)
    with refused("c_z.wav", "no sound"):
        loaded(tmp_path, pattern="{shape}_{color}.wav")


def test_a_stray_file_is_left_out_with_a_note(folder):
    for name in ("cover.png", "c_z.wav"):
        (folder / name).touch()
    dataset = loaded(folder, pattern=PATTERN)
    assert list(dataset.samples.ids) == ["a_x.png", "b_y.png"] and "Left out 2" in dataset.notes[0]
    with refused("does not match"):
        loaded(folder, pattern="{shape}-{color}.png")


RAMP = np.linspace(0, 1, 512).reshape(2, 16, 16)


def saved(folder, pictures):
    for name, pixels in zip(("a_x.tif", "b_y.tif"), pictures, strict=True):
        Image.fromarray(pixels).save(folder / name)
    return loaded(folder, pattern="{shape}_{color}.tif")


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("u2", 100, 700),
        ("u2", 30_000, 30_600),
        ("i4", -1000, 3_000_000),
        ("f4", 100, 1000),
        ("f4", 0, 1e-3),
    ],
)
def test_a_deep_set_keeps_its_contrast_and_a_hot_pixel_is_refused(tmp_path, dtype, low, high):
    pictures, expected = (low + (high - low) * RAMP).astype(dtype), 255 * RAMP
    hot = pictures.copy()
    hot[0, 8, 8] = high + 10 * (high - low)
    with refused("nearly blank", "extreme pixels"):
        saved(tmp_path, hot)
    dataset = saved(tmp_path, pictures)
    spec = dataset.samples.schema.input
    assert np.abs(dataset.samples.inputs[:, 0] - expected).max() < 2
    assert f"Black to white is {low:g} to" in KINDS["image"].describe(spec)
    for alone in (tmp_path / "b_y.tif", pictures[1]):
        found = convert_inputs(alone, spec)
        np.testing.assert_equal(found.stored, dataset.samples.inputs[1:])
        np.testing.assert_equal(np.asarray(found.originals[0]())[..., 0], found.stored[0, 0])


def test_white_shapes_on_a_transparent_ground_are_refused(tmp_path):
    shapes = np.full((2, 16, 16, 4), 255, np.uint8)
    shapes[..., 3] = 255 * (np.abs(RAMP - 0.5) > 0.25)
    with refused("a_x.tif", "white on a transparent ground"):
        saved(tmp_path, shapes)
    shapes[..., :3] = 0
    np.testing.assert_equal(saved(tmp_path, shapes).samples.inputs[:, 0], 255 - shapes[..., 3])


def test_what_a_conversion_loses_is_named(tmp_path):
    pages = [Image.fromarray(np.full((64, 64), shade, np.uint8)) for shade in (9, 99, 199)]
    pages[0].save(tmp_path / "a_x.tif", save_all=True, append_images=pages[1:])
    pages[0].save(tmp_path / "b_y.tif")
    notes = " ".join(loaded(tmp_path, pattern="{shape}_{color}.tif").notes)
    assert "first page or frame is read of 1 file(s)" in notes and "nearly blank" in notes


def test_the_lowest_rate_applies_to_all_unless_it_is_too_low(tmp_path):
    for take in range(12):
        rate = 16_000 if take else 1000
        soundfile.write(tmp_path / f"{take % 2}_{take}.wav", chord([100 + take], rate), rate)
    with refused("0_0.wav", "1,000 Hz"):
        loaded(tmp_path, pattern="{shape}_{color}.wav")
    soundfile.write(tmp_path / "0_0.wav", chord([100], 8000), 8000)
    dataset = loaded(tmp_path, pattern="{shape}_{color}.wav")
    assert dataset.samples.schema.input.options["sample_rate"] == 8000
    assert "0_0.wav" in dataset.notes[0]


def test_a_listed_file_is_a_dependency_wherever_it_lies(tmp_path):
    write_images(tmp_path / "images", takes=1)
    (tmp_path / "set").mkdir()
    (tmp_path / "set/linked").symlink_to(tmp_path / "images")
    (tmp_path / "lone.png").write_bytes((tmp_path / "images/0_r_0.png").read_bytes())
    names = ["lone.png", *(f"images/{path.name}" for path in (tmp_path / "images").iterdir())]
    (tmp_path / "${seed}.csv").write_text("a,b,photo\n" + "".join(f"a,b,{n}\n" for n in names))

    def dependencies(path, **more):
        settings = settings_from({"data.path": path, "data.factors": "a,b", **more})
        return data_dependencies(Study(tmp_path / "study", settings))

    (tmp_path / "study").mkdir()
    assert dependencies("../${seed}.csv") == [r"../\${seed}.csv", "../lone.png", "../images"]
    assert dependencies("../set") == ["../set", "../set/linked"]
    assert dependencies("../images") == ["../images"]
