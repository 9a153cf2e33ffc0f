"""What a study must tell about the methods that its settings name."""

from collections.abc import Mapping

from recombo.core.errors import RecomboError
from recombo.core.settings import Settings
from recombo.experiment.contest import JOINED, Choice, Entry, merit
from recombo.methods import METHODS, method_named
from recombo.methods.estimator import Estimator
from recombo.models.plugins import is_plugin
from recombo.models.targets import TARGETS


def check_methods(settings: Settings) -> None:
    """To fail before any long work. The study's plug-ins must be importable."""
    methods, target = settings.methods, TARGETS[settings.target]
    for name in (name for name in methods.compare if name not in METHODS):
        if not is_plugin(name):
            raise RecomboError(
                f"methods.compare: {name} is not a method. Give an import path, such as "
                f"sklearn.svm:SVC. These are always compared: {', '.join(METHODS)}."
            )
        if not TARGETS[target.rivals_target or target.name].uses_labels:
            raise RecomboError(
                f"methods.compare: {name} would name levels, but this study predicts a whole "
                f"{target.name}. Take it out."
            )
        Estimator(name).new(settings.seed)
    known = dict.fromkeys(["auto", JOINED, *METHODS, *methods.compare])
    if methods.choose not in known:
        raise RecomboError(
            f"methods.choose: {methods.choose} is not in this study. Use one of "
            f"{', '.join(known)}, or name your own in methods.compare too."
        )


def passed_over(entries: Mapping[str, Entry], choice: Choice) -> list[str]:
    """A note for each method that beat the chosen one, but cannot be stored."""
    merits = {name: merit(scores) for name, scores in choice.validation.items()}
    return [
        f"{name} did better on validation than {choice.name} ({merits[name]:.1%} against "
        f"{merits[choice.name]:.1%}), but is not handed over: it cannot be stored without pickle."
        for name, entry in entries.items()
        if {name, choice.name} <= merits.keys()
        and merits[name] > merits[choice.name]
        and not method_named(entry.method).can_be_stored(entry.fit)
    ]
