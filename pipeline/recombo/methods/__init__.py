"""All that is fitted, by the name that results and stored models use.

To add a method, write a `ClassificationMethod` or a `RegressionMethod` in a file of its own, and
add one line to `METHODS` or to `REGRESSORS`.
"""

from typing import Any

from recombo.core.errors import RecomboError
from recombo.core.plugins import is_plugin
from recombo.core.settings import Settings
from recombo.methods.additive import Additive
from recombo.methods.base import ClassificationMethod
from recombo.methods.linear import Linear, Logistic, SeenSoftmax
from recombo.methods.mixed_effects import FinetunedMixedEffects, MixedEffects
from recombo.methods.networks import FINETUNED, SLOTS, Finetuned, Plain, Slots
from recombo.methods.outcomes.base import RegressionMethod
from recombo.methods.outcomes.gaussian_process import ProductKernelProcess
from recombo.methods.outcomes.network import EmbeddingNetwork
from recombo.methods.outcomes.rivals import AdditiveRegression, Boosting, Forest
from recombo.methods.plugins import UserClassifier, UserEstimator, UserRegressor
from recombo.methods.zero_shot import ZERO_SHOT, ZeroShot
from recombo.training.targets import TARGETS

METHODS: dict[str, ClassificationMethod] = {
    SLOTS: Slots(),
    "mixed_effects": MixedEffects(),
    "seen_softmax": SeenSoftmax(),
    "additive": Additive(),
    "plain": Plain(),
    "linear": Linear(),
    "logistic": Logistic(),
}
# These are compared only where the encoder is fine-tuned.
FINETUNED_METHODS: dict[str, ClassificationMethod] = {
    FINETUNED: Finetuned(),
    "finetuned_mixed_effects": FinetunedMixedEffects(),
}
GAUSSIAN_PROCESS = "gaussian_process"
REGRESSORS: dict[str, RegressionMethod] = {
    GAUSSIAN_PROCESS: ProductKernelProcess(),
    "network": EmbeddingNetwork(),
    "forest": Forest(),
    "boosting": Boosting(),
    "additive": AdditiveRegression(),
}
# The name of the ensemble, and where that has fine-tuned members, of the ensemble of the others.
JOINED = "joined"
JOINED_FROZEN = "joined_frozen"


def study_methods(settings: Settings) -> dict[str, Any]:
    """The registered methods that apply to the target, and then the user's own."""
    if settings.data.outcome:
        names = [name for name in settings.methods.compare if name not in REGRESSORS]
        return REGRESSORS | {name: UserRegressor(path=name) for name in names}
    target = TARGETS[settings.target]
    methods = {name: method for name, method in METHODS.items() if method.applies_to(target)}
    if settings.embed.prompt is not None:
        methods[ZERO_SHOT] = ZeroShot()
    names = [name for name in settings.methods.compare if name not in (*METHODS, *methods)]
    return methods | {name: UserClassifier(path=name) for name in names}


def check_methods(settings: Settings) -> None:
    """Refuses an unknown or unusable method. The study's plug-ins must be importable."""
    methods, choose = study_methods(settings), settings.methods.choose
    registered, example = (REGRESSORS, "SVR") if settings.data.outcome else (METHODS, "SVC")
    for name in [name for name, m in methods.items() if isinstance(m, UserEstimator)]:
        if not is_plugin(name):
            raise RecomboError(
                f"methods.compare: {name} is not a method. Give an import path, such as "
                f"sklearn.svm:{example}. These are always compared: {', '.join(registered)}."
            )
        if settings.target in ("image", "sequence"):
            raise RecomboError(
                f"methods.compare: {name} would name levels, but this study predicts a whole "
                f"{settings.target}. Take it out."
            )
        methods[name].build_estimator()
    known = ["auto", JOINED, *methods]
    finetuned = () if settings.data.outcome else (*FINETUNED_METHODS, JOINED_FROZEN)
    if choose not in (*known, *finetuned):
        raise RecomboError(
            f"methods.choose: {choose} is not in this study. Use one of "
            f"{', '.join(known)}, or name your own in methods.compare too."
        )
