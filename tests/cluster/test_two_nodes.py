"""Jobs across two nodes, with Open MPI on UCX."""

import json
import os
import shlex
import signal
import subprocess

import pytest

from tests.cluster.network import processes_on, two_nodes
from tests.cluster.processes import rank_of
from tests.harness import LOCKSTEP, command, execute
from tests.launcher.batch.jobs import MODEL, Job, answers, numbered, wait_until

REQUESTS = numbered(8, max_tokens=6)
UCX = shlex.split(
    "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=self,sm,tcp"
)


@pytest.fixture
def network(tmp_path):
    with two_nodes(tmp_path) as made:
        yield made


def across(network, job, *flags, ranks):
    """The command that runs `job` with half of its ranks on each node."""
    hosts = ",".join(f"{node}:{ranks // 2}" for node in network.nodes)
    options = [*UCX, "--mca", "plm_rsh_agent", network.remote_shell, "--host", hosts]
    words = command(*options, LOCKSTEP, *job.words("--device", "cpu", *flags), ranks=ranks)
    return [network.remote_shell, network.nodes[0], f"exec {shlex.join(words)}"]


def answers_of_one_node(folder, *flags, ranks):
    job = Job(folder, REQUESTS, name="one_node.jsonl")
    job.run("--device", "cpu", *flags, ranks=ranks)
    return answers(job.results())


def test_one_model_across_two_nodes_answers_as_on_one(tmp_path, network):
    job = Job(tmp_path, REQUESTS + numbered(48, max_tokens=1)[8:])
    log = execute(*across(network, job, "--tp", 2, "--no-enable-prefix-caching", ranks=2)).stderr
    assert "2 nodes, joined by Open MPI over ucx" in log
    assert "allreduce: MPI, because the ranks are on several nodes" in log
    manifest = job.manifest()
    calls = manifest["collectives"]
    assert calls["library"] > 0 == calls["one_shot"] == calls["two_shot"]

    # Twice in each layer, each rank must learn the other's FP32 share of every prompt token.
    config = json.loads((MODEL / "config.json").read_text())
    sums = 2 * config["num_hidden_layers"] * config["hidden_size"] * manifest["tokens"]["prompt"]
    assert network.bytes_carried() > 2 * 4 * sums

    assert answers(job.results())[:8] == answers_of_one_node(tmp_path, ranks=2)


def test_nodes_are_replicas_by_default(tmp_path, network):
    job = Job(tmp_path, REQUESTS)
    log = execute(*across(network, job, ranks=4)).stderr
    assert "4 ranks (tp 2, dp 2)" in log
    assert "2 nodes, joined by Open MPI over ucx" in log
    assert job.manifest()["collectives"]["one_shot"] > 0
    assert answers(job.results()) == answers_of_one_node(tmp_path, ranks=2)


def test_a_stopped_rank_on_the_other_node_is_named(tmp_path, network):
    job = Job(tmp_path, numbered(5_000, max_tokens=20))
    words = across(network, job, "--tp", 2, "--max-num-seqs", 4, "--stall-timeout", 2, ranks=2)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(job.saved)
            [victim] = [pid for pid in processes_on(network.nodes[1]) if rank_of(pid) == 1]
            os.kill(victim, signal.SIGSTOP)
            assert "error: rank 1 has been silent" in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == 1
    wait_until(lambda: not any(map(processes_on, network.nodes)), 10)


def test_sigusr1_on_the_other_node_alone_drains_the_job(tmp_path, network):
    job = Job(tmp_path, numbered(20_000, max_tokens=4))
    words = across(network, job, "--max-num-seqs", 4, ranks=2)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(job.saved)
            [other] = [pid for pid in processes_on(network.nodes[1]) if rank_of(pid) == 1]
            os.kill(other, signal.SIGUSR1)
            assert "stopped early by SIGUSR1" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 75
    assert job.manifest()["requests"]["succeeded"] == job.saved()
