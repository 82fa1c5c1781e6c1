"""The scripts in slurm/, on a real Slurm."""

import json
import os
import re
import shlex
import signal
import sys

import pytest

from tests.cluster.network import processes_on
from tests.cluster.processes import is_gone, rank_of
from tests.cluster.slurm import two_node_slurm
from tests.harness import LOCKSTEP, ROOT, execute, read_lines, write_lines
from tests.launcher.batch.jobs import MODEL, Job, answers, numbered, wait_until

pytestmark = pytest.mark.alone

SCRIPTS = ROOT / "slurm"
ENDLESS = numbered(100_000, max_tokens=100)

# Notes what each process was given, and becomes lockstep.
SPY = """#!/bin/sh
echo "${{SLURM_STEP_ID:-batch}} $(hostname) ${{CUDA_VISIBLE_DEVICES:-none}}" >>{folder}/processes
exec {program} "$@"
"""


@pytest.fixture(scope="module")
def slurm():
    with two_node_slurm() as cluster:
        yield cluster


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "a user's folder"
    path.mkdir()
    spy = path / "spy"
    spy.write_text(SPY.format(folder=shlex.quote(str(path)), program=shlex.quote(str(LOCKSTEP))))
    spy.chmod(0o755)
    return path


def submit_in(slurm, folder, script, *words):
    """Returns the ids of the jobs, in order."""
    env = {"LOCKSTEP": "./spy", "LOCKSTEP_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    result = slurm.execute("env", "-C", folder, SCRIPTS / script, *words, env=env)
    ids = re.findall(r"^job (\d+)", result.stderr, re.MULTILINE)
    assert result.stdout.split() == ids[-1:]
    return ids


def submit(slurm, job, script, *options, flags=()):
    words = [*options, MODEL, job.input.name, job.out.name, "--device", "cpu", *flags]
    return submit_in(slurm, job.out.parent, script, *words)


def log_of(folder, job):
    return (folder / f"slurm-{job}.out").read_text()


def answers_without_slurm(folder, requests, *flags, ranks=None):
    job = Job(folder, requests, name="direct.jsonl")
    job.run("--device", "cpu", *flags, ranks=ranks)
    return answers(job.results())


@pytest.mark.full
def test_one_node_converts_without_gpus_and_then_shows_each_rank_all_of_them(slurm, folder):
    job = Job(folder, numbered(6))
    preparation, run = submit(slurm, job, "one-node", "--gpus-per-node=2")
    assert slurm.wait_for(run) == "COMPLETED", log_of(folder, run)
    assert "converting" in log_of(folder, preparation)
    assert "converting" not in log_of(folder, run)
    assert re.fullmatch(r"batch n\d none\n(0 n\d 0,1\n){2}", (folder / "processes").read_text())
    assert answers(job.results()) == answers_without_slurm(folder, numbered(6), ranks=2)


@pytest.mark.full
def test_several_nodes_requeue_at_the_time_limit_and_finish(slurm, folder):
    job = Job(folder, ENDLESS)
    options = [2, "--gpus-per-node=2", "--time=10"]
    _, run = submit(slurm, job, "several-nodes", *options, flags=["--max-num-seqs", 2])
    wait_until(job.saved, 120)
    # Slurm looks at the limits twice a minute, and then sends the signal that the script asked for.
    slurm.execute("scontrol", "update", f"job={run}", "TimeLimit=2")
    assert slurm.wait_for(run, "PENDING") == "PENDING", log_of(folder, run)
    slurm.execute("scontrol", "hold", run)
    saved = {line["custom_id"] for line in read_lines(job.partial)}
    write_lines(job.input, [line for line in ENDLESS if line["custom_id"] in saved] + ENDLESS[-1:])
    slurm.execute("scontrol", "update", f"job={run}", "TimeLimit=10")
    slurm.execute("scontrol", "release", run)
    assert slurm.wait_for(run) == "COMPLETED", log_of(folder, run)
    assert slurm.describe(run)["Restarts"] == "1"
    assert job.manifest()["requests"]["resumed"] == len(saved) == len(job.results()) - 1
    assert "stopped early by SIGUSR1" in log_of(folder, run)
    assert log_of(folder, run).count("4 ranks (tp 2, dp 2)") == 2


@pytest.mark.full
def test_an_allocation_that_finishes_nothing_fails(slurm, folder):
    job = Job(folder, numbered(2))
    job.run()
    write_lines(job.input, numbered(4))
    _, run = submit(slurm, job, "one-node", "--ntasks-per-node=2", flags=["--time-limit", 0.01])
    assert slurm.wait_for(run) == "FAILED"
    assert slurm.describe(run)["Restarts"] == "0"
    assert "finished no request" in log_of(folder, run)


@pytest.mark.full
def test_an_array_merges_its_shards_though_one_is_requeued(slurm, folder):
    requests = numbered(600, max_tokens=100)
    job = Job(folder, requests)
    last = Job(folder, name="out.jsonl.shard-2")
    flags = ["--max-num-seqs", 1]
    _, array, merge = submit(slurm, job, "array", 3, "--ntasks-per-node=1", flags=flags)
    wait_until(last.saved, 120)
    slurm.execute("scancel", "--signal=USR1", f"{array}_2")
    assert slurm.wait_for(f"{array}_2", "PENDING") == "PENDING"
    assert slurm.wait_for(merge) == "COMPLETED"
    assert [slurm.describe(f"{array}_{task}")["Restarts"] for task in range(3)] == ["0", "0", "1"]
    expected = answers_without_slurm(folder, requests)
    assert answers(job.results()) == expected

    *_, merge = submit(slurm, job, "array", 3, "--ntasks-per-node=1")
    assert slurm.wait_for(merge) == "COMPLETED", log_of(folder, merge)
    assert answers(job.results()) == expected


@pytest.mark.full
def test_a_stopped_rank_fails_the_job_and_frees_its_nodes(slurm, folder):
    job = Job(folder, ENDLESS)
    flags = ["--max-num-seqs", 2, "--stall-timeout", 2, "--tp", 2]
    _, run = submit(slurm, job, "several-nodes", 2, "--ntasks-per-node=1", flags=flags)
    wait_until(job.saved, 120)
    [victim] = [pid for pid in processes_on(slurm.namespace) if rank_of(pid) == 0]
    os.kill(victim, signal.SIGSTOP)
    assert slurm.wait_for(run) == "FAILED"
    assert "error: rank 0 has been silent" in log_of(folder, run)
    assert slurm.describe(run)["ExitCode"] == "1:0"
    wait_until(lambda: is_gone(victim))


@pytest.mark.full
def test_bad_lines_and_flags_are_found_before_a_gpu_is_taken(slurm, folder):
    job = Job(folder, [*numbered(2), {"prompt": [1] * 100}])
    for flags, message in [("--tpp=2", "unknown flag"), ("--max_model_len=64", "in.jsonl:3")]:
        preparation, run = submit(slurm, job, "one-node", "--gpus-per-node=1", flags=[flags])
        assert slurm.wait_for(run) == "CANCELLED"
        assert message in log_of(folder, preparation)
    assert not job.files()
    _, run = submit(slurm, job, "one-node", "--gpus-per-node=1", "--allow-bad-lines", flags=[flags])
    assert slurm.wait_for(run) == "COMPLETED"
    assert job.manifest()["requests"]["failed"] == 1


EVALUATION = """
import openai, sys
client = openai.OpenAI()
assert str(client.base_url) == sys.argv[1]
answer = client.completions.create(model="any", prompt="Hello", max_tokens=3, temperature=0)
print("tokens:", answer.usage.completion_tokens)
sys.exit(int(sys.argv[2]))
"""


@pytest.mark.full
def test_an_evaluation_gets_a_server_and_gives_the_job_its_status(slurm, folder):
    def evaluate(status, *flags):
        client = [sys.executable, "-c", EVALUATION, "{url}/v1/", status]
        words = ["--gpus-per-node=2", MODEL, "--device", "cpu", *flags, "--", *client]
        [job] = submit_in(slurm, folder, "evaluate", *words)
        slurm.wait_for(job)
        return slurm.describe(job)["ExitCode"], log_of(folder, job)

    for status in (0, 3):
        code, log = evaluate(status)
        assert code == f"{status}:0", log
        assert "tokens: 3" in log and "with every request answered" in log
    code, log = evaluate(0, "--tp", 3)
    assert code == "2:0" and "tokens" not in log


@pytest.mark.full
def test_fusions_are_compared_at_each_rate(slurm, folder):
    flags = ["--model", MODEL, "--quantization", "fp8", "--device", "cpu", "--num-prompts", 2]
    flags += ["--input-len", 8, "--output-len", 3]
    [job] = submit_in(slurm, folder, "fusion", "--ntasks-per-node=2", "out", *flags)
    assert slurm.wait_for(job) == "COMPLETED", log_of(folder, job)
    names, *rows = map(str.split, (folder / "out" / "fusion.txt").read_text().splitlines())
    assert [row[0] for row in rows] == ["1"] * 3 + ["5"] * 3 + ["10"] * 3
    for rate, fusion, *values in rows:
        figures = json.loads((folder / "out" / f"{fusion}-{rate}.json").read_text())
        assert list(map(float, values)) == [figures[name] for name in names[2:]]
        assert figures["request_rate"] == int(rate)
        assert figures["command"].count("--no-fuse") == ["norm+quant", "norm", "unfused"].index(
            fusion
        )


@pytest.mark.full
def test_a_sweep_takes_the_ranks_of_all_its_nodes(slurm, folder):
    flags = ["--device", "cpu", "--num-prompts", 2, "--input-len", 8, "--output-len", 3]
    words = ["--nodes=2", "--ntasks-per-node=1", MODEL, "out", *flags]
    [job] = submit_in(slurm, folder, "scaling", *words)
    assert slurm.wait_for(job) == "COMPLETED", log_of(folder, job)
    record = json.loads((folder / "out" / "sweep.json").read_text())
    assert [each["layout"] for each in record["layouts"]] == ["tp1-dp1", "tp2-dp1", "tp1-dp2"]
    assert "2 nodes" in (folder / "out" / "tp2-dp1.throughput.log").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("one-node M in.jsonl out", "give --gpus-per-node"),
        ("one-node --gpus-per-task=1 M in.jsonl out", "each other's GPUs"),
        ("one-node --gpus-per-node=8 M in.jsonl out --overwrite", "at each requeue"),
        ("one-node --gpus-per-node=8 M absent out", "absent is not a file"),
        ("one-node --gpus-per-node=8 M in.jsonl absent/out", "cannot be written"),
        ("one-node --gpus-per-node=8 --time 10 M in.jsonl out", "--NAME=VALUE"),
        ("several-nodes --gpus-per-node=8 M in.jsonl out", "NODES must be a number"),
        ("array 4 --gpus-per-node=8 M in.jsonl", "give MODEL, IN and OUT"),
        ("evaluate --gpus-per-node=8 M --tp 8", "a COMMAND is needed"),
        ("evaluate --gpus-per-node=8 M lm_eval", "follows MODEL"),
        ("scaling --gpus-per-node=8 M", "give MODEL and FOLDER"),
        ("fusion", "give FOLDER"),
    ],
)
def test_mistakes_are_refused_before_anything_is_submitted(tmp_path, words, message):
    Job(tmp_path, numbered(1))
    script, *arguments = words.split()
    # Should a mistake get through, it must not reach a cluster that this machine belongs to.
    (tmp_path / "sbatch").symlink_to("/bin/false")
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    result = execute("env", "-C", tmp_path, SCRIPTS / script, *arguments, env=env, status=2)
    assert message in result.stderr
