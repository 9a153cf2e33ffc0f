"""Reads, overrides and writes params.yaml."""

import difflib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from recombo.core.errors import RecomboError
from recombo.core.files import write_text
from recombo.core.settings import WHEN_ABSENT, Settings
from recombo.core.text import decode_text

# These name levels or columns, so 01, 1.10 and true mean just what was typed.
_NAMING_KEYS = (
    *("split.combinations", "split.column", "tracking.experiment"),
    *(f"data.{key}" for key in ("factors", "nuisance", "features", "text", "group", "sheet")),
)


def load_settings(path: Path, overrides: Mapping[str, Any] | None = None) -> Settings:
    params = _values(_read(path), path)
    absent = {key: value for key, value in WHEN_ABSENT.items() if not _has(params, key)}
    return validate(_overridden(params, {**absent, **(overrides or {})}), path)


def _has(params: Mapping[str, Any], key: str) -> bool:
    section, _, name = key.partition(".")
    own = params.get(section) or {}
    return not isinstance(own, dict) or name in own


def settings_from(overrides: Mapping[str, Any]) -> Settings:
    return validate(_overridden({}, overrides), "Settings")


def save_settings(path: Path, settings: Settings) -> None:
    """Makes the file say exactly `settings`, in the UTF-8 that DVC reads. Comments are kept."""
    wanted = settings.to_params()
    if path.exists():
        text = _read(path)
        is_plain = text.encode() == path.read_bytes().replace(b"\r\n", b"\n")
        if is_plain and _values(text, path) == wanted:
            return
        document = _parse(text, path, "rt")
    else:
        document = CommentedMap()
        document.yaml_set_start_comment("Settings of a recombo study. `auto` follows the data.")
    _merge(document, wanted, Settings)
    write_text(path, dump_yaml(document))


def dump_yaml(document: Any) -> str:
    yaml, stream = YAML(), io.StringIO()
    yaml.width = 200
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    yaml.dump(document, stream)
    return stream.getvalue()


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise RecomboError(f"-S {assignment} is not KEY=VALUE, as in -S train.workers=2.")
        key = key.strip()
        try:
            value = YAML(typ="safe").load(text)
            if key in _NAMING_KEYS and value is not None:
                value = YAML(typ="base").load(text)
        except (YAMLError, ValueError, TypeError, RecursionError):
            value = text
        # Globs and patterns such as *_N or {digit}_{take}.wav are text, not broken YAML.
        overrides[key] = text if isinstance(value, dict) and key != "data.bins" else value
    return overrides


def validate(params: Mapping[str, Any], origin: object) -> Settings:
    # A section with every line commented out reads as null.
    filled = {key: value for key, value in params.items() if value is not None or not _section(key)}
    try:
        return Settings.model_validate(filled)
    except ValidationError as error:
        raise RecomboError(f"{origin}: " + "\n".join(_complaints(error))) from None


def _read(path: Path) -> str:
    if not path.is_file():
        raise RecomboError(
            f"{path} is missing. Go to a study's folder, or make one with `recombo init`."
        )
    return decode_text(path.read_bytes(), path)


def _values(text: str, path: Path) -> dict[str, Any]:
    params, as_typed = _parse(text, path, "safe"), _parse(text, path, "base")
    for section, name in (key.split(".") for key in _NAMING_KEYS):
        if isinstance(own := params.get(section), dict) and own.get(name) is not None:
            own[name] = as_typed.get(section, {}).get(name, own[name])
    return dict(params)


def _parse(text: str, path: Path, mode: str) -> Any:
    # PyYAML would read the 1e-05 that DVC writes as a string.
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


def _section(key: object) -> type[BaseModel] | None:
    kind = Settings.model_fields[key].annotation if key in Settings.model_fields else None
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def _overridden(params: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    # Naming data of one's own replaces the task, without a second setting to say so.
    implied = (
        {"data.task": None} if overrides.get("data.path") or overrides.get("data.train") else {}
    )
    for key, value in {**implied, **overrides}.items():
        section, dot, name = key.partition(".")
        if dot and _section(section) and isinstance(params.get(section) or {}, dict):
            params[section] = {**(params.get(section) or {}), name: value}
        else:
            params[key] = value
    return params


def _merge(document: CommentedMap, wanted: dict[str, Any], model: type[BaseModel]) -> None:
    for name, field in model.model_fields.items():
        key, section = field.alias or name, _section(name) if model is Settings else None
        value, is_new = wanted[key], key not in document
        if section:
            document[key] = document.get(key) or CommentedMap()
            _merge(document[key], value, section)
        elif is_new or document[key] != value:
            if isinstance(value, list | dict):
                value = CommentedSeq(value) if isinstance(value, list) else CommentedMap(value)
                value.fa.set_flow_style()
            document[key] = value
        if is_new and field.description:
            document.yaml_add_eol_comment(field.description, key, column=32)


def flattened(params: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, as -S names them."""
    flat = {key: value for key, value in params.items() if not _section(key)}
    return flat | {f"{s}.{k}": v for s in params if _section(s) for k, v in params[s].items()}


def _complaints(error: ValidationError) -> list[str]:
    """One line for each bad key. A union reports each of its branches, so those are joined."""
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        location = problem["loc"]
        key = ".".join(map(str, location[: 2 if location and _section(location[0]) else 1]))
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            reasons[key] = [f"{key} is not a setting. {_suggestion(key)}"]
        elif not key or (_section(key) and problem["type"] == "value_error"):
            reasons[key] = [f"{key} {message}".strip()]
        elif _section(key):
            reasons[key] = [f"{key} should be a section of indented `key: value` lines"]
        elif key in reasons:
            reasons[key].append(message.removeprefix("should be "))
        else:
            reasons[key] = [f"{key} is {problem['input']!r}, but {message}"]
    return [", or ".join(parts) + "." for parts in reasons.values()]


def _suggestion(key: str) -> str:
    params = Settings.model_validate({}).to_params()
    known = list({**params, **flattened(params)})
    same_name = [other for other in known if other.split(".")[-1] == key.split(".")[-1].lower()]
    close = same_name or difflib.get_close_matches(key.lower(), known, 1)
    return f"Use {' or '.join(close)}" if close else "Remove it"
