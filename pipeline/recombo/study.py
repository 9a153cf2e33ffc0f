"""A study: a folder, its settings, and where each stage keeps its outputs."""

import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from recombo.config.settings import Settings
from recombo.data.store import SplitStore
from recombo.errors import RecomboError
from recombo.files import content_hash, file_hash

PACKAGE = Path(__file__).parent


@dataclass(frozen=True)
class Study:
    folder: Path
    settings: Settings

    def __post_init__(self) -> None:
        data = self.settings.data
        made = [
            self.outputs,
            *(self.splits.folder / name for name in ("splits", "repeats")),
        ]
        for key, given in (("path", data.path), ("labels", data.labels), ("source", data.source)):
            path = (self.folder / Path(given or "mnist").expanduser()).resolve()
            for output in (place.resolve() for place in made):
                if path.is_relative_to(output) or output.is_relative_to(path):
                    raise RecomboError(
                        f"data.{key}: {given} overlaps {output}, which each run replaces. "
                        "Keep the data and the study in separate folders."
                    )

    @property
    def repeats(self) -> range:
        return range(self.settings.repeats)

    def seed(self, repeat: int) -> int:
        return self.settings.seed + repeat

    @property
    def splits(self) -> SplitStore:
        return SplitStore(self.folder / "data")

    @property
    def outputs(self) -> Path:
        return self.folder / "outputs"

    @property
    def plugin_folders(self) -> list[Path]:
        """Where plug-ins are looked for, before the installed packages."""
        return [self.folder / "plugins", self.folder] if self._plugin_modules() else []

    def _plugin_modules(self) -> set[str]:
        names = (self.settings.model.encoder, self.settings.model.composition)
        return {name.partition(":")[0].partition(".")[0] for name in names if ":" in name}

    def plugin_sources(self) -> list[Path]:
        """The file or folder of each plug-in's code. plugins/ counts whole, helpers and all."""
        sources = set()
        for module in self._plugin_modules():
            spec = PathFinder.find_spec(module, [*map(str, self.plugin_folders), *sys.path])
            if spec is None:
                continue
            for place in map(Path, spec.submodule_search_locations or [str(spec.origin)]):
                shared = self.plugin_folders[0]
                sources.add(shared if place.is_relative_to(shared) else place)
        return sorted(sources)

    @property
    def scratch(self) -> Path:
        """Checkpoints and logs. DVC deletes a stage's outputs before a rerun, but not these."""
        return self.folder / ".recombo"

    def code_hash(self, *parts: str) -> str:
        """Of the given parts of the package (or all of it), and of the study's plug-ins."""
        roots = [PACKAGE / part for part in parts or ("",)] + self.plugin_sources()
        files = [
            f for root in roots for f in sorted(root.rglob("*.py") if root.is_dir() else [root])
        ]
        return content_hash([file_hash(file) for file in files if file.is_file()])
