"""Two nodes on one machine: network namespaces joined by a cable, each with its own host name."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess

import pytest

from tests.harness import execute
from tests.launcher.batch.jobs import wait_until

# Stands in for ssh. Open MPI tells nodes apart by their host names.
REMOTE_SHELL = """#!/bin/sh
node=$1
shift
exec ip netns exec "$node" unshare --uts sh -c "hostname $node; $*"
"""


def ip(*arguments):
    return execute("ip", *arguments).stdout


def cable_at(node):
    return json.loads(ip("-n", node, "-json", "-stats", "link", "show", "cable"))[0]


class Network:
    def __init__(self, folder):
        mark = secrets.token_hex(4)
        self.nodes = [f"lockstep-{mark}-{letter}" for letter in "ab"]
        self.remote_shell = folder / "remote_shell"
        self.remote_shell.write_text(REMOTE_SHELL)
        self.remote_shell.chmod(0o755)

    def connect(self):
        first, second = self.nodes
        ip("link", "add", "cable", "netns", first, "type", "veth", "peer", "cable", "netns", second)
        for number, node in enumerate(self.nodes, 1):
            ip("-n", node, "address", "add", f"10.77.0.{number}/24", "dev", "cable")
            ip("-n", node, "link", "set", "lo", "up")
            ip("-n", node, "link", "set", "cable", "up")
        # The kernel takes up to a second to see the carrier, and UCX passes over a link without.
        wait_until(lambda: all(cable_at(node)["operstate"] == "UP" for node in self.nodes))

    def bytes_carried(self):
        counts = cable_at(self.nodes[0])["stats64"]
        return counts["rx"]["bytes"] + counts["tx"]["bytes"]


def processes_on(node):
    return [int(pid) for pid in ip("netns", "pids", node).split()]


def remove(node):
    """Whatever runs in the namespace was started by the test that made it."""
    for pid in processes_on(node):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    ip("netns", "delete", node)


@contextlib.contextmanager
def two_nodes(folder):
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("making network namespaces needs root and iproute2")
    network = Network(folder)
    with contextlib.ExitStack() as stack:
        for node in network.nodes:
            made = subprocess.run(["ip", "netns", "add", node], capture_output=True, text=True)
            if made.returncode != 0:
                pytest.skip(f"no network namespace can be made here: {made.stderr.strip()}")
            stack.callback(remove, node)
        network.connect()
        yield network
