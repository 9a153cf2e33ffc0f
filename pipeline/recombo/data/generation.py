"""Makes and audits the splits of each repeat, for a built-in task or a user's data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recombo.core.sections import Split
from recombo.core.settings import Settings
from recombo.data import tasks
from recombo.data.loading.files import load_dataset
from recombo.data.loading.outcomes import load_outcomes
from recombo.data.loading.possible import with_prompt
from recombo.data.order import with_order
from recombo.data.readers.media import read_pairs
from recombo.data.readers.table import SideBySide
from recombo.data.schema import FINAL_FIT, PARTLY_LABELLED, UNUSED, Dataset, Samples
from recombo.data.splitting.audit import (
    audit,
    audit_outcomes,
    describe_splits,
    inspect_rows,
    mirror_notes,
)
from recombo.data.splitting.outcomes import PENDING, split_outcomes
from recombo.data.splitting.sequences import split_pairs
from recombo.data.splitting.splitter import split_dataset

_DIGIT_TASKS = {
    "overlapping-digits": tasks.overlapping_digits,
    "colored-digits": tasks.colored_digits,
}


class GeneratedSplits(NamedTuple):
    """The splits of one repeat, and their statistics and notes for audit.json."""

    splits: dict[str, Samples]
    facts: dict[str, Any]


def generate_repeats(
    settings: Settings,
    study: Path,
    possible: Path | None = None,
    side_by_side: SideBySide | None = None,
) -> Iterator[GeneratedSplits]:
    """Reads the data once, and splits it with each repeat's seed. `study` is the study folder."""
    data = settings.data
    generators = (np.random.default_rng(settings.seed + r) for r in range(settings.repeats))
    if data.train and data.test:
        train = read_pairs(study / Path(data.train).expanduser(), encoding=data.encoding)
        test = read_pairs(study / Path(data.test).expanduser(), encoding=data.encoding)
        for random in generators:
            yield GeneratedSplits(*split_pairs(train, test, random))
    elif data.task and data.task.startswith("scan-"):
        for random in generators:
            train, test = tasks.scan_files(data.task.removeprefix("scan-"), random)
            yield GeneratedSplits(*split_pairs(train, test, random))
    elif data.task == "colored-shapes":
        for random in generators:
            yield _audit_and_describe(tasks.colored_shapes(data.rows, random))
    elif data.task == "compound-words":
        note = "Each combination is one string, so test_seen repeats the training rows."
        for random in generators:
            splits = tasks.compound_words(random)
            yield _audit_and_describe(splits, [note], test_seen_repeats_train=True)
    elif data.task:
        source = tasks.load_source(data.source, study)
        for random in generators:
            yield _audit_and_describe(_DIGIT_TASKS[data.task](source, data.rows, random))
    else:
        load = load_outcomes if data.outcome else partial(load_dataset, side_by_side=side_by_side)
        dataset = with_declarations(load(data, settings.split.column, study), settings, possible)
        yield from split_repeats(dataset, settings)


def with_declarations(dataset: Dataset, settings: Settings, possible: Any) -> Dataset:
    """Adds the order of the levels and the prompt to the schema."""
    if settings.data.outcome:
        return dataset
    schema, notes = dataset.samples.schema, list[str]()
    if settings.embed.prompt is not None:
        schema, notes = with_prompt(schema, settings.embed.prompt, possible)
    schema = with_order(schema, settings.data.ordered, list(settings.data.bins))
    partly = dataset.partly_labelled
    return replace(
        dataset,
        samples=replace(dataset.samples, schema=schema),
        partly_labelled=None if partly is None else replace(partly, schema=schema),
        notes=dataset.notes + notes,
    )


def split_repeats(dataset: Dataset, settings: Settings) -> Iterator[GeneratedSplits]:
    """Splits the user's data with each repeat's seed."""
    generators = (np.random.default_rng(settings.seed + r) for r in range(settings.repeats))
    if settings.data.outcome:
        yield from (_split_outcomes(dataset, settings.split, random) for random in generators)
        return
    duplicates, warnings = inspect_rows(dataset.samples)
    for random in generators:
        splits, notes = split_dataset(dataset, settings.split, random), dataset.notes + warnings
        if unused := len(splits[UNUSED]):
            notes.append(
                f"{unused} row(s) are in no split: their group or duplicate belongs to a split "
                "that may not hold their combination. They are in unused.parquet."
            )
        generated = _audit_and_describe(splits, notes)
        if dataset.partly_labelled:
            generated.splits[PARTLY_LABELLED] = dataset.partly_labelled
        generated.facts["duplicates"] = duplicates
        _note_mirrors(generated, dataset.samples, FINAL_FIT)
        yield generated


def _split_outcomes(dataset: Dataset, split: Split, random: np.random.Generator) -> GeneratedSplits:
    splits, notes = split_outcomes(dataset, split, random), list(dataset.notes)
    audit_outcomes(splits["train"], splits["test_unseen"])
    if unused := len(splits[UNUSED]):
        notes.append(
            f"{unused:,} row(s) are neither trained on nor tested, because they share a "
            "combination or a group with the other side. They are in unused.parquet."
        )
    facts = {
        "rows": {name: len(rows) for name, rows in splits.items()},
        "combinations": {name: len(np.unique(r.labels, axis=0)) for name, r in splits.items()},
        "notes": notes,
    }
    assert dataset.partly_labelled is not None
    generated = GeneratedSplits(splits | {PENDING: dataset.partly_labelled}, facts)
    _note_mirrors(generated, dataset.samples, ["train"])
    return generated


def _note_mirrors(
    generated: GeneratedSplits, rows: Samples, training_splits: Sequence[str]
) -> None:
    held_out = generated.splits["test_unseen"].crossed
    training = np.concatenate([generated.splits[name].crossed.labels for name in training_splits])
    if notes := mirror_notes(rows.crossed, training, held_out.labels):
        generated.facts["notes"] += notes
        generated.facts["has_mirrors"] = True


def _audit_and_describe(
    splits: dict[str, Samples], notes: Sequence[str] = (), test_seen_repeats_train: bool = False
) -> GeneratedSplits:
    audit(splits, test_seen_repeats_train)
    facts = describe_splits(splits)
    facts |= {"duplicates": 0, "notes": list(notes)}
    if not len(splits["val_unseen"]):
        facts["notes"].append(
            "The grid, or the number of rows or groups, is too small for validation combinations, "
            "so nothing is tuned: the study uses the default λ and α and no search, and selects "
            "the method that usually does best, unless params.yaml says otherwise."
        )
    return GeneratedSplits(splits, facts)
