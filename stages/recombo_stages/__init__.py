"""The command line, and the DVC pipeline that runs recombo's stages."""

import os

# Set before any library is imported, and inherited by every stage and worker.
os.environ["DVC_NO_ANALYTICS"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
