import gzip
import io

import numpy as np
import pandas as pd
import pytest

from support import label_names, loaded, refused

CLEAN = "shape,color,size,weight\nétoile,red,1.5,1200\nbox,blue,,0.25\nbox,red,-3,7\n"
LABELS = [("étoile", "red"), ("box", "blue"), ("box", "red")]
VALUES = [[1.5, 1200], [np.nan, 0.25], [-3, 7]]

SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("0.25", '"0,25"').encode(),
    "separator hint": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "title rows": ("Shapes, by colour\nExported 2024\n\n" + CLEAN).encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n").encode(),
    "NA": CLEAN.replace(",,", ",NA,").encode(),
    "stray spaces": CLEAN.replace(",", " , ").encode(),
    "upper-case header": CLEAN.replace("shape,color", "SHAPE,Color").encode(),
    "thousands": CLEAN.replace("1200", '"1,200"').encode(),
    "full-width digits": CLEAN.replace("1.5", "１．５").encode(),
    "trailing separator": CLEAN.replace("\n", ",\n").encode(),
    "spaces before quotes": CLEAN.replace(",red", ', "red"').encode(),
    "ragged ends": CLEAN.replace("0.25", "0.25,,").encode(),
    "repeated header": CLEAN.replace("box,red", "shape,color,size,weight\nbox,red").encode(),
    "decomposed accent": CLEAN.replace("é", "e\u0301").encode(),
}


def assert_clean(dataset):
    assert label_names(dataset.samples) == LABELS
    np.testing.assert_array_equal(dataset.samples.inputs, VALUES)


@pytest.fixture
def csv(tmp_path):
    def write(content):
        path = tmp_path / "rows.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_reads_the_same_however_it_was_saved(csv, form):
    assert_clean(loaded(csv(SAVED[form])))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("rows.parquet", lambda frame, path: frame.to_parquet(path)),
        ("rows.jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
        ("rows.TSV", lambda frame, path: frame.to_csv(path, sep="\t", index=False)),
        ("indexed.csv", lambda frame, path: frame.to_csv(path)),
        ("rows.xlsx", lambda frame, path: frame.to_excel(path, index=False, startrow=2)),
    ],
)
def test_every_table_format_reads_the_same(tmp_path, name, save):
    save(pd.read_csv(io.StringIO(CLEAN)), tmp_path / name)
    assert_clean(loaded(tmp_path / name))


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl", "rows.csv"])
def test_an_embedding_column_is_a_row_of_features(tmp_path, name):
    frame = pd.DataFrame(LABELS, columns=["shape", "color"]).assign(embedding=VALUES)
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    assert_clean(loaded(tmp_path / name))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("-3", "tall"), ["line 4", "size", "'tall'"]),
        (CLEAN.replace("1200", "inf"), ["line 2", "weight", "finite"]),
        (CLEAN.replace("-3", '"3,5"'), ["decimal point", "decimal comma"]),
        ("shape;color;size\na;x;1,234\nb;y;2\n", ["'1,234'", "line 2", "data.decimal"]),
        (CLEAN + "box,red,1\n", ["line 5", "3 cells"]),
        (CLEAN + "box,red,1,2,3\n", ["line 5", "5 cells"]),
        (CLEAN.replace("box,blue", '"box,blue'), ["line 3", "quoting"]),
        (CLEAN.replace("weight", "size"), ["size occurs twice"]),
        (CLEAN.replace("color", "colour"), ["no column color", "colour"]),
        (CLEAN.replace("blue", "red"), ["color has 1 level"]),
        (CLEAN.partition("\n")[0], ["no rows"]),
        ("", ["empty"]),
    ],
)
def test_a_doubtful_table_is_refused(csv, content, words):
    with refused(*words):
        loaded(csv(content))


def test_lines_keep_their_numbers_across_blocks_and_quoted_line_ends(csv, monkeypatch):
    monkeypatch.setattr("recombo.data.readers.table.BATCH_CELLS", 8)
    rows = [f"s{n % 2},c{n % 3},{n}.5,ok\n" for n in range(40)]
    rows[9] = rows[9].replace("ok", '"' + "a long, long remark\n" * 9 + '"')
    path = csv("".join(["shape,color,x,remark\n", *rows]))
    assert loaded(path).samples.inputs[:, 0].tolist() == [n + 0.5 for n in range(40)]
    with refused("line 41", "'tall'"):
        loaded(csv(path.read_text().replace("30.5", "tall")))


def test_the_decimal_setting_settles_a_doubt(csv):
    path = csv("shape;color;size\na;x;1,234\nb;y;2\n")
    assert loaded(path, decimal=",").samples.inputs[0] == pytest.approx(1.234)
    assert loaded(path, decimal=".").samples.inputs[0] == 1234


def test_labels_are_never_retyped(csv):
    dataset = loaded(csv("shape,color,x\n007,None,1\n7,true,2\n1e3,na,3\n"))
    assert label_names(dataset.samples) == [("007", "None"), ("7", "true"), ("1e3", "na")]


def test_an_unlabelled_row_is_never_dropped_silently(csv):
    path = csv(CLEAN + "box,NA,1,2\n")
    assert_clean(loaded(path))
    assert "Skipped 1 row(s)" in loaded(path).notes[0] and "line 5" in loaded(path).notes[0]
    with refused("line 5", "color"):
        loaded(path, unlabelled="refuse")


def test_levels_that_differ_by_case_draw_a_warning(csv):
    assert "only by case: Box and box" in loaded(csv(CLEAN + "Box,red,1,2\n")).notes[0]
    assert "are written: box and box." in loaded(csv(CLEAN + "box.,red,1,2\n")).notes[0]


def test_an_id_column_names_the_rows_and_is_no_feature(csv):
    dataset = loaded(csv("ID,shape,color,x\n7,a,x,1\n9,b,y,2\n"))
    assert list(dataset.samples.ids) == ["7", "9"] and "not features: ID" in dataset.notes[0]
    assert dataset.samples.inputs.tolist() == [[1], [2]]
    repeated = loaded(csv("ID,shape,color,x\n7,a,x,1\n7,b,y,2\n"))
    assert list(repeated.samples.ids) == ["row-1", "row-2"]


def test_groups_come_from_a_column_or_an_expression(csv):
    path = csv("shape,color,x,who\na,x,1,12_1\nb,y,2,12_2\na,y,3,J4_1\nb,x,4,K5_1\n")
    assert len(set(loaded(path, group="WHO").samples.sources.ravel())) == 4
    first, second, third, fourth = loaded(path, group=r"who:^(\d+)_").samples.sources.ravel()
    assert first == second == "12" and third == fourth != first
    with refused("matches no who"):
        loaded(path, group="who:^z")


def test_too_many_levels_or_factors_are_refused(csv):
    path = csv("shape,color,x\n" + "".join(f"{row},{row % 2},1\n" for row in range(2001)))
    with refused("2001 level", "2 to 2000"):
        loaded(path)
    with refused("limit is 16"):
        loaded(path, [f"f{k}" for k in range(17)])


@pytest.mark.parametrize(
    ("encoding", "levels"),
    [
        ("gbk", ["红色", "蓝色", "绿色"]),
        ("cp1251", ["красный", "синий", "зелёный"]),
        ("cp932", ["りんご", "みかん", "東京"]),
        ("cp1252", ["5 µg", "20 °C", "£3"]),
        ("cp1252", ["Größe", "weiß", "ação"]),
        ("cp1252", ["5 µM", "37°C", "±1"]),
        ("utf-8", ["≥5", "≤3", "€5"]),
        ("utf-8", ["Łódź", "α", "é"]),
        ("utf-16-be", ["红色", "синий", "🙂"]),
    ],
)
def test_labels_survive_their_encoding(csv, tmp_path, encoding, levels):
    rows = [f"{level},{color},1\n" for level in levels for color in "xy"]
    dataset = loaded(csv("".join(["shape,color,x\n", *rows]).encode(encoding)))
    assert set(dataset.samples.schema.factors["shape"]) == set(levels)
    assert ("data.encoding" in " ".join(dataset.notes)) != encoding.startswith("utf")
    if not encoding.startswith("utf"):
        raw = np.array([level.encode(encoding) for level in levels])
        np.savez(tmp_path / "t.npz", x=np.eye(3), shape=raw, color=[0, 1, 0])
        # A few bytes may fit several encodings, so that of an array is never guessed.
        with refused("column shape", "data.encoding"):
            loaded(tmp_path / "t.npz")
        told = loaded(tmp_path / "t.npz", encoding=encoding)
        assert set(told.samples.schema.factors["shape"]) == set(levels)


def test_one_bad_byte_is_pointed_at(csv):
    path = csv((CLEAN + "étoile,blue,1,2\n" * 3).encode() + b"b\xf6x,red,1,2\n")
    with refused("not utf-8", r"xf6x,red", "data.encoding"):
        loaded(path, encoding="utf-8")
    assert "is not UTF-8, and was read as" in loaded(path).notes[0]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.jsonl", b'{"shape": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
        (
            "t.jsonl",
            b"".join(
                b'{"shape":%d,"color":%d,"x":%d}\n' % (n, n, 10 ** (400 * (n == 2)))
                for n in range(3)
            ),
            "line 3",
        ),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-9], "not a readable text file"),
        ("t.xlsx", b"PK\x03\x04 cut short", "not a readable xlsx file"),
        ("t.h5ad", b"no HDF5", "not a readable array file"),
        ("t.csv", bytes(range(256)) * 9, "t.csv"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_a_damaged_file_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with refused(name, words):
        loaded(tmp_path / name)
