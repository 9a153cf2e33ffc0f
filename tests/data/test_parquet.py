import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recombo.core.files import replacing
from recombo.data.parquet import read_samples
from support import additive_samples, refused, write_samples


@pytest.fixture
def path(tmp_path):
    write_samples(tmp_path / "train.parquet", additive_samples())
    return tmp_path / "train.parquet"


def test_a_split_comes_back_whole_from_plain_arrow_types(path):
    written, read = additive_samples(), read_samples(path)
    assert read.schema == written.schema
    for column in ("ids", "sources", "labels", "inputs"):
        np.testing.assert_array_equal(getattr(read, column), getattr(written, column))
    assert not any(isinstance(kind, pa.BaseExtensionType) for kind in pq.read_schema(path).types)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:],
    ],
)
def test_damage_is_noticed(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with refused(str(path), "damaged"):
        read_samples(path)


def test_a_newer_format_asks_for_an_upgrade(path):
    newer = pq.read_table(path).replace_schema_metadata({"recombo": '{"format_version": 99}'})
    pq.write_table(newer, path)
    with refused("format 99", "Upgrade"):
        read_samples(path)


def test_an_interrupted_write_leaves_the_old_file(path):
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_bytes(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
