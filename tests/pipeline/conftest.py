import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from recombo.backends.resources import Resources
from support import CHECKOUT, QUICK, command, set_options

# A private network with a second interface and a default route that lead nowhere. Whatever
# would pick an outside interface on a real machine picks this one.
PRIVATE_NETWORK = """
ip link set lo up && ip link add outside type veth peer name nowhere &&
ip address add 192.0.2.2/24 dev outside && ip link set outside up && ip link set nowhere up &&
ip route add default via 192.0.2.1 && exec "$@"
"""
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", PRIVATE_NETWORK, "sh"]
TRACED = ["strace", "--seccomp-bpf", "-fqq", "-yy", "-e", "signal=none"]
TRACED += ["-e", "trace=bind,listen,connect,sendto,sendmmsg", "-s", "0", "-o"]


@dataclass(frozen=True)
class FinishedStudy:
    folder: Path
    scripts: Path
    package: Path
    printed: str
    network_calls: Path

    def command(self, *arguments, status=0):
        return command(*arguments, cwd=self.folder, status=status, scripts=self.scripts)

    def dvc(self, *arguments):
        return self.command("python", "-m", "dvc", *arguments)


@pytest.fixture(scope="session")
def finished(wheel_environment, tmp_path_factory):
    """One run of every stage from the command line, with its network calls traced if possible."""
    scripts, package = wheel_environment
    parent = tmp_path_factory.mktemp("outside")
    init = ["recombo", "init", "my study", "--task", "colored-digits"]
    command(*init, cwd=parent, scripts=scripts)
    shutil.copytree(CHECKOUT / "examples", parent / "my study/plugins")
    command("git", "add", "plugins", cwd=parent / "my study")
    watch = [*ISOLATED, *TRACED, parent / "network.log"]
    can_watch = shutil.which("unshare") and not subprocess.run([*watch, "true"]).returncode
    settings = {**QUICK, "data.rows": 1000, "train.workers": min(2, Resources.detect().cpus)}
    settings["model.encoder"] = "gain_decoder:LogEncoder"
    run = [*(watch if can_watch else []), "recombo", "run", *set_options(settings)]
    printed = command(*run, cwd=parent / "my study", scripts=scripts)
    return FinishedStudy(parent / "my study", scripts, package, printed, parent / "network.log")
