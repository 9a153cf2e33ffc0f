"""The registry of methods, by the name that results and stored models use.

To add a method, write a `Method` subclass in a file of its own, and add one line to `METHODS`.
"""

from recombo.methods.additive import Additive
from recombo.methods.base import Method, StagedMethod
from recombo.methods.estimator import Estimator
from recombo.methods.finetuned import FINETUNED, Finetuned, OnFinetunedFeatures
from recombo.methods.linear import Linear, Logistic
from recombo.methods.mixed_effects import MixedEffects
from recombo.methods.plain import Plain
from recombo.methods.seen_softmax import SeenSoftmax
from recombo.methods.slots import SLOTS, Slots

METHODS: dict[str, Method] = {
    SLOTS: Slots(),
    "mixed_effects": MixedEffects(),
    "seen_softmax": SeenSoftmax(),
    "additive": Additive(),
    "plain": Plain(),
    "linear": Linear(),
    "logistic": Logistic(),
}
# These are compared only where the encoder is fine-tuned.
FINETUNED_METHODS: dict[str, Method] = {
    FINETUNED: Finetuned(),
    "finetuned_mixed_effects": OnFinetunedFeatures("mixed_effects", MixedEffects()),
}


def get_method(name: str) -> Method:
    """A registered method, or the user's scikit-learn classifier at `module:name`."""
    return Estimator(name) if ":" in name else (METHODS | FINETUNED_METHODS)[name]


def staged_methods() -> dict[str, StagedMethod]:
    return {name: method for name, method in METHODS.items() if isinstance(method, StagedMethod)}
