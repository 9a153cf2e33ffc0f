"""infra/slurm.sh under a real Slurm of the test's own, with two nodes on this machine."""

import getpass
import os
import secrets
import socket

import pytest

from processes import free_port, unprivileged, wait_for
from servers import Site
from support import CHECKOUT, QUICK, command, set_options, write_table

pytestmark = pytest.mark.slow

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(192.0.2.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName=first NodeHostname={host} NodeAddr=192.0.2.2 Port={ports[1]} CPUs=4 RealMemory=9000
NodeName=second NodeHostname={host} NodeAddr=192.0.2.3 Port={ports[2]} CPUs=4 RealMemory=9000
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(loopback_only, temporary_home, program, tmp_path_factory):
    """A function that runs one of Slurm's commands, as the user of its daemons."""
    munged, controller, daemon = map(program, ("munged", "slurmctld", "slurmd"))
    with Site(tmp_path_factory.mktemp("slurm"), temporary_home) as site:
        # Slurm resolves no address where there is only loopback. This bridge leads nowhere.
        addresses = [f"address add 192.0.2.{number}/24 dev hub" for number in (1, 2, 3)]
        for words in ("link add name hub type bridge", *addresses, "link set hub up"):
            command("ip", *words.split(), cwd="/")
        site.callback(command, "ip", "link", "delete", "hub", cwd="/")
        folder, user = site.ray_folder, "nobody" if unprivileged() else getpass.getuser()
        os.chmod(folder, 0o777)
        ports, host = [free_port() for _ in range(3)], socket.gethostname().partition(".")[0]
        configuration = site.logs / "slurm.conf"
        configuration.write_text(CONFIGURATION.format(**locals()))
        temporary_home.setenv("SLURM_CONF", str(configuration))
        (site.logs / "key").write_bytes(secrets.token_bytes(64))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("pid", "seed")]
        munge = [munged, "--foreground", "--force", f"--socket={folder}/munge", *files]
        site.start("munge", [*munge, f"--key-file={site.logs}/key"]).printed("Starting")
        site.start("slurmctld", [controller, "-D"], ports[0])
        for name, port in zip(("first", "second"), ports[1:], strict=True):
            site.start(name, [daemon, "-D", "-N", name], port)

        def run(*arguments, cwd="/"):
            return command(*unprivileged(), *arguments, cwd=cwd).strip()

        try:
            yield run
        finally:
            run("scancel", "--partition=all")
            wait_for(lambda: not run("squeue", "--noheader"), 100)


def test_a_job_on_two_nodes_requeues_itself_and_resumes(slurm, tmp_path):
    write_table(tmp_path / "rows.csv")
    settings = {**QUICK, "tune.trials": 0, "train.steps": 2000, "train.checkpoint_every": 50}
    options = ["--data", "rows.csv", "--factors", "shape,color", *set_options(settings)]
    command("recombo", "init", "study", *options, cwd=tmp_path)
    study, log = tmp_path / "study", tmp_path / "job.log"
    submit = ["sbatch", "--parsable", "--nodes=2", "--cpus-per-task=1", "--mem=6000", "-o", log]
    job = slurm(*submit, CHECKOUT / "infra/slurm.sh", "-S", "train.workers=2", cwd=study)

    def is_listed():
        return slurm("squeue", "--noheader")

    def checkpoints():
        found = set(study.glob(".recombo/work/train/*/checkpoint-*0"))
        assert found or is_listed(), log.read_text()
        return found

    wait_for(checkpoints, 200)
    # What Slurm sends shortly before the time limit.
    slurm("scancel", "--batch", "--signal=USR1", job)
    wait_for(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", job), 100)
    before = checkpoints()
    assert min(wait_for(lambda: checkpoints() - before)) > max(before)
    wait_for(lambda: not is_listed())
    state = slurm("scontrol", "show", "job", job)
    assert "JobState=COMPLETED" in state and "Restarts=1" in state, log.read_text()
    assert "Stopped in train" in log.read_text() and (study / "outputs/report.html").exists()
    workers = (study / ".recombo/logs/train.log").read_text()
    assert "ip=192.0.2.2" in workers and "ip=192.0.2.3" in workers
