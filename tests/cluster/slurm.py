"""A real Slurm of two nodes with two make-believe GPUs each, private to a network namespace."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cluster.network import two_nodes
from tests.harness import execute
from tests.launcher.batch.jobs import wait_until

NODES = ["n1", "n2"]
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"}

# PMIx needs a TmpFS for each node. A requeued job waits for cred_expire to pass.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
TmpFS={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MinJobAge=3600
GresTypes=gpu
NodeName=n[1-2] NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=8 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, folder, namespace):
        self.folder = folder
        self.namespace = namespace
        self.prefix = ["ip", "netns", "exec", namespace, "env", f"SLURM_CONF={folder}/slurm.conf"]

    def execute(self, *words, **options):
        # Run from inside a real job, the tests must not speak to that job's cluster.
        outer = [f"--unset={name}" for name in os.environ if re.match("SLURM|SBATCH|SRUN", name)]
        return execute("env", *outer, *self.prefix, *words, **options)

    def configure(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n")
        for name in ("gpu0", "gpu1"):
            (folder / name).symlink_to(os.devnull)
        for name in ("state", *NODES):
            (folder / name).mkdir()
        execute("mungekey", "--create", "--keyfile", folder / "munge.key")

    @contextlib.contextmanager
    def daemon(self, name, *words):
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen([*self.prefix, *words], stdout=log, stderr=log)
        try:
            yield
        finally:
            process.kill()
            process.wait()

    def start(self, stack):
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = self.folder / "munge.socket"
        stack.enter_context(self.daemon("munge", "munged", "-F", "-f", "-S", socket, *files))
        wait_until(socket.exists)
        stack.enter_context(self.daemon("controller", "slurmctld", "-D", "-c"))
        for node in NODES:
            script = f"hostname {node}; exec slurmd -D -N {node}"
            stack.enter_context(self.daemon(node, "unshare", "--uts", "sh", "-c", script))
        idle = ["idle"] * len(NODES)
        wait_until(lambda: self.execute("sinfo", "-hNo%t", status=None).stdout.split() == idle)

    def describe(self, job):
        """What scontrol shows of a job, or of an array's first task."""
        line = self.execute("scontrol", "--oneliner", "show", "job", job).stdout.splitlines()[0]
        return dict(word.split("=", 1) for word in line.split() if "=" in word)

    def wait_for(self, job, *states):
        wait_until(lambda: self.describe(job)["JobState"] in {*states, *ENDED}, 180)
        return self.describe(job)["JobState"]


@contextlib.contextmanager
def two_node_slurm():
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("Slurm is not installed; ./dev test --full installs it")
    with contextlib.ExitStack() as stack:
        # Sockets need a shorter path than pytest's folders have.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))
        slurm = Slurm(folder, stack.enter_context(two_nodes(folder)).nodes[0])
        slurm.configure()
        slurm.start(stack)
        yield slurm
