import shutil

import psutil
import pytest


@pytest.fixture(scope="session")
def loopback_only():
    """Servers and `ray start` listen widely, so they run only where there is no other network."""
    interfaces = psutil.net_if_stats()
    if any(stats.isup and name != "lo" for name, stats in interfaces.items()):
        pytest.skip("needs a network namespace of its own, which `make test-all` provides")


@pytest.fixture(scope="session")
def program():
    def find(name):
        return shutil.which(name) or pytest.skip(f"needs {name}; CONTRIBUTING.md says where from")

    return find
