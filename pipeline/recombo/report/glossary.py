"""What each row of the table of methods is, for someone who has not read the paper."""

_MEANINGS = {
    "model": "The method that was handed over.",
    "slots": (
        "Li's method. A network g gives each factor a slot, a search moves the slots until a "
        "second network h rebuilds the input from them, and a third, f, reads the levels off."
    ),
    "encoder_only": "The same without the search.",
    "joined": "Several of these methods together, weighed by cross-validation.",
    "mixed_effects": "Takes a row that fits no seen combination closely for a missing one.",
    "seen_softmax": "One linear layer, trained so that it cannot learn which combinations occur.",
    "additive": "Each level adds its own effect to the input.",
    "plain_seen_softmax": "The ordinary network, trained as seen_softmax is.",
    "plain": "An ordinary network.",
    "linear": "An ordinary linear model.",
    "ceiling": "The ordinary network after it has seen the held-out combinations too.",
    "adapted": (
        "The model after it has read all the test inputs, but no label. It is not comparable "
        "with the others."
    ),
}


def meaning_of(method: str) -> str:
    if ":" in method:
        return "Your own method."
    return _MEANINGS.get(
        method,
        "An ablation of slots: no_… takes a part away, and only_… adds one to the paper's recipe.",
    )
