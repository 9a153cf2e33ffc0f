"""Loads training data from the files that the settings name, and lists those files for DVC."""

import math
import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from recombo.core.errors import RecomboError
from recombo.core.sections import Data
from recombo.data.dataset import Dataset
from recombo.data.duplicates import conversion_collisions, first_occurrence
from recombo.data.kinds import KINDS
from recombo.data.lazy import LazyItems
from recombo.data.limits import check_width
from recombo.data.loading.non_data import flag_non_data, refuse_repeated_subjects
from recombo.data.readers import czsl
from recombo.data.readers import labels as labelling
from recombo.data.readers.annotated import ZARR_SUFFIX
from recombo.data.readers.arrays import ARRAY_SUFFIXES
from recombo.data.readers.folders import files_under, open_path
from recombo.data.readers.media import with_files_if_present, with_texts
from recombo.data.readers.source import Source
from recombo.data.readers.table import Request, Table
from recombo.data.schema import Samples, Schema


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
        return with_texts(source, data.text, "named in data.text")
    return with_files_if_present(source, request)


def load_dataset(data: Data, split_column: str | None, study: Path) -> Dataset:
    """Read and convert the training data. Paths are relative to the folder `study`."""
    labelling.check_factor_names(data.all_factor_names)
    request = build_request(data, split_column)
    source = replace(open_source(data, request, study), non_feature_columns=request.columns)
    if source.table is None:
        raise RecomboError(
            f"{source.name} has {len(source)} rows, and no array called {data.factors[0]}. "
            "Give data.labels (--labels) a table with one row for each."
        )
    if source.locations and len(set(source.ids or ())) < len(source):
        repeated = Counter(source.ids or ()).most_common(1)[0][0]
        raise RecomboError(f"{source.table.name} lists {repeated} twice. Keep one row.")
    dataset = build_dataset(source, source.table, data, split_column)
    if source.reading.get("layout") == czsl.LAYOUT:
        return _without_copies_of_test_rows(dataset)
    return dataset


def _without_copies_of_test_rows(dataset: Dataset) -> Dataset:
    """A published split is not the user's to mend, so its leaks are removed and not refused."""
    if dataset.split_column is None or dataset.originals is None:
        return dataset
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
    source: Source, table: Table, data: Data, split_column: str | None = None, min_levels: int = 2
) -> Dataset:
    """Read the labels from `table` and convert the inputs in `source`.

    The labels are validated first, because the conversion can be slow.
    """
    notes = list(source.notes)
    factors, labels = labelling.read_labels(source, table, data, min_levels, notes)
    is_labelled = (labels >= 0).all(1)
    unordered = labelling.find_unordered(factors, labels[is_labelled], data)
    labels = unordered.canonical(labels)
    is_partly_labelled = (labels >= 0).any(1) & ~is_labelled
    labelled_rows = np.flatnonzero(is_labelled)
    groups = ids = unique_ids(source)
    if data.grouping:
        groups = labelling.read_groups(source, table, data.grouping, labelled_rows, notes)
        is_partly_labelled &= groups.astype(bool)
    sessions = splits = None
    if data.session:
        sessions = labelling.read_sessions(source, table, data.session, labelled_rows)
    if split_column:
        splits = labelling.read_splits(source, table, split_column, labelled_rows)
        is_partly_labelled &= (splits == "train") | (splits == "val")
    partly_labelled_rows = np.flatnonzero(is_partly_labelled)

    kind = next((kind for kind in KINDS.values() if kind.matches_dataset(source, data)), None)
    if kind is None:
        raise RecomboError(f"{source.where(0)} is not in a supported image or audio format.")
    spec, inputs = kind.fit_convert(replace(source, labels=labels), data, notes)
    check_width(math.prod(spec.shape))
    flag_non_data(source, inputs, spec, notes)
    reading = {**source.reading, **spec.options.get("reading", {})}
    spec = replace(spec, options={**spec.options, "reading": reading})
    unscored = len(data.known) + len(data.nuisance)
    schema = Schema(
        factors,
        spec,
        nuisance=unscored,
        known=len(data.known),
        session=data.session,
        unordered=unordered,
    )
    samples = Samples(schema, ids, groups[:, None], labels, inputs, sessions=sessions)

    if not data.group:
        refuse_repeated_subjects(source, samples, bool(data.features))
    originals = kind.originals(source, spec)
    if originals is not None:
        if pairs := conversion_collisions(inputs, originals):
            examples = "; ".join(f"{ids[first]} and {ids[second]}" for first, second in pairs[:3])
            notes.append(f"Some inputs differ, but are identical once converted: {examples}.")
        originals = originals[np.concatenate([labelled_rows, partly_labelled_rows])]
    return Dataset(
        samples if is_labelled.all() else samples.take(labelled_rows),
        None if splits is None else splits[labelled_rows],
        notes,
        originals,
        samples.take(partly_labelled_rows) if len(partly_labelled_rows) else None,
    )


def unique_ids(source: Source) -> np.ndarray:
    """Return the file names or the table's id column if unique, and otherwise row numbers."""
    ids = source.ids or source.id_column_values() or ()
    is_unique = len(set(ids) - {""}) == len(source)
    return np.array(ids if is_unique else source.numbered_ids(), object)


def extra_dependencies(data: Data, study: Path) -> list[Path]:
    """Return the data files that DVC would miss by tracking only `data.path`.

    These are files that a manifest lists outside `data.path`, and files in symlinked folders,
    which DVC does not follow. A folder is returned in place of its files if it holds little else.
    """
    if data.path is None or data.outcome:
        return []
    if Path(data.path).suffix.lower() in {*ARRAY_SUFFIXES, ZARR_SUFFIX}:
        return []
    root = Path(os.path.normpath(study / Path(data.path).expanduser()))
    request = build_request(data)
    files = files_under(root) if root.is_dir() else []
    if not (data.text or data.pattern):
        # The `generate` stage reports any problem with the data.
        with suppress(RecomboError):
            # Read the whole table only if its first rows name files.
            if _input_paths(data, replace(request, first_batch_only=True), study):
                files += _input_paths(data, request, study)
    files_by_folder = defaultdict(set)
    for file in files:
        files_by_folder[file.parent].add(file)
    dependencies = []
    for folder, data_files in sorted(files_by_folder.items()):
        if _is_inside_without_symlinks(folder, root):
            continue
        entries = list(folder.iterdir())
        is_mostly_data = 2 * len(data_files) >= len(entries) and not any(map(Path.is_dir, entries))
        if is_mostly_data and folder.resolve() != study.resolve():
            dependencies.append(folder)
        else:
            dependencies += sorted(data_files)
    return dependencies


def _is_inside_without_symlinks(folder: Path, root: Path) -> bool:
    if not folder.is_relative_to(root):
        return False
    return folder.resolve() == root.resolve() / folder.relative_to(root)


def _input_paths(data: Data, request: Request, study: Path) -> list[Path]:
    items = open_source(data, request, study).items or ()
    return [item for item in items if isinstance(item, Path)]
