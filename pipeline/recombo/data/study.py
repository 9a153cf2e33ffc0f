"""A study: its settings, and the store in which its steps keep what they make."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, ClassVar
from uuid import uuid4

from filelock import FileLock, Timeout

from recombo.core.errors import RecomboError
from recombo.core.files import (
    PACKAGE,
    code_hash,
    content_hash,
    read_json,
    remove,
    write_json,
    write_text,
)
from recombo.core.plugins import is_import_path, refuse_script_classes, top_module
from recombo.core.settings import Settings
from recombo.core.storage import Storage
from recombo.data.generation import (
    GeneratedSplits,
    generate_repeats,
    split_repeats,
)
from recombo.data.loading.files import load_dataset
from recombo.data.readers.table import SideBySide
from recombo.data.schema import Dataset, InputSpec
from recombo.data.shards import MemorySplits, SplitStore

_RESULT_PATHS = (
    *("data/splits", "data/repeats", "data/audit.json", "outputs/inputs.json"),
    *(f"outputs/{stage}" for stage in ("project", "tune", "train", "baselines", "infer")),
    "outputs/finetune",
    *(f"outputs/{name}" for name in ("model", "deploy", "plots", "report.html", "holes.csv")),
    *(f"outputs/{name}" for name in ("metrics.json", "summary.json", "examples.html")),
    *(f"outputs/{name}" for name in ("predictions.parquet", "method_predictions.parquet")),
)


@dataclass(frozen=True)
class Study:
    """A study's folder and settings, and the paths that follow from them."""

    folder: Path
    settings: Settings
    # The id of its MLflow run, if it has one.
    tracked_run: str | None = field(default=None, kw_only=True)
    # Whether it is tested and reported on. If not, the steps make only what the model needs.
    is_evaluated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        refuse_script_classes(self._network_paths())
        generated = [self.outputs, self.splits.folder / "splits", self.splits.folder / "repeats"]
        for key, name in self.settings.files.items():
            path = (self.data_root / Path(name).expanduser()).resolve()
            for output in map(Path.resolve, generated):
                if path.is_relative_to(output) or output.is_relative_to(path):
                    raise RecomboError(
                        f"{key}: {name} overlaps {output}, which each run replaces. "
                        "Keep the data and the study in separate folders."
                    )

    @property
    def home(self) -> Path:
        """The study's folder. In a temporary copy made by `dvc exp run`, the original one."""
        root = Path(os.environ.get("DVC_ROOT", self.folder)).resolve()
        return root if self.folder.resolve().is_relative_to(root / ".dvc/tmp") else self.folder

    @property
    def name(self) -> str:
        return self.home.resolve().name

    @property
    def repeats(self) -> range:
        return range(self.settings.repeats)

    def seed(self, repeat: int) -> int:
        return self.settings.seed + repeat

    @property
    def splits(self) -> SplitStore:
        return SplitStore(self.folder / "data")

    @property
    def projected(self) -> SplitStore:
        """The splits as features, which `project` writes if the networks read those."""
        return SplitStore(self.outputs / "project")

    def generate(self, side_by_side: SideBySide | None = None) -> Iterator[GeneratedSplits]:
        possible = self.possible_path if self.settings.embed.prompt else None
        return generate_repeats(self.settings, self.data_root, possible, side_by_side)

    def dataset(self, spec: InputSpec) -> Dataset:
        """The user's data with its original inputs, for an encoder. `spec` is `generate`'s."""
        return load_dataset(self.settings.data, None, self.data_root, spec=spec)

    def save(self, name: str, value: Any) -> None:
        """Keeps a step's result as `outputs/NAME`. People can read one whose name ends in .json."""
        if name.endswith(".json"):
            write_json(self.outputs / name, value)
        else:
            (Storage(str(self.outputs.absolute())) / name).save(value)

    def has(self, name: str) -> bool:
        return (self.outputs / name).exists()

    def load(self, name: str) -> Any:
        if name.endswith(".json"):
            return read_json(self.outputs / name)
        if (value := (Storage(str(self.outputs.absolute())) / name).load()) is None:
            raise RecomboError(
                f"{self.outputs / name} is missing or damaged. Run `recombo run` to make it."
            )
        return value

    @property
    def data_root(self) -> Path:
        """The folder from which the relative paths of the `data` settings start."""
        return self.folder

    @property
    def possible_path(self) -> Path | None:
        path = self.settings.predict.possible
        return self.folder / Path(path).expanduser() if path else None

    @property
    def outputs(self) -> Path:
        return self.folder / "outputs"

    @property
    def plugin_folders(self) -> list[Path]:
        """Where plug-ins are looked for, before the installed packages."""
        return [self.folder / "plugins", self.folder] if self._plugin_modules() else []

    def _plugin_modules(self) -> set[str]:
        methods = {top_module(name) for name in self.settings.methods.compare if ":" in name}
        return set(map(top_module, self._network_paths())) | methods

    def _network_paths(self) -> list[str]:
        model = self.settings.model
        names = [model.encoder, model.composition, model.predictor, self.settings.embed.model]
        for key in ("model.encoder", "model.composition", "model.predictor"):
            names += self.settings.tune.space.get(key, [])
        return list(filter(is_import_path, names))

    def plugin_sources(self) -> list[Path]:
        """The file or folder of each plug-in's code. plugins/ counts whole, helpers and all.

        An installed method, such as one of scikit-learn's, is a library like any other.
        """
        sources, networks = set(), set(map(top_module, self._network_paths()))
        for module in self._plugin_modules():
            spec = PathFinder.find_spec(module, [*map(str, self.plugin_folders), *sys.path])
            if spec is None:
                continue
            for path in map(Path, spec.submodule_search_locations or [str(spec.origin)]):
                shared = self.plugin_folders[0]
                if module in networks or not path.parent.name.endswith("-packages"):
                    sources.add(shared if path.is_relative_to(shared) else path)
        return sorted(sources)

    @property
    def scratch(self) -> Path:
        """Checkpoints and logs. DVC deletes a stage's outputs before a rerun, but not these."""
        return self.folder / ".recombo"

    @property
    def id(self) -> str:
        """Tells this study from others in a shared storage, and on a shared tracking server."""
        path = self.scratch / "id"
        if not path.exists():
            write_text(path, uuid4().hex[:16])
        # A copy of a study is another study.
        return content_hash(path.read_text(), str(self.folder.resolve()))

    @property
    def storage(self) -> Storage:
        """Checkpoints and other finished pieces of work, and on a cluster the splits."""
        shared = self.settings.cluster.storage
        if not shared:
            return Storage(str(self.scratch / "work"))
        root = shared if "://" in shared else str(self.folder / Path(shared).expanduser())
        return Storage(root) / f"study-{self.id}"

    def code_hash(self) -> str:
        """A hash of the plug-ins, and of all the package's code but the report's."""
        computing = [path for path in sorted(PACKAGE.iterdir()) if path.name != "report"]
        return code_hash([*computing, *self.plugin_sources()])

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One run at a time. The system frees the lock when its process ends, however it ends."""
        self._refuse_foreign_files()
        self.scratch.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.scratch / "run.lock").acquire(timeout=0)
        except Timeout:
            raise RecomboError(
                f"Another run is in progress in {self.folder}. Wait for it."
            ) from None
        with lock:
            for leftover in self.outputs.glob(".*.partial"):
                remove(leftover)
            yield

    def _refuse_foreign_files(self) -> None:
        """Where no study has run yet, an outputs/model or data/splits is the user's own."""
        if self.scratch.exists() or (self.folder / "dvc.lock").exists():
            return
        if (self.outputs / "inputs.json").exists() and self.splits.audit_path.exists():
            return
        paths = [self.folder / name for name in _RESULT_PATHS]
        # Features may have been copied from another study, to save computing them again.
        if not (self.outputs / "embed/encoder.json").exists():
            paths.append(self.outputs / "embed")
        for path in paths:
            if path.exists():
                raise RecomboError(
                    f"{path} was not made by a study, and a run would replace it. Move it, or "
                    "choose another folder."
                )


@dataclass(frozen=True)
class MemoryStudy(Study):
    """An estimator's study of the `given` data. Features and checkpoints go to `workspace`."""

    given: Dataset
    workspace: Path
    _values: dict[str, Any] = field(default_factory=dict)
    is_evaluated = False

    def __post_init__(self) -> None:
        """It replaces no file, and no other process needs its plug-ins."""

    @property
    def outputs(self) -> Path:
        return self.workspace

    @property
    def scratch(self) -> Path:
        return self.workspace

    def code_hash(self) -> str:
        """Its journal lasts for one fit, during which the code cannot change."""
        return ""

    @cached_property
    def splits(self) -> SplitStore:
        return MemorySplits()

    @cached_property
    def projected(self) -> SplitStore:
        return MemorySplits()

    def generate(self, side_by_side: SideBySide | None = None) -> Iterator[GeneratedSplits]:
        return split_repeats(self.given, self.settings)

    def dataset(self, spec: InputSpec) -> Dataset:
        return self.given

    def save(self, name: str, value: Any) -> None:
        self._values[name] = value

    def has(self, name: str) -> bool:
        return name in self._values

    def load(self, name: str) -> Any:
        return self._values[name]
