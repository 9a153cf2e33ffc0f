"""Splits sequence-to-sequence data. Here a combination is a bigram of the input.

As in Keysers et al. (2020), single words are called "atoms".
"""

from collections import Counter, defaultdict
from itertools import chain, pairwise
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.kinds.text import encode_inputs, sequence_spec
from recombo.data.readers.media import Pair
from recombo.data.schema import EXTRAS, SPLITS, UNUSED, InputSpec, Samples, Schema
from recombo.data.splitting.audit import audit

# A model handles sequences up to these multiples of the longest training input and output.
_INPUT_LENGTH_MULTIPLE = 2
_OUTPUT_LENGTH_MULTIPLE = 3
# The shares are of the distinct training inputs.
_UNSEEN_SHARE = 0.1
_MAX_UNSEEN_SHARE = 0.3
_MAX_UNSEEN_INPUTS = 1000
_SEEN_SHARE = 0.03
_MAX_SEEN_INPUTS = 500


def word_pairs(text: str) -> list[str]:
    """The bigrams of a text."""
    return [f"{first} {second}" for first, second in pairwise(text.split())]


def split_pairs(
    train: list[Pair], test: list[Pair], random: np.random.Generator
) -> tuple[dict[str, Samples], dict[str, Any]]:
    """Returns the splits and their statistics. Only test_unseen and unused come from `test`."""
    input_spec = sequence_spec((pair.text for pair in train), _INPUT_LENGTH_MULTIPLE)
    target_spec = sequence_spec((pair.target for pair in train), _OUTPUT_LENGTH_MULTIPLE)
    schema = Schema({}, input_spec, target=target_spec)
    text_splits, validation_bigrams = _assign_splits(train, random)
    rows: dict[str, dict[str, Pair]] = {name: {} for name in (*SPLITS, *EXTRAS, UNUSED)}
    for number, pair in enumerate(train, 1):
        rows[text_splits[pair.text]][f"train-{number}"] = pair
    for number, pair in enumerate(test, 1):
        rows[UNUSED if pair.text in text_splits else "test_unseen"][f"test-{number}"] = pair
    if not rows["test_unseen"]:
        raise RecomboError("Every test input is also a training input. Test on new ones.")
    splits = {name: _to_samples(schema, pairs) for name, pairs in rows.items()}
    audit(splits)

    unseen = list(rows["test_unseen"].values())
    train_bigrams = {bigram for pair in train for bigram in word_pairs(pair.text)}
    test_bigrams = {bigram for pair in unseen for bigram in word_pairs(pair.text)}
    notes = _data_warnings(train, unseen, len(rows[UNUSED]), target_spec)
    if not validation_bigrams:
        notes.append("No word pair can be held out for validation, so nothing is tuned.")
    return splits, {
        "rows": {name: len(samples) for name, samples in splits.items()},
        "validation_pairs": validation_bigrams,
        "new_pairs": sorted(test_bigrams - train_bigrams),
        "duplicates": len(train) - len(text_splits),
        "notes": notes,
    }


def _to_samples(schema: Schema, pairs_by_id: dict[str, Pair]) -> Samples:
    pairs = pairs_by_id.values()
    texts = [pair.text for pair in pairs]
    return Samples(
        schema,
        ids=np.array(list(pairs_by_id), object),
        sources=np.array(texts, object)[:, None],
        labels=np.zeros((len(pairs), 0), np.int64),
        inputs=encode_inputs(texts, [pair.location for pair in pairs], schema.input),
        targets=np.array([pair.target for pair in pairs], object),
    )


def _assign_splits(
    train: list[Pair], random: np.random.Generator
) -> tuple[dict[str, str], list[str]]:
    """Returns the split of each distinct input, and the bigrams held out for validation.

    A bigram is held out only if every input word and output word still occurs in `train`.
    """
    atoms: dict[str, set[object]] = defaultdict(set)
    for pair in train:
        atoms[pair.text].update(pair.text.split())
        atoms[pair.text].update(("out", word) for word in pair.target.split())
    texts_by_bigram = defaultdict(set)
    for text in atoms:
        for bigram in word_pairs(text):
            texts_by_bigram[bigram].add(text)

    text_splits = dict.fromkeys(atoms, "train")
    train_counts = Counter(chain.from_iterable(atoms.values()))
    held_out: list[str] = []
    unseen: list[str] = []
    for bigram in random.permutation(sorted(texts_by_bigram)).tolist():
        if len(unseen) >= _UNSEEN_SHARE * len(text_splits):
            break
        texts = sorted(text for text in texts_by_bigram[bigram] if text_splits[text] == "train")
        removed_counts = Counter(atom for text in texts for atom in atoms[text])
        within_limit = 0 < len(texts) <= _MAX_UNSEEN_SHARE * len(text_splits) - len(unseen)
        if within_limit and all(train_counts[atom] > n for atom, n in removed_counts.items()):
            train_counts -= removed_counts
            held_out.append(bigram)
            unseen += texts
            text_splits |= dict.fromkeys(texts, "refit")
    for text in random.permutation(unseen)[:_MAX_UNSEEN_INPUTS].tolist():
        text_splits[text] = "val_unseen"
    _assign_seen_splits(text_splits, atoms, Counter(pair.text for pair in train), random)
    return text_splits, held_out


def _assign_seen_splits(
    text_splits: dict[str, str],
    atoms: dict[str, set[object]],
    line_counts: Counter[str],
    random: np.random.Generator,
) -> None:
    """Moves some inputs from train to val_seen and test_seen, updating `text_splits` in place.

    An input is moved only if it is not repeated, and all its words and bigrams stay in train.
    """
    train_texts = [text for text, split in text_splits.items() if split == "train"]
    ngrams = {text: {*atoms[text], *word_pairs(text)} for text in train_texts}
    train_counts = Counter(chain.from_iterable(ngrams.values()))
    split_size = min(_MAX_SEEN_INPUTS, round(_SEEN_SHARE * len(text_splits)))
    open_slots = ["val_seen", "test_seen"] * split_size
    for text in random.permutation(train_texts).tolist():
        # A one-word input stays, because it is often the only line that defines the word.
        is_movable = line_counts[text] == 1 and " " in text
        if open_slots and is_movable and all(train_counts[ngram] > 1 for ngram in ngrams[text]):
            train_counts.subtract(ngrams[text])
            text_splits[text] = open_slots.pop()


def _data_warnings(
    train: list[Pair], unseen: list[Pair], repeated: int, target_spec: InputSpec
) -> list[str]:
    """Warnings about repeated test inputs, impossible test outputs and conflicting targets."""
    notes = []
    if repeated:
        notes.append(f"{repeated} test line(s) repeat a training input, and are not scored.")
    vocabulary = set(target_spec.options["words"])
    max_words = target_spec.shape[0] - 1
    outputs = [pair.target.split() for pair in unseen]
    impossible = sum(len(words) > max_words or not set(words) <= vocabulary for words in outputs)
    if impossible:
        notes.append(
            f"{impossible} test output(s) hold a word that no training output has, or more than "
            f"{max_words} words. They count as wrong."
        )
    distinct_pairs = {(pair.text, pair.target) for pair in train}
    conflicts = len(distinct_pairs) - len({pair.text for pair in train})
    if conflicts:
        notes.append(f"{conflicts} training line(s) give an earlier line's input another output.")
    return notes
