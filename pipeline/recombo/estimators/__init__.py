"""The Python entry points: `Classifier`, `Regressor`, `CombinationKFold` and `run`."""
