"""Checks the methods that the settings name, before any long work."""

from collections.abc import Collection

from recombo.core.errors import RecomboError
from recombo.core.plugins import is_plugin
from recombo.core.settings import Settings
from recombo.methods import FINETUNED_METHODS, METHODS
from recombo.methods.estimator import Estimator
from recombo.methods.regressors import REGRESSORS
from recombo.methods.regressors.estimator import RegressorPlugin
from recombo.models.targets import TARGETS
from recombo.selection.choice import JOINED, JOINED_FROZEN


def method_names(settings: Settings) -> list[str]:
    """The registered methods, and then the user's own."""
    return list(dict.fromkeys([*METHODS, *settings.methods.compare]))


def regressor_names(settings: Settings) -> list[str]:
    """`method_names` for a study of outcomes."""
    return list(dict.fromkeys([*REGRESSORS, *settings.methods.compare]))


def check_methods(settings: Settings) -> None:
    """Refuses an unknown or unusable method. The study's plug-ins must be importable."""
    if settings.data.outcome:
        for name in _own_methods(settings, REGRESSORS, example="sklearn.svm:SVR"):
            RegressorPlugin(name).build_estimator(settings.seed)
        _check_choice(settings, regressor_names(settings))
        return
    target = TARGETS[settings.target]
    for name in _own_methods(settings, METHODS, example="sklearn.svm:SVC"):
        if not Estimator(name).applies_to(target, ()):
            raise RecomboError(
                f"methods.compare: {name} would name levels, but this study predicts a whole "
                f"{target.name}. Take it out."
            )
        Estimator(name).build_estimator(settings.seed)
    if settings.methods.choose not in (*FINETUNED_METHODS, JOINED_FROZEN):
        _check_choice(settings, method_names(settings))


def _own_methods(settings: Settings, registered: Collection[str], example: str) -> list[str]:
    """The names in `methods.compare` that are not registered. Each must be an import path."""
    names = [name for name in settings.methods.compare if name not in registered]
    for name in names:
        if not is_plugin(name):
            raise RecomboError(
                f"methods.compare: {name} is not a method. Give an import path, such as "
                f"{example}. These are always compared: {', '.join(registered)}."
            )
    return names


def _check_choice(settings: Settings, names: list[str]) -> None:
    known = ["auto", JOINED, *names]
    if settings.methods.choose not in known:
        raise RecomboError(
            f"methods.choose: {settings.methods.choose} is not in this study. Use one of "
            f"{', '.join(known)}, or name your own in methods.compare too."
        )
