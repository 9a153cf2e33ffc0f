"""Sequences of words as rows of numbers: padding, the end token, then the vocabulary."""

from collections.abc import Iterable, Sequence

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.limits import MAX_LEVELS
from recombo.data.schema import InputSpec

PAD, END, FIRST_WORD = 0, 1, 2
# In a test target, a word that no prediction can match.
_UNREACHABLE = -1


def sequence_spec(texts: Iterable[str], reach: int) -> InputSpec:
    """The words of `texts`, with room for `reach` times the longest, and the end token."""
    rows = [text.split() for text in set(texts)]
    words = sorted({word for row in rows for word in row})
    if len(words) > MAX_LEVELS:
        raise RecomboError(
            f"The training file has {len(words):,} different words on one side, and the limit is "
            f"{MAX_LEVELS:,}. Replace the rare ones."
        )
    return InputSpec("sequence", (reach * max(map(len, rows)) + 1,), {"words": words})


def token_count(spec: InputSpec) -> int:
    return FIRST_WORD + len(spec.options["words"])


def encode(texts: Sequence[str], spec: InputSpec) -> np.ndarray:
    numbers = {word: FIRST_WORD + at for at, word in enumerate(spec.options["words"])}
    tokens = np.full((len(texts), *spec.shape), PAD, np.int32)
    for row, text in enumerate(texts):
        found = [*(numbers.get(word, _UNREACHABLE) for word in text.split()), END]
        if len(found) > spec.shape[0]:
            found = [_UNREACHABLE]
        tokens[row, : len(found)] = found
    return tokens


def encode_inputs(texts: Sequence[str], places: Sequence[str], spec: InputSpec) -> np.ndarray:
    """Refuses what a model cannot read. `places` say where each text came from."""
    known, longest = set(spec.options["words"]), spec.shape[0] - 1
    for text, place in zip(texts, places, strict=True):
        words = text.split()
        if unknown := [word for word in words if word not in known]:
            alike = [word for word in known if word.casefold() == unknown[0].casefold()]
            mend = f"Did you mean {alike[0]!r}?" if alike else "Train on it, or remove the line."
            raise RecomboError(f"{place}: the word {unknown[0]!r} is in no training input. {mend}")
        if not 0 < len(words) <= longest:
            raise RecomboError(
                f"{place}: the input has {len(words)} words. The model takes 1 to {longest}, "
                "twice its longest training input. Shorten it, or train on longer ones."
            )
    return encode(texts, spec)


def decode(tokens: np.ndarray, spec: InputSpec) -> list[str]:
    words = spec.options["words"]
    return [" ".join(words[t - FIRST_WORD] for t in row[row >= FIRST_WORD]) for row in tokens]
