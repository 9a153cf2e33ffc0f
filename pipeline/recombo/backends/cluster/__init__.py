"""Runs training, tuning and inference on Ray. No other package imports Ray."""

import os

# Turn off Ray's usage reports. It reads these variables when it is imported.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "disabled://"


# A thread that calls Ray after shutdown must not start a new one with the default options.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
