"""SCAN (Lake and Baroni 2018; Loula, Baroni and Lake 2018), generated from its grammar."""

from itertools import product

import numpy as np

from recombo.data.readers.media import Pair

_VERBS = {"walk": ["I_WALK"], "look": ["I_LOOK"], "run": ["I_RUN"], "jump": ["I_JUMP"]}
_TURNS = {"left": ["I_TURN_LEFT"], "right": ["I_TURN_RIGHT"]}
_MAX_TRAINING_ACTIONS = 22


def _all_commands() -> dict[str, list[str]]:
    """Every command of the grammar, with its action sequence."""
    phrases = dict(_VERBS)
    for verb, action in {**_VERBS, "turn": []}.items():
        for direction, turn in _TURNS.items():
            phrases[f"{verb} {direction}"] = turn + action
            phrases[f"{verb} opposite {direction}"] = 2 * turn + action
            phrases[f"{verb} around {direction}"] = 4 * (turn + action)
    clauses = {
        phrase + adverb: times * actions
        for phrase, actions in phrases.items()
        for adverb, times in (("", 1), (" twice", 2), (" thrice", 3))
    }
    commands = dict(clauses)
    for first, second in product(clauses, repeat=2):
        commands[f"{first} and {second}"] = clauses[first] + clauses[second]
        commands[f"{first} after {second}"] = clauses[second] + clauses[first]
    return commands


def scan_files(name: str, random: np.random.Generator) -> tuple[list[Pair], list[Pair]]:
    """The training and test pairs of a SCAN split. Only `simple` is random, as published."""
    commands = _all_commands()
    phrase = name.replace("-", " ")
    if name == "simple":
        held_out = set(random.permutation(list(commands))[: len(commands) // 5])
    elif name == "length":
        held_out = {text for text in commands if len(commands[text]) > _MAX_TRAINING_ACTIONS}
    else:
        held_out = {text for text in commands if phrase in text}
    train = [text for text in commands if text not in held_out]
    test = [text for text in commands if text in held_out]

    if name == "around-right":
        test = [text for text in test if "turn around right" not in text]
    elif name not in ("simple", "length"):
        # The phrase is a primitive. It is trained only on its own, in a tenth of the lines.
        test.remove(phrase)
        train += [phrase] * (len(train) // 9)

    def to_pairs(texts: list[str]) -> list[Pair]:
        return [Pair(text, " ".join(commands[text]), f"scan-{name}") for text in texts]

    return to_pairs(train), to_pairs(test)
