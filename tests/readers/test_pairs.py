import pytest

from recombo.data.readers.media import read_pairs
from recombo.data.schema import FINAL_FIT
from recombo.data.splitting.sequences import word_pairs
from support import generated, refused, write_pairs


@pytest.mark.parametrize(
    "text",
    [
        "IN: hop twice OUT: HOP HOP\nIN: café OUT: CAFÉ\n",
        "\r\n  in:hop   twice\tout: HOP HOP \r\n\r\nIN: cafe\u0301 OUT: CAFÉ",
        "hop twice\tHOP HOP\ncafé\tCAFÉ\t\n",
        'My pairs\n\nid\tOutput\tInput\n1\t"HOP HOP"\t"hop twice"\n2\tCAFÉ\tcafé\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_pairs_read_the_same_however_they_were_saved(tmp_path, text, encoding):
    (tmp_path / "pairs").write_bytes(text.encode(encoding))
    found = [(pair.text, pair.target) for pair in read_pairs(tmp_path / "pairs")]
    assert found == [("hop twice", "HOP HOP"), ("café", "CAFÉ")]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("IN: hop", "lacks its output"),
        ("hop,HOP", "a tab between"),
        ("\tHOP", "lacks its input"),
        ("hop\tHOP\tnote", "too many cells"),
        ("IN: fly twice OUT: FLY FLY", "the word 'fly' is in no training input"),
        ("IN: Hop OUT: HOP", "Did you mean 'hop'?"),
        ("IN: " + "hop " * 11 + "OUT: HOP", "11 words. The model takes 1 to 10"),
    ],
)
def test_a_bad_test_line_is_named(tmp_path, line, words):
    settings = write_pairs(tmp_path)
    (tmp_path / "test.txt").write_text(f"IN: dax twice OUT: DAX DAX\n\n{line}\n")
    with refused("test.txt, line 3", words):
        generated(settings)


def test_validation_holds_word_pairs_out_of_the_training_file(tmp_path):
    made = generated(write_pairs(tmp_path))
    texts = {name: list(samples.sources[:, 0]) for name, samples in made.splits.items()}
    trained = {pair for text in texts["train"] for pair in word_pairs(text)}
    assert texts["val_unseen"] and texts["test_seen"] and texts["train"].count("dax") == 30
    assert all(set(word_pairs(text)) - trained for text in texts["val_unseen"])
    assert all(set(word_pairs(text)) <= trained for text in texts["val_seen"] + texts["test_seen"])
    assert len({word for text in texts["train"] for word in text.split()}) == 10
    kept = [text for name in (*FINAL_FIT, "test_seen") for text in texts[name]]
    assert sorted(kept) == sorted(pair.text for pair in read_pairs(tmp_path / "train.txt"))


def test_the_test_file_decides_no_vocabulary_length_or_split(tmp_path):
    settings = write_pairs(tmp_path)
    before = generated(settings)
    (tmp_path / "test.txt").write_text(f"dax dax\tNEW\ndax hop\t{'HOP ' * 99}\nhop\tHOP\n")
    after = generated(settings)
    assert after.splits["train"].schema == before.splits["train"].schema
    assert list(after.splits["val_unseen"].ids) == list(before.splits["val_unseen"].ids)
    notes = " ".join(after.facts["notes"])
    assert "1 test line(s) repeat a training input" in notes and "2 test output(s)" in notes


def test_a_third_column_of_categories_is_passed_over(tmp_path):
    (tmp_path / "cogs.tsv").write_text(
        "A cat ran .\trun ( x )\tin_distribution\nhop\tHOP\tprimitive\n"
    )
    assert [pair.target for pair in read_pairs(tmp_path / "cogs.tsv")] == ["run ( x )", "HOP"]
    (tmp_path / "ids.tsv").write_text("1\thop\tHOP\n2\tsit\tSIT\n")
    with refused("too many cells"):
        read_pairs(tmp_path / "ids.tsv")
