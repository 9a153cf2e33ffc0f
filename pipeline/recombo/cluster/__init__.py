"""The only importer of Ray."""

import os

# Ray reads these as it is imported. Without them it reports usage, and looks for this
# machine's address by way of a public one.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "disabled://"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
