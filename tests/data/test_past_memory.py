"""Large data takes other paths than small data, and must arrive at the same rows."""

import io
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from recombo.data import lazy
from recombo.data.loading.files import convert_inputs
from recombo.data.readers import table as tables
from recombo.training.batches import BatchStream
from support import (
    additive_samples,
    as_shards,
    loaded,
    refused,
    samples_of,
    write_images,
    write_table,
)

LABELS = {"shape": np.arange(48) % 4, "color": np.arange(48) // 4 % 3}
PIXELS = np.random.default_rng(0).integers(0, 256, (48, 6, 6), np.uint8)


def npz(folder):
    np.savez_compressed(folder / "x.npz", x=PIXELS, **LABELS)
    return {"path": folder / "x.npz"}


def npy(folder):
    np.save(folder / "x.npy", PIXELS.reshape(48, -1) / 7)
    pd.DataFrame(LABELS).to_csv(folder / "labels.csv", index=False)
    return {"path": folder / "x.npy", "labels": str(folder / "labels.csv")}


def hdf5(folder):
    with h5py.File(folder / "x.h5", "w") as file:
        file.update({"images": PIXELS[..., None].repeat(3, 3), **LABELS})
    return {"path": folder / "x.h5"}


def table(folder):
    frame = write_table(folder / "rows.csv").assign(count=range(320), vector=[[1.5, 2]] * 320)
    frame.loc[300, "x3"] = None
    frame.to_parquet(folder / "rows.parquet")
    return {"path": folder / "rows.parquet"}


def csv(folder):
    pd.read_parquet(table(folder)["path"]).drop(columns="vector").to_csv(folder / "rows.csv")
    return {"path": folder / "rows.csv"}


def json_lines(folder):
    frame = pd.read_parquet(table(folder)["path"])
    frame.to_json(folder / "rows.jsonl", orient="records", lines=True)
    return {"path": folder / "rows.jsonl"}


def embedded(folder):
    files = []
    for pixels in PIXELS:
        Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
        files.append({"bytes": stream.getvalue(), "path": None})
    pd.DataFrame({"image": files, **LABELS}).to_parquet(folder / "images.parquet")
    return {"path": folder / "images.parquet"}


def files(folder):
    write_images(folder / "images")
    return {"path": folder / "images", "pattern": "{shape}_{color}_{take}.png"}


@pytest.fixture
def shrink(monkeypatch):
    def apply():
        monkeypatch.setattr(lazy, "SPILL_BYTES", 1000)
        monkeypatch.setattr(lazy, "_BLOCK_VALUES", 200)
        monkeypatch.setattr(tables, "BATCH_CELLS", 150)
        monkeypatch.setattr(tables, "MAX_CACHED_BYTES", 1000)

    return apply


@pytest.mark.parametrize("write", [npz, npy, hdf5, table, csv, json_lines, embedded, files])
def test_data_that_stays_on_disk_converts_as_it_does_in_memory(tmp_path, shrink, write):
    given = write(tmp_path)
    small = loaded(**given).samples
    shrink()
    large = loaded(**given).samples
    assert isinstance(large.inputs, lazy.LazyRows) and large.schema == small.schema
    np.testing.assert_equal(vars(large.subsample(1000)), vars(small))
    np.testing.assert_equal(
        np.asarray(convert_inputs(given["path"], small.schema.input).stored), small.inputs
    )


def test_a_bad_cell_of_a_large_table_is_named_by_its_own_row(tmp_path, shrink):
    frame = write_table(tmp_path / "rows.csv")
    frame.loc[250, "x3"] = np.inf
    frame.to_parquet(tmp_path / "rows.parquet")
    shrink()
    with refused("row 251", "x3"):
        loaded(tmp_path / "rows.parquet")


def test_a_stream_holds_a_window_and_visits_nearly_every_row_once_an_epoch(tmp_path):
    rows = 16 * 4096
    labels = additive_samples(rows_each=4096).labels
    shards = as_shards(
        tmp_path / "x.parquet", samples_of(labels, np.arange(rows)[:, None], (4, 4)), 8
    )
    stream, visits = BatchStream(shards, "labels", 0, 128), np.zeros(rows, int)
    tracemalloc.start()
    for step in range(rows // 128):
        batch = stream.batch(step, slice(None))
        np.testing.assert_equal(batch.targets, labels[batch.inputs[:, 0].astype(int)])
        visits[batch.inputs[:, 0].astype(int)] += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shards.window_count > 1 and peak < 8 << 20
    assert (visits > 0).mean() > 0.85 and visits.max() <= 2
    assert set(stream.label_counts().values()) == {4096}
    np.testing.assert_equal(
        np.concatenate([shard.read() for shard in shards.input_shards()])[:, 0], np.arange(rows)
    )
