"""Jobs that are stopped or killed, and then finished by the same command."""

import contextlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.cluster.processes import ranks_of
from tests.harness import read_lines, write_lines
from tests.launcher.batch.jobs import Job, numbered, wait_until

pytestmark = pytest.mark.alone

ENDLESS = numbered(20_000, max_tokens=20)
NARROW = ["--max-num-seqs", 4]


def has_processes(job):
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if os.fsencode(job.out) in path.read_bytes():
                return True
    return False


def finish_what_was_started(job):
    """Cuts the input down to the saved requests and one more, and expects all those to be kept."""
    saved = {line["custom_id"] for line in read_lines(job.partial)}
    assert len(saved) == job.saved() > 0
    assert not job.out.exists()
    write_lines(job.input, [line for line in ENDLESS if line["custom_id"] in saved] + ENDLESS[-1:])
    job.run()
    assert job.manifest()["requests"]["resumed"] == len(saved) == len(job.results()) - 1
    assert job.files() == ["out.jsonl", "out.jsonl.manifest.json"]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(tmp_path, number):
    job = Job(tmp_path, ENDLESS)
    with job.start(*NARROW, "--drain-timeout", 1) as process:
        wait_until(job.saved)
        process.send_signal(number)
        assert process.wait(4 if number == signal.SIGUSR1 else 2) == 75
    finish_what_was_started(job)


def test_sigusr1_on_another_rank_drains_the_job(tmp_path):
    job = Job(tmp_path, ENDLESS)
    with job.start(*NARROW, ranks=2) as process:
        wait_until(job.saved)
        os.kill(ranks_of(process)[1], signal.SIGUSR1)
        assert "stopped early by SIGUSR1" in process.communicate(timeout=60)[1]
    assert process.returncode == 75
    manifest = job.manifest()
    assert (manifest["status"], manifest["requests"]["total"]) == ("stopped", len(ENDLESS))
    assert manifest["requests"]["succeeded"] == job.saved()
    finish_what_was_started(job)


def test_the_time_limit_and_the_progress_line(tmp_path):
    job = Job(tmp_path, ENDLESS)
    start = time.monotonic()
    log = job.run(*NARROW, "--time-limit", 4, "--progress", "live", status=75).stderr
    assert 3 <= time.monotonic() - start < 7
    assert "/20,000 (" in log
    assert " left" in log
    finish_what_was_started(job)


def test_a_job_that_waits_for_input_has_saved_its_lines_and_holds_its_output(tmp_path):
    job = Job(tmp_path, numbered(1))
    with job.start("-i", "-", stdin=subprocess.PIPE) as process:
        process.stdin.write(job.input.read_text())
        process.stdin.flush()
        wait_until(job.saved)
        assert "another job is writing" in job.run("--overwrite", status=2).stderr
        process.send_signal(signal.SIGUSR1)
        assert process.wait(5) == 75
    assert job.saved() == 1


@pytest.mark.parametrize("kills", [2, pytest.param(100, marks=pytest.mark.full)])
def test_kills_at_random_moments_lose_and_double_nothing(tmp_path, monkeypatch, kills):
    # A killed mpirun leaves Open MPI's own segments behind.
    monkeypatch.setenv("OMPI_MCA_btl_vader_backing_directory", str(tmp_path))
    pick = random.Random(kills)
    job = Job(tmp_path)
    kept = set()
    for _ in range(kills):
        write_lines(job.input, numbered(len(kept) + 5000, max_tokens=8))
        ranks = pick.choice([1, 2, 3])
        with job.start(*NARROW, ranks=ranks) as process:
            if pick.random() < 0.8:
                wait_until(lambda known=kept: job.saved() > len(known))
                victim = ranks_of(process)[pick.randrange(ranks)]
                time.sleep(pick.uniform(0, 0.02))
            else:
                time.sleep(pick.uniform(0.2, 0.6))
                victim = process.pid
            os.kill(victim, signal.SIGKILL)
            process.communicate()
        wait_until(lambda: not has_processes(job))  # ranks outlive a killed mpirun, briefly
        lines = job.partial.read_bytes().split(b"\n")[:-1] if job.partial.exists() else []
        assert kept <= set(lines)
        kept = set(lines)
    requests = numbered(len(kept) + 100, max_tokens=8)
    write_lines(job.input, requests)
    job.run()
    assert [line["custom_id"] for line in job.results()] == [r["custom_id"] for r in requests]
    assert kept <= set(job.out.read_bytes().splitlines())
