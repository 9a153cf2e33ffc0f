"""Makes and audits the splits of each repeat, for a built-in task or a user's data."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recombo.core.settings import Settings
from recombo.data.readers.load import load_dataset
from recombo.data.readers.pairs import Pair, read_pairs
from recombo.data.schema import PARTLY_LABELLED, Samples
from recombo.data.splitting.audit import audit
from recombo.data.splitting.inspection import describe_splits, duplicate_count, oddities
from recombo.data.splitting.sequences import split_pairs
from recombo.data.splitting.splitter import split_dataset
from recombo.data.tasks.digits import colored_digits, overlapping_digits
from recombo.data.tasks.scan import scan_files
from recombo.data.tasks.shapes import colored_shapes
from recombo.data.tasks.sources import load_source
from recombo.data.tasks.words import compound_words

_DIGIT_TASKS = {"overlapping-digits": overlapping_digits, "colored-digits": colored_digits}


@dataclass(frozen=True)
class Generated:
    splits: dict[str, Samples]
    facts: dict[str, Any]


def generate_repeats(settings: Settings, study: Path) -> Iterator[Generated]:
    """Reads the data once, and splits it anew with each repeat's seed."""
    data = settings.data
    randoms = (np.random.default_rng(settings.seed + r) for r in range(settings.repeats))
    if data.train and data.test:
        files = [
            read_pairs(study / Path(name).expanduser(), encoding=data.encoding)
            for name in (data.train, data.test)
        ]
        yield from (_sequences(files[0], files[1], random) for random in randoms)
    elif data.task and data.task.startswith("scan-"):
        for random in randoms:
            yield _sequences(*scan_files(data.task.removeprefix("scan-"), random), random)
    elif data.task == "colored-shapes":
        yield from (_audited(colored_shapes(data.rows, random), []) for random in randoms)
    elif data.task == "compound-words":
        note = "Each combination is one string, so test_seen repeats the training rows."
        for random in randoms:
            yield _audited(compound_words(random), [note], one_input_a_combination=True)
    elif data.task:
        source = load_source(data.source, study)
        for random in randoms:
            yield _audited(_DIGIT_TASKS[data.task](source, data.rows, random), [])
    else:
        dataset = load_dataset(data, settings.split.column, study)
        notes = dataset.notes + oddities(dataset.samples)
        duplicates = duplicate_count(dataset.samples)
        for random in randoms:
            dealt = split_dataset(dataset, settings.split, random)
            lost = (
                f"{len(dealt.unused)} row(s) are in no split: their group or duplicate belongs "
                "to a split that may not hold their combination. They are in unused.parquet."
            )
            generated = _audited(dealt.splits, notes + [lost] * bool(len(dealt.unused)))
            generated.splits["unused"] = dealt.unused
            if dataset.partly_labelled:
                generated.splits[PARTLY_LABELLED] = dataset.partly_labelled
            generated.facts["duplicates"] = duplicates
            yield generated


def _sequences(train: list[Pair], test: list[Pair], random: np.random.Generator) -> Generated:
    splits, facts = split_pairs(train, test, random)
    audit({name: samples for name, samples in splits.items() if name != "unused"})
    return Generated(splits, facts)


def _audited(
    splits: dict[str, Samples], notes: list[str], one_input_a_combination: bool = False
) -> Generated:
    audit(splits, one_input_a_combination)
    facts = describe_splits({name: own.scored for name, own in splits.items()})
    if not len(splits["val_unseen"]):
        notes = [
            *notes,
            "The grid is too small for validation combinations, so nothing is tuned: the study "
            "uses the default λ and α and no search, and hands over the recipe that does best "
            "as a rule, unless params.yaml says otherwise.",
        ]
    return Generated(splits, {**facts, "duplicates": 0, "notes": notes})
