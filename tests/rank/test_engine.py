"""However a job is scheduled, its seeded answers are the same."""

import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.cluster.processes import ranks_of
from tests.harness import LOCKSTEP, MINIATURES, command, run_batch

MODEL = MINIATURES / "llama"
PAGE = 16
PREFIX = 4 * PAGE
ONE_AT_A_TIME = ["--max-num-seqs", 1, "--no-enable-prefix-caching", "--no-async-scheduling"]
TINY_CACHE = ["--kv-cache-tokens", 192, "--max-model-len", 160]
EXTRAS = [
    {},
    {"temperature": 0},
    {"n": 3},
    {"n": 5, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"logprobs": 2, "logit_bias": {"7": 3}},
    {"ignore_eos": False, "min_tokens": 5, "logit_bias": {"1": 100}},
    {"echo": True, "logprobs": 1},
    {"echo": True, "logprobs": 1, "max_tokens": 0},
]


def tokens(generator, count):
    return [generator.randrange(3, 500) for _ in range(count)]


def request(prompt, **fields):
    defaults = {"max_tokens": 40, "ignore_eos": True, "return_token_ids": True, "seed": 1}
    return {"prompt": prompt, **defaults, **fields}


def mixed_requests():
    generator = random.Random(1)
    prefix = tokens(generator, PREFIX)
    return [
        request(prefix[: generator.choice([0, 20, PREFIX])] + tokens(generator, 1 + i), **fields)
        | {"seed": i}
        for i, fields in enumerate(EXTRAS * 3)
    ]


def bodies(results):
    assert [result["error"] for result in results] == [None] * len(results)
    return [result["response"]["body"] for result in results]


def choices(results):
    return [choice for body in bodies(results) for choice in body["choices"]]


def cached_tokens(results):
    return [body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in bodies(results)]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    results, manifest = run_batch(folder, MODEL, mixed_requests(), *ONE_AT_A_TIME)
    assert manifest["tokens"]["cached"] == manifest["preemptions"] == 0
    return choices(results)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ([], None),
        (["--no-async-scheduling"], None),
        (["--max-num-seqs", 4, "--max-num-batched-tokens", 7], None),
        (TINY_CACHE, None),
        ([*TINY_CACHE, "--no-enable-prefix-caching", "--no-async-scheduling"], None),
        (["--dp", 2], 2),
        ([*TINY_CACHE, "--dp", 3], 3),
    ],
    ids=["default", "sync", "chunked", "preempted", "recomputed", "replicas", "tight replicas"],
)
def test_scheduling_does_not_change_answers(tmp_path, expected, flags, ranks):
    results, manifest = run_batch(tmp_path, MODEL, mixed_requests(), *flags, ranks=ranks)
    assert choices(results) == expected
    assert (manifest["preemptions"] > 0) == ("--kv-cache-tokens" in flags)


def test_replicas_of_several_ranks_answer_as_one_does(tmp_path):
    one, _ = run_batch(tmp_path, MODEL, mixed_requests(), "--tp", 2, ranks=2)
    two, _ = run_batch(tmp_path, MODEL, mixed_requests(), "--tp", 2, "--dp", 2, ranks=4)
    assert choices(two) == choices(one)


def test_a_choice_is_the_request_with_the_next_seed(tmp_path):
    prompt = tokens(random.Random(2), 37)
    requests = [request(prompt, n=6, seed=10)] + [request(prompt, seed=10 + i) for i in range(6)]
    results, _ = run_batch(tmp_path, MODEL, requests, "--max-num-seqs", 4)
    answers = [json.dumps(choice["token_ids"]) for choice in choices(results)]
    assert answers[:6] == answers[6:]
    assert len(set(answers)) > 1


@pytest.mark.parametrize("ranks", [None, 2])
def test_each_prefix_is_computed_once(tmp_path, ranks):
    generator = random.Random(3)
    documents = [tokens(generator, PREFIX + 5) for _ in range(4)]
    requests = [
        request(document + tokens(generator, 6), max_tokens=2)
        for document in documents
        for _ in range(4)
    ]
    results, manifest = run_batch(tmp_path, MODEL, requests, "--tp", 1, ranks=ranks)
    assert cached_tokens(results) == [0, PREFIX, PREFIX, PREFIX] * 4
    assert manifest["tokens"]["cached"] == 12 * PREFIX


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def stall_a_replica(model, *layout):
    """Lets a job idle, stops its second rank, gives it work, and returns what it says."""
    flags = ["--model", model, "-i", "-", "-o", "-", *layout, "--stall-timeout", 2]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command(LOCKSTEP, "run", *flags, ranks=2), text=True, **pipes) as job:
        try:
            assert any("the cache holds" in line for line in job.stderr)
            follower = ranks_of(job)[1]
            before = cpu_seconds(follower)
            time.sleep(3)
            assert job.poll() is None
            assert cpu_seconds(follower) - before < 0.3
            os.kill(follower, signal.SIGSTOP)
            lines = "".join(json.dumps(body) + "\n" for body in mixed_requests())
            _, messages = job.communicate(lines, timeout=60)
        finally:
            job.terminate()
    assert job.returncode == 1
    return messages


def test_an_idle_job_waits_cheaply_and_a_stalled_replica_is_named():
    assert ": rank 1 has " in stall_a_replica(MODEL, "--dp", 2)
