"""Loads the files that the settings name, lists them for DVC, and converts new inputs alike."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from recombo.core.errors import RecomboError
from recombo.core.sections import Data
from recombo.data import parquet
from recombo.data.kinds import KINDS
from recombo.data.kinds.base import Kind
from recombo.data.lazy import AnyRows, LazyItems, blocks
from recombo.data.leaks import first_occurrence, subject_effect
from recombo.data.readers import labels as labelling
from recombo.data.readers import media
from recombo.data.readers.arrays import ARRAY_SUFFIXES
from recombo.data.readers.cells import cell_text, is_numeric, is_text, label_text, map_cells
from recombo.data.readers.features import columns_of
from recombo.data.readers.folders import CZSL_LAYOUT, files_under, open_path
from recombo.data.readers.objects import open_object
from recombo.data.readers.table import Request, SideBySide, Source, Table
from recombo.data.readers.table_files import TABLE_READERS, read_all_rows, suffix_of
from recombo.data.schema import Dataset, InputSpec, Originals, Samples, Schema

# The most rows that are checked for repeated subjects.
_MAX_SUBJECT_ROWS = 100_000
# An id such as mouse7_3 may name the subject before its last separator.
_PREFIX = r"^(.+)[_/-]"
# A table with more columns of whole numbers than this holds counts, and not ids.
_MAX_WHOLE_COLUMNS = 20
# The `subject_effect` at which a fit is refused. It is higher for a column that is a feature.
_MIN_EFFECT, _MIN_FEATURE_EFFECT = 0.2, 0.6


def build_request(data: Data, split_column: str | None = None) -> Request:
    """Describe to the readers which columns and file types the settings lead them to expect."""
    group_column = (data.grouping or "").partition(":")[0]
    others = (group_column, data.session, split_column, data.text)
    columns = [*data.all_factor_names, *data.outcome, *filter(None, others)]
    suffix_sets = [] if data.text else [kind.suffixes for kind in KINDS.values()]
    # The suffix of `data.pattern` distinguishes the inputs from other files in the same folder.
    pattern_suffix = Path(data.pattern or "").suffix.lower()
    matching_sets = [suffixes for suffixes in suffix_sets if pattern_suffix in suffixes]
    suffixes = frozenset[str]().union(*(matching_sets or suffix_sets))

    def recognises(content: bytes) -> bool:
        return any(kind.recognises(content) for kind in KINDS.values())

    return Request(columns, data.features, data.sheet, data.encoding, suffixes, recognises)


def open_source(data: Data, request: Request, study: Path) -> Source:
    """Open `data.path`, relative to the study folder, without converting the inputs."""
    assert data.path is not None
    path = study / Path(data.path).expanduser()
    labels = study / Path(data.labels).expanduser() if data.labels else None
    source = open_path(path, request, data.all_factor_names, data.pattern, labels)
    if data.text:
        return media.with_texts(source, data.text, "named in data.text")
    return media.with_files_if_present(source, request)


def load_dataset(
    data: Data,
    split_column: str | None,
    study: Path,
    side_by_side: SideBySide | None = None,
    spec: InputSpec | None = None,
) -> Dataset:
    """Read and convert the training data, whose paths start at `study`. See `build_dataset`."""
    labelling.check_factor_names(data.all_factor_names)
    request = build_request(data, split_column)
    source = open_source(data, request, study)
    source = replace(source, non_feature_columns=request.columns, side_by_side=side_by_side)
    if source.table is None:
        raise RecomboError(
            f"{source.name} has {len(source)} rows, and no array called {data.factors[0]}. "
            "Give data.labels (--labels) a table with one row for each."
        )
    if source.items and source.ids and len(set(source.ids)) < len(source):
        repeated = Counter(source.ids).most_common(1)[0][0]
        raise RecomboError(f"{source.table.name} lists {repeated} twice. Keep one row.")
    dataset = build_dataset(source, source.table, data, split_column, spec=spec)
    if source.reading.get("layout") != CZSL_LAYOUT or dataset.split_column is None:
        return dataset
    # A published split is not the user's to mend, so its leaks are removed and not refused.
    firsts, is_test = first_occurrence(dataset.samples.inputs), dataset.split_column == "test"
    kept = np.flatnonzero(is_test | ~np.isin(firsts, firsts[is_test]))
    if len(kept) == len(firsts):
        return dataset
    note = f"Left out {len(firsts) - len(kept):,} training image(s) that are copies of test images."
    originals = cast(LazyItems, dataset.originals)[kept]
    return Dataset(
        dataset.samples.take(kept), dataset.split_column[kept], [*dataset.notes, note], originals
    )


def build_dataset(
    source: Source,
    table: Table,
    data: Data,
    split_column: str | None = None,
    min_levels: int = 2,
    spec: InputSpec | None = None,
) -> Dataset:
    """Read the labels from `table` and convert the inputs in `source`.

    The labels are validated first, because the conversion can be slow. Given the `spec` of an
    earlier conversion, it skips that: the rows then have their originals, but no inputs.
    """
    notes = source.all_notes.copy()
    factors, labels = labelling.read_labels(table, data, min_levels, notes)
    is_labelled = (labels >= 0).all(1)
    unordered = labelling.find_unordered(factors, labels[is_labelled], data)
    labels = unordered.canonical(labels)
    is_partly_labelled = (labels >= 0).any(1) & ~is_labelled
    labelled_rows = np.flatnonzero(is_labelled)
    groups = ids = unique_ids(source)
    if data.grouping:
        groups = labelling.read_groups(table, data.grouping, labelled_rows, notes)
        is_partly_labelled &= groups.astype(bool)
    sessions = splits = None
    if data.session:
        sessions = labelling.read_filled(
            table, data.session, "named in data.session", labelled_rows
        )
    if split_column:
        splits = labelling.read_splits(table, split_column, labelled_rows)
        is_partly_labelled &= (splits == "train") | (splits == "val")
    partly_labelled_rows = np.flatnonzero(is_partly_labelled)

    kind = next((kind for kind in KINDS.values() if kind.matches_dataset(source, data)), None)
    if kind is None:
        raise RecomboError(f"{source.where(0)} is not in a supported image or audio format.")
    inputs = np.zeros((len(source), 0))
    if is_converted := spec is None:
        spec, inputs = kind.fit_convert(replace(source, labels=labels, notes=notes), data)
        _find_blank_rows(source, inputs, kind, notes)
        reading = {**source.reading, **spec.options.get("reading", {})}
        spec = replace(spec, options={**spec.options, "reading": reading})
    known, unscored = len(data.known), len(data.known) + len(data.nuisance)
    schema = Schema(
        factors, spec, nuisance=unscored, known=known, session=data.session, unordered=unordered
    )
    samples = Samples(schema, ids, groups[:, None], labels, inputs, sessions=sessions)

    if is_converted and source.table and not data.group:
        _refuse_repeated_subjects(source, source.table, samples, bool(data.features))
    originals = kind.originals(source, spec)
    if originals is not None:
        originals = originals[np.concatenate([labelled_rows, partly_labelled_rows])]
    return Dataset(
        samples if is_labelled.all() else samples.take(labelled_rows),
        None if splits is None else splits[labelled_rows],
        notes,
        originals,
        samples.take(partly_labelled_rows) if len(partly_labelled_rows) else None,
    )


def _find_blank_rows(source: Source, rows: AnyRows, kind: Kind, notes: list[str]) -> np.ndarray:
    """Return a mask, (n_rows,), of the inputs that hold nothing to predict from, with a note."""
    is_blank = np.concatenate([kind.is_blank(block) for block in blocks(rows)])
    if is_blank.any():
        example = media.item_name(source, int(is_blank.argmax()))
        notes.append(f"{is_blank.sum()} row(s) {kind.blank_description}, such as {example}.")
    return is_blank


def _refuse_repeated_subjects(
    source: Source, table: Table, samples: Samples, are_named: bool
) -> None:
    """Raises if the rows that share a value of some column are more alike than their labels say."""
    columns = columns_of(samples.schema.input) if source.feature_table else []
    # A feature of categories or whole numbers may be an id, if there are measurements beside it.
    rows = np.nan_to_num(np.asarray(samples.subsample(1000).inputs)) if columns else np.zeros(1)
    is_whole, start, ids = (rows == rows.round()).all(0, keepdims=True).ravel(), 0, {}
    for column in columns:
        if column.categories or (column.is_scalar and is_whole[start]):
            ids[column.name] = range(start, start + column.width)
        start += column.width
    ids = ids if len(ids) <= min(_MAX_WHOLE_COLUMNS, len(columns) - 1) else {}
    used = {*map(table.find, source.non_feature_columns), *(column.name for column in columns)}
    head = table.head()
    names = [name for name in head if name not in used or (name in ids and not are_named)]
    names = [name for name in names if is_text(head[name]) or is_numeric(head[name])]
    batches = takewhile(lambda pair: pair[0] < _MAX_SUBJECT_ROWS, table.iter_batches(names))
    parts = [{name: map_cells(batch[name], label_text) for name in names} for _, batch in batches]
    skipped = [index for indices in ids.values() for index in indices]
    for name in names:
        texts = pd.Series(np.concatenate([part[name] for part in parts]), dtype=object)
        candidates = [(name, name, texts)]
        if (prefixes := texts.str.extract(_PREFIX, expand=False)).nunique() < texts.nunique():
            candidates.append((f"start of {name}", f"{name}:{_PREFIX}", prefixes))
        for what, setting, groups in candidates:
            subjects = np.where(
                samples.labels[: len(groups)].min(1) >= 0, groups.factorize()[0], -1
            )
            effect = subject_effect(subjects, samples.labels.clip(min=0), samples.inputs, skipped)
            if effect >= (_MIN_FEATURE_EFFECT if what in ids else _MIN_EFFECT):
                raise RecomboError(
                    f"Rows with the same {what}, such as {groups.mode()[0]!r:.40}, are alike, like "
                    "repeats of one subject. Training and testing on them both would inflate the "
                    f"scores. Set data.group (--group, or `groups` in Python) to {setting!r}. If "
                    "new rows will be of these same ones, set it to 'none'."
                )


def unique_ids(source: Source) -> np.ndarray:
    """Return the file names or the table's id column if unique, and otherwise row numbers."""
    ids = source.ids or source.id_column_values() or ()
    is_unique = all(ids) and len(set(ids)) == len(source)
    return np.array(ids if is_unique else source.numbered_ids(), object)


def extra_dependencies(data: Data, study: Path) -> list[Path]:
    """Return the data files that DVC would miss by tracking only `data.path`.

    These are files that a manifest lists outside `data.path`, and files in symlinked folders,
    which DVC does not follow. A folder is returned in place of its files if it holds little else.
    """
    if data.path is None or data.outcome or Path(data.path).suffix.lower() in ARRAY_SUFFIXES:
        return []
    root = Path(os.path.normpath(study / Path(data.path).expanduser()))
    request = build_request(data)
    files = files_under(root) if root.is_dir() else []
    if not (data.text or data.pattern):
        # The `generate` stage reports any problem with the data.
        with suppress(RecomboError):
            # Read the whole table only if its first rows name files.
            if _input_paths(data, replace(request, max_batches=1), study):
                files += _input_paths(data, request, study)
    files_by_folder = defaultdict(set)
    for file in files:
        files_by_folder[file.parent].add(file)
    dependencies = []
    for folder, data_files in sorted(files_by_folder.items()):
        is_inside = folder.is_relative_to(root)
        if is_inside and folder.resolve() == root.resolve() / folder.relative_to(root):
            continue
        entries = list(folder.iterdir())
        is_mostly_data = 2 * len(data_files) >= len(entries) and not any(map(Path.is_dir, entries))
        is_whole = is_mostly_data and folder.resolve() != study.resolve()
        dependencies += [folder] if is_whole else sorted(data_files)
    return dependencies


def _input_paths(data: Data, request: Request, study: Path) -> list[Path]:
    items = open_source(data, request, study).items or ()
    return [item for item in items if isinstance(item, Path)]


@dataclass(frozen=True)
class Inputs:
    """New rows without labels, converted in the same way as the training rows."""

    ids: Sequence[Any]
    stored: AnyRows  # (rows, *shape), unscaled, as a split would store them
    is_blank: np.ndarray  # (rows,): whether a row holds nothing to predict from
    originals: Originals | None = None
    index: Any = None  # The index of the data frame, if the rows came in one.
    notes: list[str] = field(default_factory=list)  # Warnings for the user.
    table: Table | None = None  # The rows' named columns, if they have any.


def convert_inputs(inputs: Any, spec: InputSpec, reads_paths: bool = True) -> Inputs:
    """Convert a path, DataFrame, array, AnnData, list of items or single item to `spec`.

    With `reads_paths=False`, inputs that name a file on this machine are never opened.
    """
    kind = KINDS[spec.kind]
    reading = spec.options.get("reading", {})
    request = Request(
        columns=kind.expected_columns(spec),
        features=[reading[key] for key in ("array", "column") if key in reading],
        sheet=reading.get("sheet"),
        encoding=reading.get("encoding"),
        suffixes=kind.suffixes,
        recognises=kind.recognises,
        for_prediction=True,
        keeps_blank_rows=kind.keeps_blank_rows,
    )
    if isinstance(inputs, np.ndarray) and inputs.ndim == 0:
        inputs = inputs.item()
    if not _is_path(inputs, kind, reads_paths):
        source = open_object(inputs, request, Path() if reads_paths else None)
    elif not reads_paths:
        raise media.paths_forbidden_error("The input is a path")
    else:
        path = Path(os.path.expanduser(inputs))
        is_file = os.path.isfile(path)
        if is_file and path.suffix.lower() == ".parquet" and parquet.is_split_file(path):
            return _read_split(path, spec)
        kind_source = kind.open_file(path, request, spec) if is_file else None
        source = open_path(path, request) if kind_source is None else kind_source
    # Notes on how a file was read are for `recombo check`, unless a row gets no prediction.
    notes = list(source.table.left_out if source.table else ())
    source = replace(kind.select_inputs(source, request, spec), notes=notes)
    rows = kind.convert(source, spec)
    is_blank = _find_blank_rows(source, rows, kind, notes)
    # Keep the ids unchanged, even duplicates, so that predictions can be joined to their rows.
    ids = source.given_ids() or source.numbered_ids()
    return Inputs(
        ids, rows, is_blank, kind.originals(source, spec), source.index, notes, source.table
    )


def _is_path(inputs: Any, kind: Kind, reads_paths: bool) -> bool:
    """Return whether `inputs` is a path. For text kinds, a string may instead be the input."""
    if isinstance(inputs, str) and not inputs:
        return False
    if not (isinstance(inputs, str) and kind.accepts_text):
        return isinstance(inputs, str | os.PathLike)
    if not reads_paths or "\0" in inputs:
        return False
    data_suffixes = {*TABLE_READERS, *ARRAY_SUFFIXES}
    is_file_name = re.fullmatch(r"\S+", inputs) and suffix_of(Path(inputs)) in data_suffixes
    has_shards = os.path.isdir(inputs) and any(Path(inputs).glob("*.parquet"))
    return bool(is_file_name or has_shards or os.path.isfile(inputs))


def _read_split(path: Path, spec: InputSpec) -> Inputs:
    """Read a split file written by recombo, whose inputs must already match `spec`."""

    def conversion(input_spec: InputSpec) -> tuple[Any, ...]:
        return input_spec.kind, input_spec.shape, {**input_spec.options, "reading": None}

    schema = parquet.read_schema(path)
    file_spec = schema.input
    if conversion(file_spec) != conversion(spec):
        raise RecomboError(
            f"{path} holds {file_spec.kind} inputs of shape {file_spec.shape}, converted for "
            f"another study. This model takes {spec.kind} of shape {spec.shape}: give it the raw "
            "files."
        )
    table = read_all_rows(path, Request())
    ids = list(table.texts("id", cell_text))
    columns = table.columns([name for name in ("id", *schema.factors) if name in table.names])
    if schema.session and parquet.SESSION_COLUMN in table.names:
        columns[schema.session] = table.column(parquet.SESSION_COLUMN)
    table = table.with_columns(columns)
    # The study has scored every row of its splits, so none counts as blank.
    return Inputs(ids, parquet.read_inputs(path), np.zeros(len(ids), bool), table=table)
