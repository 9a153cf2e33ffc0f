import gzip
import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from recombo.data.tasks import MNIST_MD5, load_source
from support import generated, refused


def idx(array):
    shape = np.array(array.shape, ">u4").tobytes()
    return bytes([0, 0, 8, array.ndim]) + shape + array.astype(np.uint8).tobytes()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that a local server offers in place of the MNIST site."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("RECOMBO_MNIST_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("RECOMBO_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_mnist_is_downloaded_once(public_data, mirror, tmp_path):
    for name in MNIST_MD5:
        shutil.copy(public_data / f"mnist/{name}.gz", mirror)
    assert load_source("mnist", tmp_path).images.shape == (70_000, 28, 28)
    shutil.rmtree(mirror)
    assert load_source("mnist", tmp_path).classes[:5].tolist() == [5, 0, 4, 1, 9]


def test_a_wrong_download_is_not_kept(mirror, tmp_path):
    (mirror / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"other bytes"))
    with refused("wrong checksum"):
        load_source("mnist", tmp_path)
    assert not list((tmp_path / "cache/mnist").iterdir())


def test_a_failed_download_says_which_files_go_where(mirror, tmp_path):
    with refused(str(tmp_path / "cache/mnist"), *(f"{name}.gz" for name in MNIST_MD5)):
        load_source("mnist", tmp_path)


def test_any_idx_set_makes_a_task(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (240, 10, 10))
    (tmp_path / "letters-train-images-idx3-ubyte").write_bytes(idx(images))
    labels = gzip.compress(idx(np.arange(240) % 6 + 1))
    (tmp_path / "letters-train-labels-idx1-ubyte.gz").write_bytes(labels)
    schema = generated({"data.source": str(tmp_path), "data.rows": 200}).splits["train"].schema
    assert (schema.factors["first"], schema.input.shape) == (tuple("123456"), (1, 10, 10))
    (tmp_path / "letters-train-images-idx3-ubyte").write_bytes(idx(images)[:-1])
    with refused("letters-train-images", "cut short"):
        load_source(str(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t10k-images-idx3-ubyte", idx(np.zeros((9, 4, 4))), "labels-idx1-ubyte"),
        ("other-train-labels-idx1-ubyte", idx(np.zeros(9)), "other-train-labels"),
        ("train-labels-idx1-ubyte", idx(np.zeros(8)), "8 labels for 9 images"),
        ("train-images-idx3-ubyte", idx(np.zeros((9, 4, 5))), "square"),
        ("train-images-idx3-ubyte", idx(np.zeros(9)), "3 dimension"),
        ("train-images-idx3-ubyte", gzip.compress(idx(np.zeros((9, 4, 4))))[:-9], "IDX file"),
    ],
    ids=["no partner", "two sets", "lengths", "not square", "dimensions", "damaged gzip"],
)
def test_a_faulty_idx_set_is_named(tmp_path, name, content, words):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(np.zeros((9, 4, 4))))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(np.zeros(9)))
    (tmp_path / name).write_bytes(content)
    with refused(str(tmp_path), words):
        load_source(str(tmp_path), tmp_path)


def test_a_download_is_checked_uncompressed_and_is_kept(mirror, tmp_path, monkeypatch):
    files = {
        "train-images-idx3-ubyte": idx(np.ones((9, 4, 4))),
        "train-labels-idx1-ubyte": idx(np.arange(9)),
    }
    checksums = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
    monkeypatch.setattr("recombo.data.tasks.MNIST_MD5", checksums)
    for name, content in files.items():
        (mirror / f"{name}.gz").write_bytes(gzip.compress(content))
    assert load_source("mnist", tmp_path).images.shape == (9, 4, 4)
    shutil.rmtree(mirror)
    assert load_source("mnist", tmp_path).classes.tolist() == list(range(9))
