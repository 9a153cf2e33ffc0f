"""SCAN (Lake and Baroni 2018; Loula, Baroni and Lake 2018), generated from its grammar."""

from collections.abc import Callable
from itertools import product

import numpy as np

from recombo.data.readers.pairs import Pair

Commands = dict[str, list[str]]

_VERBS = {"walk": ["I_WALK"], "look": ["I_LOOK"], "run": ["I_RUN"], "jump": ["I_JUMP"]}
_TURNS = {"left": ["I_TURN_LEFT"], "right": ["I_TURN_RIGHT"]}
_LONGEST_TRAINING_OUTPUT = 22


def all_commands() -> Commands:
    phrases = dict(_VERBS)
    for (verb, act), (side, turn) in product({**_VERBS, "turn": []}.items(), _TURNS.items()):
        phrases[f"{verb} {side}"] = turn + act
        phrases[f"{verb} opposite {side}"] = 2 * turn + act
        phrases[f"{verb} around {side}"] = 4 * (turn + act)
    clauses = {
        phrase + adverb: times * actions
        for phrase, actions in phrases.items()
        for adverb, times in (("", 1), (" twice", 2), (" thrice", 3))
    }
    commands = dict(clauses)
    for (first, one), (second, other) in product(clauses.items(), repeat=2):
        commands[f"{first} and {second}"] = one + other
        commands[f"{first} after {second}"] = other + one
    return commands


def scan_files(name: str, random: np.random.Generator) -> tuple[list[Pair], list[Pair]]:
    """The training and the test pairs. Only `simple` is drawn, as its published split was."""
    commands = all_commands()

    def parted(is_test: Callable[[str], bool]) -> tuple[list[str], list[str]]:
        return [c for c in commands if not is_test(c)], [c for c in commands if is_test(c)]

    if name == "simple":
        drawn = set(random.permutation(list(commands))[: len(commands) // 5])
        train, test = parted(drawn.__contains__)
    elif name == "length":
        train, test = parted(lambda command: len(commands[command]) > _LONGEST_TRAINING_OUTPUT)
    elif name == "around-right":
        train, test = parted(lambda command: "around right" in command)
        test = [command for command in test if "turn around right" not in command]
    else:
        primitive = name.replace("-", " ")
        train, test = parted(lambda command: primitive in command)
        test.remove(primitive)
        # The primitive alone makes up a tenth of the training lines.
        train += [primitive] * (len(train) // 9)

    def pairs(texts: list[str]) -> list[Pair]:
        return [Pair(text, " ".join(commands[text]), f"scan-{name}") for text in texts]

    return pairs(train), pairs(test)
