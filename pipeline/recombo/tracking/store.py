"""Where a study's runs go, and the experiment that holds them."""

import os
import sqlite3
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException
from sqlalchemy.engine import make_url

from recombo.experiment.study import Study

# The columns in which MLflow keeps the absolute place of artifacts.
_PLACES = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)


@dataclass(frozen=True)
class Store:
    uri: str
    # The SQLite file, if it is one.
    database: Path | None = None
    # Whether that file lies in the study, and so moves with it.
    is_own: bool = False

    @classmethod
    def of(cls, study: Study) -> "Store":
        given = study.settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
        url = (
            make_url(given or "sqlite:///mlflow.db")
            if (given or "sqlite:").startswith("sqlite:")
            else None
        )
        if url is None or url.database in (None, "", ":memory:") or "uri" in url.query:
            return cls(str(given))
        home = _home(study.folder)
        database = home / url.database
        return cls(
            url.set(database=str(database)).render_as_string(), database, database.parent == home
        )

    def open(self, name: str) -> tuple[Any, str]:
        """A client, and the id of the experiment of that name."""
        with self._lock():
            client = mlflow.MlflowClient(self.uri)
            artifacts = self.database and self.database.with_name("mlruns").as_uri()
            if not (found := client.get_experiment_by_name(name)):
                try:
                    return client, str(client.create_experiment(name, artifacts))
                except MlflowException:
                    # On a server, another study may just have made it.
                    if not (found := client.get_experiment_by_name(name)):
                        raise
            if found.lifecycle_stage == "deleted":
                _reopen(client, found.experiment_id)
            before = found.artifact_location
            if (
                self.is_own
                and before != artifacts
                and before.startswith("file:")
                and before.endswith("/mlruns")
            ):
                self._move_artifacts(before, str(artifacts))
            return client, str(found.experiment_id)

    def _lock(self) -> Any:
        """MLflow cannot make the tables of one file from two processes at once."""
        if self.database is None:
            return nullcontext()
        folder = self.database.parent / ".recombo" if self.is_own else self.database.parent
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / f".{self.database.name}.lock")

    def _move_artifacts(self, before: str, now: str) -> None:
        """The study has moved. MLflow has no call for this."""
        with closing(sqlite3.connect(str(self.database))) as connection, connection:
            for table, column in _PLACES:
                connection.execute(
                    f"UPDATE {table} SET {column} = :now || substr({column}, length(:before) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:before) + 1) = :before || '/'",
                    {"now": now, "before": before},
                )


def _home(folder: Path) -> Path:
    """DVC runs a queued or temporary experiment in a copy, which it then deletes."""
    root = Path(os.environ.get("DVC_ROOT", folder)).resolve()
    return root if folder.resolve().is_relative_to(root / ".dvc/tmp") else folder


def _reopen(client: Any, experiment: str) -> None:
    """A deleted experiment keeps its name. It comes back, and its runs stay deleted."""
    runs = client.search_runs([experiment], run_view_type=ViewType.ALL, max_results=50_000)
    client.restore_experiment(experiment)
    for run in runs:
        client.delete_run(run.info.run_id)
