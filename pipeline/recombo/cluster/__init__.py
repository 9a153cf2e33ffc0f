"""The only importer of Ray."""

import os

# Ray reads these as it is imported. Without them it reports usage.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "disabled://"
