"""The table of methods, by the name that results and stored models give them."""

from recombo.methods.additive import Additive
from recombo.methods.base import Method
from recombo.methods.estimator import Estimator
from recombo.methods.linear import Linear
from recombo.methods.mixed_effects import MixedEffects
from recombo.methods.plain import Plain
from recombo.methods.seen_softmax import SeenSoftmax
from recombo.methods.slots import Slots

METHODS: dict[str, Method] = {
    "slots": Slots(),
    "mixed_effects": MixedEffects(),
    "seen_softmax": SeenSoftmax(),
    "additive": Additive(),
    "plain": Plain(),
    "linear": Linear(),
}


def method_named(name: str) -> Method:
    return Estimator(name) if ":" in name else METHODS[name]
