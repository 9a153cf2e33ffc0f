"""Runs training, tuning and inference on Ray. No other package imports Ray."""

import os

# Turn off Ray's usage reports. It reads these variables when it is imported.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "disabled://"
