import re
from dataclasses import dataclass

import numpy as np
import pytest

from recombo.core.serialization import Storable, decode_value, digest_of, from_bytes, to_bytes
from recombo.training.config import LossSpec, ModelSpec, TrainConfig
from support import CHECKOUT


@pytest.mark.parametrize(
    "value",
    [
        {"text": "café", "numbers": [1, 2.5, -np.inf], "flag": True, "none": None, "empty": {}},
        {"@": "array", "name": "a user's key that looks like the marker"},
        [TrainConfig(ModelSpec("table", (5,), (2, 3)), LossSpec(0.3), seed=1, steps=9)],
    ],
    ids=["plain", "marker", "nested classes"],
)
def test_a_value_comes_back_equal(value):
    assert from_bytes(to_bytes(value)) == value


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float64])
def test_an_array_keeps_its_values_shape_and_type(dtype):
    table = np.arange(6).reshape(2, 3).astype(dtype)
    arrays = [table, table.T, table[:0], np.array(1, dtype)]
    for found, expected in zip(from_bytes(to_bytes(arrays)), arrays, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_damage_is_noticed_and_an_array_counts_in_the_digest():
    stored = to_bytes({"w": np.ones(4)})
    for damaged in (stored[:-1], stored.replace(b"F64", b"I64"), b""):
        assert from_bytes(damaged) is None
    assert digest_of([np.ones(4)]) == digest_of([np.ones(4)]) != digest_of([np.zeros(4)])


def test_only_storable_classes_are_written_and_read():
    @dataclass
    class Other:
        value: int

    with pytest.raises(TypeError, match="Other"):
        to_bytes(Other(1))
    with pytest.raises(KeyError, match="Other"):
        decode_value({"@": "Other", "value": 1}, {})


def test_no_two_storable_classes_share_a_name():
    """A stored value names its class without the module."""
    source = "".join(path.read_text("utf-8") for path in (CHECKOUT / "pipeline").rglob("*.py"))
    classes = re.findall(r"^class (\w+)\((.*)\):", source, re.MULTILINE)

    def subclasses(base):
        children = {(name, bases) for name, bases in classes if base in bases.split(", ")}
        return children.union(*(subclasses(name) for name, _ in children))

    storable = subclasses(Storable.__name__)
    names = [name for name, bases in classes if (name, bases) in storable]
    assert "Slots" in names and [name for name in names if names.count(name) > 1] == []
