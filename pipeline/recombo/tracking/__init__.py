"""The only importer of MLflow."""

import os

# MLflow reads this as it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Its default keeps retrying a dead server for minutes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
