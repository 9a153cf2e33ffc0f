"""Converts a user's data to samples: finds its inputs, its labels and its groups."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from recombo.config.settings import Data
from recombo.data.dataset import Dataset
from recombo.data.limits import MAX_FACTORS, MAX_LEVELS, MAX_ROW_VALUES
from recombo.data.readers import arrays, media
from recombo.data.readers.cells import label_text
from recombo.data.readers.features import learn_features, matching
from recombo.data.readers.tables import TABLE_SUFFIXES, Table, read_parquet_tables, read_table
from recombo.data.schema import InputSpec, Samples, Schema, sorted_levels
from recombo.errors import RecomboError

_RESERVED = {"id", "sources", "input", "split", "repeat", "seen_combination"}
_FILE_COLUMNS = ("file_name", "file name", "filename", "file", "path")
_UNMATCHED = "(unmatched)"
_SIDES = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}


@dataclass(frozen=True)
class _Origin:
    """Labels are checked first; `convert`, which may be slow, runs only if they pass."""

    table: Table
    convert: Callable[[], tuple[InputSpec, np.ndarray]]
    ids: list[str] | None = None

    def where(self, row: int) -> str:
        return self.ids[row] if self.ids else self.table.where(row)


def load_dataset(data: Data, split_column: str | None, study: Path) -> Dataset:
    assert data.path is not None
    _check_factor_names(data.factors)
    notes: list[str] = []
    named = [*data.factors, *filter(None, [(data.group or "").partition(":")[0], split_column])]
    origin = _open(study / Path(data.path).expanduser(), data, named, study, notes)
    table = origin.table
    notes[:0] = table.notes
    texts = {f: _texts(table, table.require(f, "named in data.factors")) for f in data.factors}
    kept = _labelled_rows(origin, texts, data.unlabelled, notes)
    factors = {f: _levels(f, [texts[f][row] or "" for row in kept], notes) for f in data.factors}
    indices = {f: {level: i for i, level in enumerate(levels)} for f, levels in factors.items()}
    labels = np.array(
        [[indices[f][texts[f][row] or ""] for f in factors] for row in kept], np.int64
    )
    ids = np.array(origin.ids or _row_ids(table), object)[kept]
    groups = _groups(origin, data.group, kept, notes) if data.group else ids
    sides = _sides(origin, split_column, kept) if split_column else None
    spec, inputs = origin.convert()
    if inputs[0].size > MAX_ROW_VALUES:
        raise RecomboError(
            f"A row has {inputs[0].size:,} values, and the limit is {MAX_ROW_VALUES:,}. "
            "Choose fewer data.features."
        )
    inputs = inputs if len(kept) == len(inputs) else inputs[kept]
    return Dataset(
        Samples(Schema(factors, spec), ids, groups[:, None], labels, inputs), sides, notes
    )


def _check_factor_names(factors: list[str]) -> None:
    if len(factors) > MAX_FACTORS:
        raise RecomboError(f"data.factors names {len(factors)}, and the limit is {MAX_FACTORS}.")
    derived = {f"{factor}_{suffix}" for factor in factors for suffix in ("pred", "confidence")}
    for factor in factors:
        if factor in _RESERVED | derived:
            raise RecomboError(
                f"data.factors: {factor} is the name of a column in recombo's outputs. Write it "
                f"as {factor.capitalize()} (headers match in any letter case), or rename it."
            )


def _open(path: Path, data: Data, named: list[str], study: Path, notes: list[str]) -> _Origin:
    if not path.exists():
        raise RecomboError(f"data.path: {path} does not exist. Check the path.")
    labels_path = study / Path(data.labels).expanduser() if data.labels else None
    if path.is_dir():
        return _open_folder(path, labels_path, data, named, notes)
    if data.pattern:
        raise RecomboError(f"data.pattern reads file names, but {path} is not a folder.")
    if path.suffix.lower() in arrays.ARRAY_SUFFIXES:
        return _open_arrays(path, labels_path, data, named)
    if labels_path:
        raise RecomboError(f"data.labels is for folders and arrays; {path} must hold its labels.")
    return _open_table(read_table(path, named, data.sheet), path.parent, data, named, notes)


def _open_table(
    table: Table, folder: Path, data: Data, named: list[str], notes: list[str]
) -> _Origin:
    embedded = media.embedded_columns(table)
    if data.features and (embedded or table.find("file_name")):
        chosen = matching(list(table.columns), data.features, table.name)
        embedded = [name for name in embedded if name in chosen]
    if len(embedded) > 1:
        raise RecomboError(
            f"{table.name} has files in {', '.join(embedded)}. Name one in data.features."
        )
    if embedded:
        items = media.embedded_items(table, embedded[0], folder)
        kind = media.sniff_kind(items[0])
        return _Origin(table, lambda: media.learn_media(kind, items, data.image_size))
    if table.find("file_name") and not data.features:
        return _open_files(
            table, media.listed_files(table, _file_column(table), folder), folder, data
        )
    taken = {table.find(name) or name for name in named}
    return _Origin(table, lambda: learn_features(table, data.features, taken, data.decimal, notes))


def _open_folder(
    folder: Path, labels_path: Path | None, data: Data, named: list[str], notes: list[str]
) -> _Origin:
    files = media.files_under(folder)
    found = [path for path in files if media.kind_of(path)]
    shards = [path for path in files if path.suffix.lower() == ".parquet"]
    manifests = [
        p for p in files if p.stem.lower() == "metadata" and p.suffix.lower() in TABLE_SUFFIXES
    ]
    if shards and not found:
        return _open_table(read_parquet_tables(shards, str(folder)), folder, data, named, notes)
    media.single_kind(found, folder)
    if data.pattern:
        table, paths = media.pattern_table(data.pattern, folder, found), found
    elif labels_path or manifests:
        bases = {labels_path: folder} if labels_path else {path: path.parent for path in manifests}
        table, paths = _read_manifests(bases, named, data.sheet)
    else:
        raise RecomboError(
            f"Nothing labels the files in {folder}. Give a --pattern such as "
            "'{digit}_{speaker}_{take}.wav', or add a metadata.csv with a file_name column."
        )
    used = {path.resolve() for path in [*paths, *manifests, labels_path or folder]}
    if others := [path for path in files if path.resolve() not in used]:
        notes.append(
            f"Left out {len(others)} unlabelled or other file(s), such as {others[0].name}."
        )
    return _open_files(table, paths, folder, data)


def _file_column(table: Table) -> str:
    found = next(filter(None, map(table.find, _FILE_COLUMNS)), None)
    return found or table.require("file_name", "which names each row's file")


def _read_manifests(
    bases: dict[Path, Path], named: list[str], sheet: str | None
) -> tuple[Table, list[Path]]:
    """Hugging Face folders often have a manifest in each of train/ and test/."""
    tables = [read_table(manifest, [*named, *_FILE_COLUMNS], sheet) for manifest in bases]
    paths = [
        path
        for table, base in zip(tables, bases.values(), strict=True)
        for path in media.listed_files(table, _file_column(table), base)
    ]
    columns = {
        name: [cell for table in tables for cell in table.columns[table.require(name, "a label")]]
        for name in named
    }
    notes = [note for table in tables for note in table.notes]
    return replace(tables[0], columns=columns, numbers=range(len(paths)), notes=notes), paths


def _open_files(table: Table, paths: list[Path], folder: Path, data: Data) -> _Origin:
    kind = media.single_kind(paths, table.name)
    ids = [(p.relative_to(folder) if p.is_relative_to(folder) else p).as_posix() for p in paths]
    if len(set(ids)) < len(ids):
        repeated = next(a for a, b in zip(sorted(ids), sorted(ids)[1:], strict=False) if a == b)
        raise RecomboError(f"{table.name} lists {repeated} twice. Keep one row.")
    items = [media.Item(str(path), path) for path in paths]
    return _Origin(table, lambda: media.learn_media(kind, items, data.image_size), ids)


def _open_arrays(path: Path, labels_path: Path | None, data: Data, named: list[str]) -> _Origin:
    stored = arrays.read_arrays(path)
    inputs = stored.pop(arrays.input_name(stored, data.features, path))
    if labels_path and labels_path.suffix.lower() not in arrays.ARRAY_SUFFIXES:
        table = read_table(labels_path, named, data.sheet)
    else:
        if labels_path:
            stored = {"y" if k == "x" else k: v for k, v in arrays.read_arrays(labels_path).items()}
        table = arrays.label_table(stored, len(inputs), data.factors, str(labels_path or path))
    labelled = len(table) if table.columns else 0
    if labelled != len(inputs):
        raise RecomboError(
            f"{path} has {len(inputs)} rows, but {table.name} has {labelled} rows of labels. "
            "Give data.labels (--labels) a table with one row for each."
        )
    return _Origin(table, lambda: arrays.learn_array(inputs, data.image_size, str(path)))


def _texts(table: Table, column: str) -> list[str | None]:
    return [label_text(cell) for cell in table.columns[column]]


def _row_ids(table: Table) -> list[str]:
    """The table's own `id` column, if it tells every row apart."""
    column = table.find("id")
    own = list(filter(None, _texts(table, column))) if column else []
    return own if len(set(own)) == len(table) else [f"row-{n + 1}" for n in range(len(table))]


def _labelled_rows(
    origin: _Origin, texts: dict[str, list[str | None]], unlabelled: str, notes: list[str]
) -> list[int]:
    gaps = {row: f for f, cells in texts.items() for row, text in enumerate(cells) if text is None}
    examples = "; ".join(f"{origin.where(row)} ({gaps[row]})" for row in sorted(gaps)[:3])
    if len(gaps) == len(origin.table):
        raise RecomboError(f"No row has a label for every factor: {examples}. Check data.factors.")
    if gaps and unlabelled == "refuse":
        raise RecomboError(
            f"{len(gaps)} row(s) lack a label: {examples}. "
            "Label them, or set data.unlabelled: skip."
        )
    if gaps:
        notes.append(f"Skipped {len(gaps)} row(s) that lack a label, such as {examples}.")
    return [row for row in range(len(origin.table)) if row not in gaps]


def _levels(factor: str, labels: list[str], notes: list[str]) -> tuple[str, ...]:
    levels = sorted_levels(labels)
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise RecomboError(
            f"The factor {factor} has {len(levels)} level(s), such as {levels[0]!r}, and needs "
            f"2 to {MAX_LEVELS}. Choose a column of categories, or bin its values."
        )
    spellings = defaultdict(list)
    for level in levels:
        is_number = re.fullmatch(r"\d{1,12}([.,]\d+)?", level)
        plain = unicodedata.normalize("NFKC", level).casefold().rstrip(".")
        spellings[float(level.replace(",", ".")) if is_number else plain].append(level)
    for alike in spellings.values():
        if len(alike) > 1:
            how = "case" if len(set(map(str.casefold, alike))) == 1 else "how they are written"
            notes.append(
                f"{factor} has levels that differ only by {how}: {' and '.join(alike)}. "
                "They count as different levels."
            )
    return levels


def _groups(origin: _Origin, setting: str, kept: list[int], notes: list[str]) -> np.ndarray:
    column, _, expression = setting.partition(":")
    try:
        pattern = re.compile(expression or ".+")
    except re.error as error:
        raise RecomboError(
            f"data.group: {expression} is not a regular expression ({error})."
        ) from None
    texts = _texts(origin.table, origin.table.require(column, "named in data.group"))
    groups, unmatched = [], []
    for row in kept:
        if not (text := texts[row]):
            raise RecomboError(f"{origin.where(row)}: {column} is empty. Give each row its group.")
        match = pattern.search(text)
        group = match and match.group(min(pattern.groups, 1))
        groups.append(group or _UNMATCHED)
        if not group:
            unmatched.append(text)
    if len(unmatched) == len(kept):
        raise RecomboError(
            f"data.group: {expression} matches no {column}, such as {unmatched[0]!r}. Mend it."
        )
    if unmatched:
        notes.append(
            f"data.group: {expression} does not match {column} in {len(unmatched)} row(s), such "
            f"as {unmatched[0]!r}. They form one group, so that no subject can cross splits."
        )
    return np.array(groups, object)


def _sides(origin: _Origin, column: str, kept: list[int]) -> np.ndarray:
    texts = _texts(origin.table, origin.table.require(column, "named in split.column"))
    sides = []
    for row in kept:
        word = (texts[row] or "").lower().partition("_")[0]
        sides.append(_SIDES.get(word, word))
        if sides[-1] not in ("train", "val", "test"):
            raise RecomboError(
                f"{origin.where(row)}: {column} is {texts[row] or ''!r}. Write train, val or test."
            )
    return np.array(sides, object)
