"""Every layout gives the right labels and values, and predicts as it trains, row for row."""

import gzip
import io
import lzma
import unicodedata
from itertools import product

import anndata
import h5py
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from PIL import Image

from recombo.data.loading.files import convert_inputs
from recombo.data.schema import Schema
from support import label_names, loaded, refused

LABELS = list(product(["box", "étoile"], ["01", "02"])) * 6
VALUES = np.random.default_rng(0).normal(10, 3, (len(LABELS), 3)).round(3)
NAMED = pd.DataFrame(LABELS, columns=["shape", "color"])
FRAME = NAMED.join(pd.DataFrame(VALUES, columns=["p", "q", "r"]))
PIXELS = np.random.default_rng(0).integers(0, 256, (len(LABELS), 8, 8), np.uint8)
FILES = [f"é{row:02}.png" for row in range(len(LABELS))]


def written(name, content, **settings):
    def write(folder):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return {"path": folder / name, **settings}

    return write


def csv(frame=FRAME, **options):
    return frame.to_csv(**{"index": False, **options})


def partitions(folder):
    FRAME.assign(id=range(24)).to_parquet(folder / "d", partition_cols=["color"])
    (folder / "d/_SUCCESS").touch()
    Image.fromarray(PIXELS[0]).save(folder / "d/cover.png")
    return {"path": folder / "d"}


def shards(folder):
    (folder / "d").mkdir()
    FRAME[:10].assign(remark=None).to_parquet(folder / "d/0.parquet")
    FRAME[10:].assign(remark="late").astype({"p": str, "q": "float32"}).to_parquet(
        folder / "d/1.pq"
    )
    return {"path": folder / "d"}


def odd_columns(folder):
    odd = {
        "when": pa.array([1_700_000_000_000_000] * 24, pa.timestamp("ms")),
        "tags": [list(range(row % 5)) for row in range(24)],
        "grid": [[[1, 2], [3, 4]]] * 24,
        "month": pa.array(pd.period_range("2024-01", periods=24, freq="M")),
        "about": [{"a": 1}] * 24,
        "key": [b"\xff\xfe" * 50] * 24,
        "url": ["https://example.org/a.jpg"] * 24,
        "thumbnail": ["small/a.jpg"] * 24,
    }
    pq.write_table(pa.table({**FRAME.to_dict("list"), **odd}), folder / "t.parquet")
    return {"path": folder / "t.parquet"}


def saved_index(folder):
    index = pd.MultiIndex.from_arrays(
        [range(24), range(5, 29), range(7, 31)], names=[None, None, "n"]
    )
    FRAME.set_axis(index).set_index("shape", append=True).to_parquet(folder / "t.parquet")
    return {"path": folder / "t.parquet"}


def second_sheet(folder):
    with pd.ExcelWriter(folder / "t.xlsx") as book:
        FRAME.assign(p=0).to_excel(book, sheet_name="old", index=False)
        mixed = FRAME.astype({"p": object})
        mixed.loc[0, "p"] = str(VALUES[0, 0]).replace(".", ",") + "00"
        mixed.to_excel(book, sheet_name="2024", index=False)
    return {"path": folder / "t.xlsx", "sheet": 2024}


def merged_cells(folder):
    frame = FRAME.assign(id=range(24)).sort_values(["shape", "color"])
    frame.set_index(["shape", "color", "id"]).to_excel(folder / "t.xlsx")
    assert openpyxl.load_workbook(folder / "t.xlsx").active.merged_cells.ranges
    return {"path": folder / "t.xlsx"}


def groups(folder):
    with h5py.File(folder / "t.h5", "w") as file:
        for group, order in (("a", -1), ("test", 1), ("train", -1)):
            file[f"{group}/x"] = VALUES[::order]
            for name in NAMED:
                file[f"{group}/labels/{name}"] = (
                    NAMED[name].str.encode("utf-8").to_numpy("S")[::order]
                )
    return {"path": folder / "t.h5", "features": "test/x"}


def named_array(folder):
    labels = {name: NAMED[name].to_numpy(str) for name in NAMED}
    np.savez(folder / "t.npz", x=-VALUES, mine=VALUES, notes=np.array([{}] * 24), **labels)
    return {"path": folder / "t.npz", "features": "mine"}


def cells(form, features):
    def write(folder):
        wide = np.hstack([VALUES[:, :1] * 0, VALUES])
        with anndata.settings.override(allow_write_nullable_strings=True):
            obs = pd.DataFrame(
                LABELS,
                pd.Index([f"cell{row}" for row in range(24)], object),
                ["shape", "color"],
                object,
            )
            data = anndata.AnnData(form(wide * (features == "g[1-3]")), obs)
            data.var.index = pd.Index(["g0", "g1", "g2", "g3"], object)
            data.layers["counts"], data.obsm["X_pca"] = form(wide), VALUES
            data.write_h5ad(folder / "t.h5ad", convert_strings_to_categoricals=False)
        return {"path": folder / "t.h5ad", "features": features}

    return write


EUROPEAN = FRAME.assign(
    **{
        n: (1000 * FRAME[n]).round().map("{:,.0f}".format).str.replace(",", ".") + "e-3"
        for n in "pqr"
    }
)
TABLES = {
    "gzip": written("t.CSV.gz", gzip.compress(csv().encode())),
    "xz lines": written(
        "t.jsonl.xz", lzma.compress(FRAME.to_json(orient="records", lines=True).encode())
    ),
    "json array": written("t.json", FRAME.to_json(orient="records", indent=1)),
    "spaces": written("t.txt", csv(sep=" ").replace(" ", "   ")),
    "savetxt": written("t.txt", "# " + csv(sep=" ")),
    "R": written("t.tsv", csv(FRAME.set_axis(range(24)), sep="\t", index=True, index_label=False)),
    "saved twice": written("t.csv", csv(FRAME.assign(**{"Unnamed: 0.1": 5}), index=True)),
    "named counter": written("t.csv", csv(FRAME.rename_axis("no"), index=True)),
    "brackets": written("t.csv", csv(FRAME.assign(remark=["[redo] it", *["fine"] * 23]))),
    "unused twice": written("t.csv", csv(FRAME.assign(a="x", b="y")).replace(",a,b", ",a,a")),
    "absent files": written("t.csv", csv(FRAME.assign(filename=FILES))),
    "told mark": written("t.tsv", csv(EUROPEAN, sep="\t"), decimal=","),
    "told encoding": written("t.csv", csv().encode("mac_roman"), encoding="mac_roman"),
    "blank row": written("t.csv", csv().replace("\nbox", "\n,,,,\n\nbox", 2)),
    "partitions": partitions,
    "shards": shards,
    "odd columns": odd_columns,
    "saved index": saved_index,
    "second sheet": second_sheet,
    "merged cells": merged_cells,
    "groups": groups,
    "named array": named_array,
    "dense cells": cells(np.asarray, "g[1-3]"),
    "sparse layer": cells(scipy.sparse.csr_matrix, "layers/counts,g[1-3]"),
    "by column": cells(scipy.sparse.csc_matrix, "counts,g1,g2,g3"),
    "obsm": cells(np.asarray, "X_pca"),
}


def manifest(column, through="", spelling="NFC", **others):
    def write(folder):
        (folder / "d").mkdir()
        for name, pixels in zip(FILES, PIXELS, strict=True):
            Image.fromarray(pixels).save(folder / "d" / unicodedata.normalize(spelling, name))
        NAMED.assign(**{column: FILES}, **others).to_csv(folder / "d/metadata.csv", index=False)
        (folder / "d/metadata.json").write_text('{\n"name": "shapes"\n}')
        (folder / "d/theme.wav").touch()
        return {"path": folder / "d" / through}

    return write


def embedded_shards(folder):
    (folder / "d").mkdir()
    files = []
    for pixels in PIXELS:
        Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
        files.append({"bytes": stream.getvalue(), "path": None})
    frame = NAMED.assign(mask=files[::-1], photo=files)
    frame[:9].to_parquet(folder / "d/0.parquet")
    frame[9:].to_parquet(folder / "d/1.parquet")
    return {"path": folder / "d", "features": "photo"}


PICTURES = {
    "other column": manifest("img_filename"),
    "decomposed names": manifest("file_name", spelling="NFD"),
    "sizes": manifest("filename", "metadata.csv", width=range(100, 124), height=7),
    "image and mask": manifest("image", "metadata.csv", mask=FILES[::-1]),
    "embedded shards": embedded_shards,
}


@pytest.mark.parametrize("layout", [*TABLES, *PICTURES])
def test_a_layout_is_read_rightly_and_again_for_prediction(tmp_path, layout):
    given = {**TABLES, **PICTURES}[layout](tmp_path)
    samples = loaded(**given).samples
    order = np.argsort(samples.ids.astype(int)) if samples.ids[0].isdigit() else slice(None)
    assert label_names(samples.take(order)) == LABELS
    expected = VALUES if layout in TABLES else PIXELS[:, None]
    np.testing.assert_allclose(samples.inputs[order], expected, rtol=1e-6)

    new = convert_inputs(given["path"], Schema.from_json(samples.schema.to_json()).input)
    by_id = dict(zip(new.ids, new.stored, strict=True))
    np.testing.assert_array_equal([by_id[row_id] for row_id in samples.ids], samples.inputs)
    assert len(by_id) == len(LABELS) + 2 * (layout == "blank row")


@pytest.mark.parametrize("setting", ["labels", "pattern"])
def test_a_folder_of_parquet_refuses_a_setting_that_it_would_not_use(tmp_path, setting):
    NAMED[::-1].to_csv(tmp_path / "labels.csv", index=False)
    unused = {"labels": str(tmp_path / "labels.csv"), "pattern": "{shape}_{color}.png"}
    with refused(f"Remove data.{setting}"):
        loaded(**shards(tmp_path), **{setting: unused[setting]})


def test_a_shard_of_another_table_or_a_second_manifest_is_named(tmp_path_factory):
    given = shards(tmp_path_factory.mktemp("shards"))
    pd.DataFrame({"total": [1]}).to_parquet(given["path"] / "summary.parquet")
    with refused("summary.parquet", "one table"):
        loaded(**given)
    given = manifest("file_name")(tmp_path_factory.mktemp("pictures"))
    (given["path"] / "metadata.tsv").touch()
    with refused("metadata.csv", "metadata.tsv", "data.labels"):
        loaded(**given)
