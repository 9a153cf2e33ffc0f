"""Logs runs and models to MLflow. No other package imports MLflow."""

import os

# MLflow reads this when it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# By default MLflow retries an unreachable server for minutes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
