"""The one serializer: plain values, arrays and `Storable` dataclasses, as JSON and safetensors.

A dataclass is written as {"@": its class's name, its fields}, and an array as {"@": "array",
"name": its key}. Reading builds only `Storable` classes, and so runs no code of the file's choice.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, cast, get_origin

import numpy as np
import safetensors.numpy

Arrays = dict[str, np.ndarray]
_TYPE = "@"
_CLASSES: dict[str, Any] = {}
_JSON_KEY = ".json"
_DIGEST_BYTES = 32


class Storable:
    """The base of a dataclass that can be stored. Its name and fields are part of the format.

    A class that has `to_json` and `from_json` is stored through those.
    """

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls


def encode_value(value: Any) -> tuple[Any, Arrays]:
    """The value as plain JSON values, and the arrays that those refer to."""
    arrays: Arrays = {}

    def items(mapping: Mapping[str, Any], path: str) -> dict[str, Any]:
        return {key: visit(item, f"{path}/{key}") for key, item in mapping.items()}

    def visit(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray):
            arrays[path[1:]] = np.array(value, order="C")
            return {_TYPE: "array", "name": path[1:]}
        if hasattr(value, "to_json"):
            return {_TYPE: type(value).__name__, **value.to_json()}
        if isinstance(value, Storable):
            given = {f.name: getattr(value, f.name) for f in fields(cast(Any, value)) if f.init}
            return {_TYPE: type(value).__name__, **items(given, path)}
        if isinstance(value, Mapping):
            # A user's name, such as a factor's, may look like the marker.
            return (
                {_TYPE: "dict", "items": items(value, path)}
                if _TYPE in value
                else items(value, path)
            )
        if isinstance(value, list | tuple):
            return [visit(item, f"{path}/{index}") for index, item in enumerate(value)]
        return value.item() if isinstance(value, np.generic) else value

    return visit(value, ""), arrays


def decode_value(encoded: Any, arrays: Arrays) -> Any:
    """The inverse of `encode_value`. A tuple becomes a list, unless a field's type says tuple."""
    if isinstance(encoded, list):
        return [decode_value(item, arrays) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    name = encoded.get(_TYPE)
    if name == "array":
        return arrays[encoded["name"]]
    if name in (None, "dict"):
        items = encoded["items"] if name else encoded
        return {key: decode_value(item, arrays) for key, item in items.items()}
    if hasattr(_CLASSES[name], "from_json"):
        return _CLASSES[name].from_json(encoded)
    given = {key: decode_value(item, arrays) for key, item in encoded.items() if key != _TYPE}
    return from_fields(_CLASSES[name], given)


def from_fields(kind: Any, values: Mapping[str, Any]) -> Any:
    """Builds a dataclass from values that came through JSON, which has no tuples."""
    tuples = {f.name for f in fields(kind) if get_origin(f.type) is tuple}
    return kind(**{key: tuple(item) if key in tuples else item for key, item in values.items()})


def to_bytes(value: Any) -> bytes:
    """The value as one safetensors file, followed by its SHA-256 checksum."""
    encoded, arrays = encode_value(value)
    description = np.frombuffer(json.dumps(encoded).encode(), np.uint8)
    content = safetensors.numpy.save({**arrays, _JSON_KEY: description})
    return content + hashlib.sha256(content).digest()


def from_bytes(stored: bytes) -> Any:
    """The inverse of `to_bytes`. None if the bytes are damaged."""
    content = stored[:-_DIGEST_BYTES]
    if hashlib.sha256(content).digest() != stored[-_DIGEST_BYTES:]:
        return None
    arrays = safetensors.numpy.load(content)
    return decode_value(json.loads(arrays[_JSON_KEY].tobytes()), arrays)


def digest_of(value: Any) -> str:
    """A hash of the value with its arrays, to stand for it in a journal key."""
    return to_bytes(value)[-_DIGEST_BYTES:].hex()
