"""`tune.space`: the settings that can be searched, and the values that each may take."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recombo.core.settings import Settings

# Settings by dotted key, such as {"model.alpha": 0.3}.
Values = dict[str, Any]
# For each dotted key, a list of choices, or a range as {"low": …, "high": …, "log": …}.
Space = dict[str, Any]

_MODEL_KEYS = (
    *("recipe", "seen_softmax", "level_prior", "replay", "alpha", "lambda"),
    *("reconstruction_weight", "prediction_weight", "encoder", "decoder", "predictor"),
    *("composition", "slot_size", "hidden", "memory"),
)
NETWORK_KEYS = (
    *(f"model.{key}" for key in _MODEL_KEYS),
    *(f"train.{key}" for key in ("steps", "batch_size", "learning_rate", "weight_decay")),
    "train.augment",
)
FINETUNING_KEYS = tuple(
    f"finetune.{key}"
    for key in ("epochs", "batch_size", "learning_rate", "alpha", "lambda", "augment")
)
INTEGER_NAMES = ("slot_size", "hidden", "memory", "steps", "batch_size")


def listed_values(entry: Any) -> list[Any]:
    """The choices of an entry of a space, or the ends of its range."""
    return entry if isinstance(entry, list) else [entry["low"], entry["high"]]


def ranges_around(values: Values, factor: float) -> Space:
    """Log ranges from each value / `factor` to the value × `factor`. A zero stays zero."""
    return {
        key: {"low": value / factor, "high": value * factor, "log": True}
        for key, value in values.items()
        if value
    }


def with_values(settings: "Settings", values: Mapping[str, Any]) -> "Settings":
    """A copy with these values, which `check_space` has validated."""
    for key, value in values.items():
        section, _, name = key.partition(".")
        update = {"norm_weight" if name == "lambda" else name: value}
        changed = getattr(settings, section).model_copy(update=update)
        settings = settings.model_copy(update={section: changed})
    return settings


def check_space(settings: "Settings") -> None:
    """Raises a ValueError that names the first key that cannot be searched as it is given."""
    for key, entry in settings.tune.space.items():
        if problem := _key_problem(settings, key) or _entry_problem(entry):
            raise ValueError(f"tune.space has {key}, {problem}")
        for value in listed_values(entry):
            if problem := _value_problem(settings, key, value):
                raise ValueError(f"tune.space gives {key} the value {value!r}, {problem}")


def _key_problem(settings: "Settings", key: str) -> str | None:
    tune = settings.tune
    if key not in (searchable := (*NETWORK_KEYS, *FINETUNING_KEYS)):
        return f"which cannot be searched. These can: {', '.join(searchable)}"
    if key in FINETUNING_KEYS and not settings.requires_finetuning:
        return "which needs model.finetune to be true or a number of layers"
    overriding = {
        "train.steps": "steps",
        "model.lambda": "lambda_range",
        "model.alpha": "alpha_range",
    }
    if key in overriding and getattr(tune, overriding[key]) != "auto":
        return f"which tune.{overriding[key]} also sets. Make that auto"
    return None


def _entry_problem(entry: Any) -> str | None:
    if isinstance(entry, list) and entry:
        return None
    is_range = (
        isinstance(entry, dict)
        and entry.keys() - {"log"} == {"low", "high"}
        and isinstance(entry.get("log", False), bool)
        and all(type(end) in (int, float) for end in listed_values(entry))
    )
    if not is_range:
        return "which needs a list such as [8, 16], or a range: {low: 0.1, high: 1, log: true}"
    if not entry["low"] < entry["high"]:
        return "whose low must be below its high"
    return "whose log range must start above 0" if entry.get("log") and entry["low"] <= 0 else None


def _value_problem(settings: "Settings", key: str, value: Any) -> str | None:
    params, (section, name) = settings.to_params(), key.split(".")
    params["tune"]["space"] = {}
    params[section][name] = value
    try:
        changed = type(settings).model_validate(params)
    except ValueError as error:
        reason = error.errors()[-1]["msg"]  # type: ignore[attr-defined]
        return f"but {reason.removeprefix('Value error, ').replace('Input', 'it')}"
    if changed.needs_raw_inputs != settings.needs_raw_inputs:
        return "which changes what the networks read. Set model.inputs to raw or features"
    return None
