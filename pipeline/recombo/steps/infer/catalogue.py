"""Says what each row of a study's results is, so that later stages need not load any method."""

from typing import Any

from recombo.core.settings import Settings
from recombo.methods import get_method
from recombo.methods.slots import ENCODER_ONLY
from recombo.selection.choice import JOINED, JOINED_FROZEN
from recombo.steps.infer.selection import SelectedRepeat
from recombo.tuning.ablations import active_ablations

_ABLATION = "An ablation of slots: no_… removes a part, and only_… adds one to the paper's recipe."
# The role and the description of the results that are not a method of the registry.
_DERIVED = {
    ENCODER_ONLY: ("method", "g and f of slots, without the search."),
    "plain_seen_softmax": ("rival", "The ordinary network, trained as seen_softmax is."),
    "ceiling": (
        "reference",
        "The ordinary network, also trained on other rows of the held-out combinations. It shows "
        "what collecting those rows would give an ordinary network, and is not an upper bound.",
    ),
}
_ADAPTED = (
    "The model after it has read all the test inputs, but no label. It is not comparable with the "
    "others."
)


def describe_methods(
    settings: Settings, selected: SelectedRepeat, is_adapted: bool
) -> dict[str, dict[str, Any]]:
    """Each result's role, description and source of predictions, in the order of the report."""
    selection = selected.selection
    rows = {"model": ("selected", f"The selected model: {selection.name}.")}
    for name, candidate in selection.candidates.items():
        method = get_method(candidate.method)
        described = ("rival" if method.is_rival else "method", method.description)
        for variant in candidate.fitted.with_variants(name):
            rows[variant] = _DERIVED.get(variant, described)
    for name in (JOINED, JOINED_FROZEN):
        if name in selection.calibrations:
            members = ", ".join(selection.calibrations[name].members)
            rows[name] = ("method", f"An ensemble of {members}, weighted by cross-validation.")
    for name in active_ablations(settings):
        rows.setdefault(name, ("ablation", _ABLATION))
    if is_adapted:
        rows["adapted"] = ("reference", _ADAPTED)
    roles = ["selected", "method", "rival", "reference", "ablation"]
    aliases = {"model": selection.name, "no_search": ENCODER_ONLY}
    return {
        name: {"role": role, "description": description, "source": aliases.get(name, name)}
        for name, (role, description) in sorted(
            rows.items(), key=lambda row: roles.index(row[1][0])
        )
    }
