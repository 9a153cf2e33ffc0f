"""Read, override and write params.yaml."""

import difflib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from recombo.core.errors import ArgumentError, RecomboError, describe_value, refuse_password
from recombo.core.files import write_text
from recombo.core.plugins import path_of
from recombo.core.settings import Settings
from recombo.core.text import decode_text

# These values name levels or columns, so 01, 1.10 and true must stay strings, exactly as typed.
_STRING_KEYS = (
    "split.combinations",
    "split.column",
    "tracking.experiment",
    "data.factors",
    "data.known",
    "data.nuisance",
    "data.outcome",
    "data.unordered",
    "data.ordered",
    "data.session",
    "data.features",
    "data.text",
    "data.group",
    "data.sheet",
)
# These values are dicts. One entry can be set on its own, as data.bins.dose.
_DICT_KEYS = ("data.bins", "data.bounds", "data.descriptors", "data.ordered", "tune.space")
_ADDRESS_KEYS = ("tracking.uri", "cluster.address", "cluster.storage")


def load_settings(path: Path, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Read and validate params.yaml. `overrides` has dotted keys, such as "train.steps"."""
    return validate(_apply_overrides(read_params(path), overrides or {}), path)


def read_params(path: Path) -> dict[str, Any]:
    """Read nested settings, without validating them."""
    return _parse_params(_read_text(path), path)


def settings_from(overrides: Mapping[str, Any]) -> Settings:
    """Return the default settings, with `overrides` applied by dotted key."""
    return validate(_apply_overrides({}, overrides), "Settings")


def save_settings(path: Path, settings: Settings) -> None:
    """Write `settings` to the file as UTF-8, which DVC needs, preserving existing comments."""
    params = settings.to_params()
    if path.exists():
        text = _read_text(path)
        is_utf8 = text.encode() == path.read_bytes().replace(b"\r\n", b"\n")
        if is_utf8 and _parse_params(text, path) == params:
            return
        document = _parse_yaml(text, path, "rt")
    else:
        document = CommentedMap()
        document.yaml_set_start_comment(
            "Settings of a recombo study. With `auto`, recombo chooses the value."
        )
    _update_document(document, params, Settings)
    write_text(path, dump_yaml(document))


def dump_yaml(document: Any) -> str:
    yaml = YAML()
    yaml.width = 200
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    stream = io.StringIO()
    yaml.dump(document, stream)
    return stream.getvalue()


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Parse the KEY=VALUE arguments of `-S` into overrides. Values are read as YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise RecomboError(f"-S {assignment} is not KEY=VALUE, as in -S train.workers=2.")
        key = key.strip()
        try:
            value = YAML(typ="safe").load(text)
            if key in _STRING_KEYS and value is not None:
                value = YAML(typ="base").load(text)
        except (YAMLError, ValueError, TypeError, RecursionError):
            value = text
        # Globs and patterns such as *_N or {digit}_{take}.wav are text, not broken YAML.
        overrides[key] = (
            text if isinstance(value, dict) and not key.startswith(_DICT_KEYS) else value
        )
    return overrides


def validate(params: Mapping[str, Any], origin: object) -> Settings:
    """Build Settings from nested `params`. Error messages start with `origin`."""
    for key, value in flatten_params(params).items():
        # An address may lack its scheme.
        refuse_password(f"://{value}" if key in _ADDRESS_KEYS else str(value), key)
    # A section with every line commented out reads as null.
    non_null_params = {
        key: value for key, value in params.items() if value is not None or not _section_model(key)
    }
    try:
        return Settings.model_validate(non_null_params)
    except ValidationError as error:
        raise RecomboError(f"{origin}: " + "\n".join(_format_errors(error))) from None


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise RecomboError(
            f"{path} is missing. Go to a study's folder, or make one with `recombo init`."
        )
    text = decode_text(path.read_bytes(), path)
    # Comments reach git too, and a YAML error may quote its line.
    for number, line in enumerate(text.splitlines(), 1):
        refuse_password(line, f"{path}, line {number}")
    return text


def _parse_params(text: str, path: Path) -> dict[str, Any]:
    """Parse params.yaml, keeping the values of `_STRING_KEYS` as strings."""
    params = _parse_yaml(text, path, "safe")
    string_params = _parse_yaml(text, path, "base")
    for key in _STRING_KEYS:
        section, name = key.split(".")
        values = params.get(section)
        if isinstance(values, dict) and values.get(name) is not None:
            values[name] = string_params.get(section, {}).get(name, values[name])
    return dict(params)


def _parse_yaml(text: str, path: Path, mode: str) -> Any:
    """Parse in ruamel's `mode`: "safe", "base" (scalars stay strings) or "rt" (keeps comments)."""
    # Not PyYAML, which would read the 1e-05 that DVC writes as a string.
    try:
        document = YAML(typ=mode).load(text)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise RecomboError(
            f"{path}{where}: {getattr(error, 'problem', error)}. This is not valid YAML: indent "
            "with spaces, give each key once, and quote a value that starts with * or {."
        ) from None
    if not isinstance(document, dict):
        raise RecomboError(f"{path} should hold settings as `key: value` lines, but it does not.")
    return document


def _section_model(key: object) -> type[BaseModel] | None:
    """Return the pydantic model of the top-level section `key`, or None for other keys."""
    model = Settings.model_fields[key].annotation if key in Settings.model_fields else None
    return model if isinstance(model, type) and issubclass(model, BaseModel) else None


def _apply_overrides(params: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    if overrides.get("data.path") or overrides.get("data.train"):
        # Naming a dataset turns off the built-in task, so that the user need not.
        overrides = {"data.task": None, **overrides}
    for key, value in overrides.items():
        section, dot, name = key.partition(".")
        if dot and _section_model(section) and isinstance(params.get(section) or {}, dict):
            values = params.get(section) or {}
            if key.startswith(tuple(f"{dict_key}." for dict_key in _DICT_KEYS)):
                name, _, factor = name.partition(".")
                entries = values.get(name)
                value = {**(entries if isinstance(entries, dict) else {}), factor: value}
            params[section] = {**values, name: value}
        else:
            params[key] = value
    return params


def _update_document(
    document: CommentedMap, params: dict[str, Any], model: type[BaseModel]
) -> None:
    """Copy `params` into a YAML document, with field descriptions as comments on new keys."""
    for name, field in model.model_fields.items():
        key = field.alias or name
        section = _section_model(name) if model is Settings else None
        value = params[key]
        is_new = key not in document
        if section:
            document[key] = document.get(key) or CommentedMap()
            _update_document(document[key], value, section)
        elif is_new or document[key] != value:
            if isinstance(value, list | dict):
                value = CommentedSeq(value) if isinstance(value, list) else CommentedMap(value)
                value.fa.set_flow_style()
            document[key] = value
        if is_new and field.description:
            document.yaml_add_eol_comment(field.description, key, column=32)


def flatten_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested params to the dotted keys that `-S` takes, such as "train.steps"."""
    flat: dict[str, Any] = {}
    for key, values in params.items():
        is_section = _section_model(key) and isinstance(values, dict)
        flat |= {f"{key}.{name}": v for name, v in values.items()} if is_section else {key: values}
    return flat


def _format_errors(error: ValidationError) -> list[str]:
    """Return one message per invalid key, joining the errors of the branches of a union type."""
    reasons: dict[str, list[str]] = {}
    for detail in error.errors():
        location = detail["loc"]
        depth = 2 if location and _section_model(location[0]) else 1
        key = ".".join(map(str, location[:depth]))
        message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if detail["type"] in ("extra_forbidden", "invalid_key"):
            reasons[key] = [f"{key} is not a setting. {_suggest_key(key)}"]
        elif not key or (_section_model(key) and detail["type"] == "value_error"):
            reasons[key] = [f"{key} {message}".strip()]
        elif _section_model(key):
            reasons[key] = [f"{key} should be a section of indented `key: value` lines"]
        elif key in reasons:
            reasons[key].append(message.removeprefix("should be "))
        else:
            reasons[key] = [f"{key} is {detail['input']!r}, but {message}"]
    return [", or ".join(parts) + "." for parts in reasons.values()]


def _suggest_key(key: str) -> str:
    """Return advice for an unknown key: the closest valid keys, or to remove it."""
    params = Settings.model_validate({}).to_params()
    valid_keys = list({**params, **flatten_params(params)})
    name = key.split(".")[-1].lower()
    same_name = [valid_key for valid_key in valid_keys if valid_key.split(".")[-1] == name]
    matches = same_name or difflib.get_close_matches(key.lower(), valid_keys, n=1)
    return f"Use {' or '.join(matches)}" if matches else "Remove it"


def check_overrides(settings: Any) -> dict[str, Any]:
    """Validate the `settings` argument and return it as a dict of built-in types."""
    settings = {} if settings is None else settings
    if not isinstance(settings, Mapping) or not all(isinstance(key, str) for key in settings):
        raise ArgumentError(
            'settings should be a dict such as {"train.steps": 500}, '
            f"and is {describe_value(settings)}."
        )
    return dict(_to_builtin(settings))


def _to_builtin(value: Any) -> Any:
    """Convert to types that YAML can hold. A hyperparameter search passes NumPy numbers."""
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_builtin, value))
    if isinstance(value, type | FunctionType):
        return path_of(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value
