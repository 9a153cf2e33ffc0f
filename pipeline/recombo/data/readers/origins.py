"""Finds the table of labels in a user's file or folder, and the way to convert its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from recombo.core.errors import RecomboError
from recombo.core.settings import Data
from recombo.data.kinds.document import WIDTH, hashed
from recombo.data.lazy import AnyRows, LazyItems, collect
from recombo.data.readers import arrays, media, originals
from recombo.data.readers.features import apply_features, learn_features, matching
from recombo.data.readers.parquet_tables import PARQUET_SUFFIXES, ParquetTables
from recombo.data.readers.table import FILE_COLUMNS, Table
from recombo.data.readers.table_files import TABLE_SUFFIXES, read_table
from recombo.data.schema import InputSpec


@dataclass(frozen=True)
class Origin:
    """Labels are checked first; `convert`, which may be slow, runs only if they pass."""

    table: Table
    convert: Callable[[], tuple[InputSpec, AnyRows]]
    ids: list[str] | None = None
    originals: Callable[[InputSpec], LazyItems | None] = lambda spec: None

    def where(self, row: int) -> str:
        return self.ids[row] if self.ids else self.table.where(row)


def open_origin(path: Path, data: Data, named: list[str], study: Path, notes: list[str]) -> Origin:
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
    if (
        path.suffix.lower() in PARQUET_SUFFIXES
        and (files := ParquetTables([path], str(path))).is_large
    ):
        return _open_large(files, path.parent, data, named, notes)
    return _open_table(read_table(path, named, data.sheet), path.parent, data, named, notes)


def _embedded_column(table: Table, data: Data) -> str | None:
    embedded = media.embedded_columns(table)
    if data.features and (embedded or table.find("file_name")):
        chosen = matching(list(table.columns), data.features, table.name)
        embedded = [name for name in embedded if name in chosen]
    if len(embedded) > 1:
        raise RecomboError(
            f"{table.name} has files in {', '.join(embedded)}. Name one in data.features."
        )
    return embedded[0] if embedded else None


def _open_large(
    files: ParquetTables, folder: Path, data: Data, named: list[str], notes: list[str]
) -> Origin:
    """The labels are read whole, and the inputs a part at a time. The first part names them."""
    first = next(files.parts())
    for name in named:
        first.require(name, "named in params.yaml")
    if data.text:
        return _open_table(files.whole([*named, "id", data.text]), folder, data, named, notes)
    embedded = _embedded_column(first, data)
    if not embedded and first.find("file_name") and not data.features:
        return _open_table(files.whole([*named, "file_name"]), folder, data, named, notes)

    def features() -> tuple[InputSpec, AnyRows]:
        spec, head = _open_table(first, folder, data, named, notes).convert()
        rest = (apply_features(part, spec) for part in islice(files.parts(), 1, None))
        return spec, collect(chain([head], rest))

    if embedded:
        return _open_table(files.whole([*named, "id", embedded]), folder, data, named, notes)
    return Origin(files.whole([*named, "id"]), features)


def _open_table(
    table: Table, folder: Path, data: Data, named: list[str], notes: list[str]
) -> Origin:
    if data.text:
        cells = table.columns[table.require(data.text, "named in data.text")]
        texts = [str(cell or "") for cell in cells]
        spec = InputSpec("document", (WIDTH,), {"column": data.text})
        return Origin(
            table, lambda: (spec, hashed(texts, spec)), None, lambda _: originals.of_texts(texts)
        )
    if embedded := _embedded_column(table, data):
        items = media.embedded_items(table, embedded, folder)
        kind = media.sniff_kind(items[0])
        return _of_items(table, kind, items, data, None)
    if table.find("file_name") and not data.features:
        return _open_files(
            table, media.listed_files(table, table.file_column(), folder), folder, data
        )
    taken = {table.find(name) or name for name in named}
    return Origin(table, lambda: learn_features(table, data.features, taken, data.decimal, notes))


def _open_folder(
    folder: Path, labels_path: Path | None, data: Data, named: list[str], notes: list[str]
) -> Origin:
    files = media.files_under(folder)
    found = [path for path in files if media.kind_of(path)]
    shards = [path for path in files if path.suffix.lower() == ".parquet"]
    manifests = [
        p for p in files if p.stem.lower() == "metadata" and p.suffix.lower() in TABLE_SUFFIXES
    ]
    if shards and not found:
        tables = ParquetTables(shards, str(folder))
        if tables.is_large:
            return _open_large(tables, folder, data, named, notes)
        return _open_table(tables.whole(), folder, data, named, notes)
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


def _read_manifests(
    bases: dict[Path, Path], named: list[str], sheet: str | None
) -> tuple[Table, list[Path]]:
    """Hugging Face folders often have a manifest in each of train/ and test/."""
    tables = [read_table(manifest, [*named, *FILE_COLUMNS], sheet) for manifest in bases]
    paths = [
        path
        for table, base in zip(tables, bases.values(), strict=True)
        for path in media.listed_files(table, table.file_column(), base)
    ]
    columns = {
        name: [cell for table in tables for cell in table.columns[table.require(name, "a label")]]
        for name in named
    }
    notes = [note for table in tables for note in table.notes]
    return replace(tables[0], columns=columns, numbers=range(len(paths)), notes=notes), paths


def _open_files(table: Table, paths: list[Path], folder: Path, data: Data) -> Origin:
    kind = media.single_kind(paths, table.name)
    ids = [(p.relative_to(folder) if p.is_relative_to(folder) else p).as_posix() for p in paths]
    if len(set(ids)) < len(ids):
        repeated = next(a for a, b in zip(sorted(ids), sorted(ids)[1:], strict=False) if a == b)
        raise RecomboError(f"{table.name} lists {repeated} twice. Keep one row.")
    items = [media.Item(str(path), path) for path in paths]
    return _of_items(table, kind, items, data, ids)


def _of_items(
    table: Table, kind: str, items: list[media.Item], data: Data, ids: list[str] | None
) -> Origin:
    whole = partial(originals.of_items, [i.content for i in items], [i.name for i in items])
    return Origin(table, lambda: media.learn_media(kind, items, data.image_size), ids, whole)


def _open_arrays(path: Path, labels_path: Path | None, data: Data, named: list[str]) -> Origin:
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
    return Origin(
        table,
        lambda: arrays.learn_array(inputs, data.image_size, str(path)),
        None,
        partial(originals.of_array, inputs),
    )
