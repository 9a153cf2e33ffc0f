"""Checks the methods that the settings name, before any long work."""

from recombo.core.errors import RecomboError
from recombo.core.plugins import is_plugin
from recombo.core.settings import Settings
from recombo.methods import FINETUNED_METHODS, METHODS
from recombo.methods.estimator import Estimator
from recombo.models.targets import TARGETS
from recombo.selection.choice import JOINED, JOINED_FROZEN


def method_names(settings: Settings) -> list[str]:
    """The registered methods, and then the user's own."""
    return list(dict.fromkeys([*METHODS, *settings.methods.compare]))


def check_methods(settings: Settings) -> None:
    """Refuses an unknown or unusable method. The study's plug-ins must be importable."""
    methods, target = settings.methods, TARGETS[settings.target]
    for name in methods.compare:
        if name in METHODS:
            continue
        if not is_plugin(name):
            raise RecomboError(
                f"methods.compare: {name} is not a method. Give an import path, such as "
                f"sklearn.svm:SVC. These are always compared: {', '.join(METHODS)}."
            )
        if not Estimator(name).applies_to(target, ()):
            raise RecomboError(
                f"methods.compare: {name} would name levels, but this study predicts a whole "
                f"{target.name}. Take it out."
            )
        Estimator(name).build_estimator(settings.seed)
    known = ["auto", JOINED, *method_names(settings)]
    if methods.choose not in (*known, *FINETUNED_METHODS, JOINED_FROZEN):
        raise RecomboError(
            f"methods.choose: {methods.choose} is not in this study. Use one of "
            f"{', '.join(known)}, or name your own in methods.compare too."
        )
