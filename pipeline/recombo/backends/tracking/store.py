"""Finds and opens the MLflow store of a study."""

import os
import sqlite3
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException
from requests import RequestException
from sqlalchemy.engine import make_url
from sqlalchemy.exc import SQLAlchemyError

from recombo.core.errors import refuse_password
from recombo.data.study import Study

TRACKING_ERRORS = (MlflowException, RequestException, SQLAlchemyError, sqlite3.Error)
# The (table, column) pairs of MLflow's database that hold absolute artifact paths.
_ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)


@dataclass(frozen=True)
class Store:
    """An MLflow tracking store: a SQLite file, or any other URI that MLflow accepts."""

    uri: str
    # The SQLite file, if the store is one.
    database: Path | None = None
    # Whether that file is in the study's folder, and so moves with it.
    is_in_study: bool = False

    @classmethod
    def of(cls, study: Study) -> "Store":
        """Resolve the study's tracking URI. A relative SQLite path starts at the study's folder."""
        uri = (
            study.settings.tracking.uri or os.getenv("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
        )
        if uri.lower().startswith("http"):
            # A password in the URI would leak into MLflow's error messages and artifact URIs.
            refuse_password(uri, "MLFLOW_TRACKING_URI")
        if not uri.startswith("sqlite:"):
            return cls(uri)
        url = make_url(uri)
        if url.database in (None, "", ":memory:") or "uri" in url.query:
            return cls(uri)
        folder = study.home
        database = folder / url.database
        absolute_uri = url.set(database=str(database)).render_as_string()
        return cls(absolute_uri, database, is_in_study=database.parent == folder)

    def open(self, name: str) -> tuple[Any, str]:
        """Return a client and the id of the named experiment, creating or restoring it first."""
        with self._lock():
            client = mlflow.MlflowClient(self.uri)
            artifact_uri = self.database.with_name("mlruns").as_uri() if self.database else None
            experiment = client.get_experiment_by_name(name)
            if not experiment:
                try:
                    return client, str(client.create_experiment(name, artifact_uri))
                except MlflowException:
                    # On a server, another study may have just created it.
                    experiment = client.get_experiment_by_name(name)
                    if not experiment:
                        raise
            if experiment.lifecycle_stage == "deleted":
                _restore_experiment(client, experiment.experiment_id)
            stored_uri = experiment.artifact_location
            if (
                self.is_in_study
                and stored_uri != artifact_uri
                and stored_uri.startswith("file:")
                and stored_uri.endswith("/mlruns")
            ):
                self._update_artifact_locations(stored_uri, str(artifact_uri))
            return client, str(experiment.experiment_id)

    def _lock(self) -> AbstractContextManager[Any]:
        """Lock the SQLite file. MLflow crashes if two processes create its tables at once."""
        if self.database is None:
            return nullcontext()
        folder = self.database.parent / ".recombo" if self.is_in_study else self.database.parent
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / f".{self.database.name}.lock")

    def _update_artifact_locations(self, old_uri: str, new_uri: str) -> None:
        """Rewrite the artifact locations after the study has moved. MLflow has no API for this."""
        with closing(sqlite3.connect(str(self.database))) as connection, connection:
            for table, column in _ARTIFACT_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"new": new_uri, "old": old_uri},
                )


def _restore_experiment(client: Any, experiment: str) -> None:
    """Restore a deleted experiment, whose name cannot be reused. Its runs stay deleted."""
    runs = client.search_runs([experiment], run_view_type=ViewType.ALL, max_results=50_000)
    client.restore_experiment(experiment)
    for run in runs:
        client.delete_run(run.info.run_id)
