"""The package that pickles and MLflow models of formats 3 and 4 import first."""

from recombo.model.migrations import register_old_modules

__path__: list[str] = []
register_old_modules()
