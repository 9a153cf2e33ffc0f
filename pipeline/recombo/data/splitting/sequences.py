"""Splits sequence pairs. A combination is a pair of neighbouring words in an input."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.grid import divergence
from recombo.data.readers.pairs import Pair
from recombo.data.schema import Samples, Schema
from recombo.data.tokens import encode_inputs, sequence_spec

# How far past the longest training input and output a model reaches.
_INPUT_REACH, _OUTPUT_REACH = 2, 3
_UNSEEN_SHARE, _LARGEST_UNSEEN_SHARE, _MOST_UNSEEN = 0.1, 0.3, 1000
_SEEN_SHARE, _MOST_SEEN = 0.03, 500


def word_pairs(text: str) -> list[str]:
    return [f"{first} {second}" for first, second in pairwise(text.split())]


def split_pairs(
    train: list[Pair], test: list[Pair], random: np.random.Generator
) -> tuple[dict[str, Samples], dict[str, Any]]:
    """The splits and their facts. All but test_unseen and unused come from `train`."""
    inputs = sequence_spec((pair.text for pair in train), _INPUT_REACH)
    schema = Schema({}, inputs, None, sequence_spec((p.target for p in train), _OUTPUT_REACH))
    homes, held_out = _deal(train, random)
    names = ("train", "val_seen", "val_unseen", "test_seen", "test_unseen", "refit", "ceiling")
    rows: dict[str, list[tuple[str, Pair]]] = {name: [] for name in (*names, "unused")}
    for number, pair in enumerate(train, 1):
        rows[homes[pair.text]].append((f"train-{number}", pair))
    for number, pair in enumerate(test, 1):
        rows["unused" if pair.text in homes else "test_unseen"].append((f"test-{number}", pair))
    if not rows["test_unseen"]:
        raise RecomboError("Every test input is also a training input. Test on new ones.")
    splits = {name: _samples(schema, own) for name, own in rows.items()}
    unseen = [pair for _, pair in rows["test_unseen"]]
    atoms = [Counter(w for p in side for w in p.text.split()) for side in (train, unseen)]
    compounds = [Counter(w for p in side for w in word_pairs(p.text)) for side in (train, unseen)]
    return splits, {
        "rows": {name: len(own) for name, own in splits.items()},
        "validation_pairs": held_out,
        "new_pairs": sorted(set(compounds[1]) - set(compounds[0])),
        "atom_divergence": divergence(atoms[0], atoms[1], 0.5),
        "compound_divergence": divergence(compounds[0], compounds[1], 0.1),
        "duplicates": len(train) - len(homes),
        "notes": _notes(train, unseen, len(rows["unused"]), schema, bool(held_out)),
    }


def _samples(schema: Schema, rows: list[tuple[str, Pair]]) -> Samples:
    texts = [pair.text for _, pair in rows]
    return Samples(
        schema,
        np.array([name for name, _ in rows], object),
        np.array(texts, object)[:, None],
        np.zeros((len(rows), 0), np.int64),
        encode_inputs(texts, [pair.place for _, pair in rows], schema.input),
        np.array([pair.target for _, pair in rows], object),
    )


def _deal(train: list[Pair], random: np.random.Generator) -> tuple[dict[str, str], list[str]]:
    """Each distinct input's split, and the word pairs that validation holds out."""
    atoms: dict[str, set[object]] = defaultdict(set)
    holders = defaultdict(set)
    for pair in train:
        atoms[pair.text] |= {*pair.text.split(), *(("out", word) for word in pair.target.split())}
    for text in atoms:
        for compound in word_pairs(text):
            holders[compound].add(text)
    homes = dict.fromkeys(atoms, "train")
    left = Counter(atom for own in atoms.values() for atom in own)
    held_out: list[str] = []
    unseen: list[str] = []
    for compound in random.permutation(sorted(holders)).tolist():
        if len(unseen) >= _UNSEEN_SHARE * len(homes):
            break
        leaving = sorted(text for text in holders[compound] if homes[text] == "train")
        lost = Counter(atom for text in leaving for atom in atoms[text])
        fits = 0 < len(leaving) <= _LARGEST_UNSEEN_SHARE * len(homes) - len(unseen)
        if fits and all(left[atom] > count for atom, count in lost.items()):
            left -= lost
            held_out.append(compound)
            unseen += leaving
            homes |= dict.fromkeys(leaving, "refit")
    homes |= dict.fromkeys(random.permutation(unseen)[:_MOST_UNSEEN].tolist(), "val_unseen")
    _deal_seen(homes, atoms, Counter(pair.text for pair in train), random)
    return homes, held_out


def _deal_seen(
    homes: dict[str, str],
    atoms: dict[str, set[object]],
    lines: Counter[str],
    random: np.random.Generator,
) -> None:
    """Takes inputs whose every word and word pair stays in training. Repeated lines stay too."""
    parts = {t: {*atoms[t], *word_pairs(t)} for t, home in homes.items() if home == "train"}
    left = Counter(part for own in parts.values() for part in own)
    wanted = ["val_seen", "test_seen"] * min(_MOST_SEEN, round(_SEEN_SHARE * len(homes)))
    for text in random.permutation(list(parts)).tolist():
        # A word alone is often the one line that says what it means.
        may_go = lines[text] == 1 and " " in text
        if wanted and may_go and all(left[part] > 1 for part in parts[text]):
            left.subtract(parts[text])
            homes[text] = wanted.pop()


def _notes(
    train: list[Pair], unseen: list[Pair], repeated: int, schema: Schema, is_validated: bool
) -> list[str]:
    assert schema.target is not None
    known, longest = set(schema.target.options["words"]), schema.target.shape[0] - 1
    outputs = [pair.target.split() for pair in unseen]
    unreachable = sum(len(words) > longest or not known.issuperset(words) for words in outputs)
    clashes = len({(p.text, p.target) for p in train}) - len({p.text for p in train})
    notes = {
        f"{repeated} test line(s) repeat a training input, and are not scored.": repeated,
        f"{unreachable} test output(s) hold a word that no training output has, or more than "
        f"{longest} words. They count as wrong.": unreachable,
        f"{clashes} training line(s) give an earlier line's input another output.": clashes,
        "No word pair can be held out for validation, so nothing is tuned.": not is_validated,
    }
    return [note for note, applies in notes.items() if applies]
