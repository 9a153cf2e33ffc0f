"""What it takes to repeat a study."""

import json
import platform
import re
import shlex
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from recombo import __version__
from recombo.core.params import flattened, settings_from
from recombo.experiment.study import Study

_PACKAGES = ("torch", "numpy", "pyarrow", "ray", "dvc", "mlflow")


def versions() -> dict[str, str]:
    found = {"recombo": __version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def repeating_command(study: Study) -> str:
    """To be run in the study's folder. Where a study runs changes nothing, so that is left out."""
    defaults, words = flattened(settings_from({}).to_params()), ["recombo init again"]
    for key, value in flattened(study.settings.to_params()).items():
        if value != defaults[key] and not key.startswith(("cluster.", "tracking.")):
            is_word = isinstance(value, str) and re.fullmatch(
                r"(?!null|true|false)[a-z/][\w./-]*", value
            )
            words.append("-S " + shlex.quote(f"{key}={value if is_word else json.dumps(value)}"))
    plugins = [shlex.quote(p.name) for p in study.plugin_sources() if p.parent == study.folder]
    copy = [f"cp -r {' '.join(plugins)} again"] * bool(plugins)
    return "\n".join([" \\\n    ".join(words), *copy, "cd again && recombo run"])
