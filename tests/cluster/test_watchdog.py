"""A rank that stops or hangs is named; one that is slow or idle is not."""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import time

import pytest

from tests.cluster.processes import adopting_orphans, hang, leaving_nothing, ranks_of
from tests.harness import LOCKSTEP, driver, execute, read_lines
from tests.launcher.batch.jobs import Job, numbered, wait_until

pytestmark = pytest.mark.alone

LONG = numbered(5_000, max_tokens=20)
FLAGS = ["--device", "cpu", "--max-num-seqs", 4, "--stall-timeout", 2]
LIBRARY = ["--allreduce", "library"]


def stop(pid):
    os.kill(pid, signal.SIGSTOP)


def blamed(log):
    """The rank that the first error is about, as opposed to the one that reports it."""
    found = re.search(r"^lockstep: error(?: on rank \d+)?: (.*)", log, re.MULTILINE)
    assert found, log
    assert "--stall-timeout" in found[1]
    return int(re.match(r"rank (\d+) ", found[1])[1])


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@contextlib.contextmanager
def running(job, *flags, ranks, **options):
    """A job that has saved its first line, and its ranks, of which nothing may be left after."""
    with job.start(*FLAGS, *flags, ranks=ranks, **options) as process:
        try:
            if process.stdin:
                process.stdin.write(job.input.read_text())
                process.stdin.flush()
            wait_until(job.saved)
            pids = ranks_of(process) if ranks else [process.pid]
            with leaving_nothing(pids):
                yield process, pids
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("fault", "victim", "ranks", "flags"),
    [
        (stop, 1, 3, LIBRARY),
        (hang, 0, 2, LIBRARY),
        full(stop, 0, 3, LIBRARY),
        full(hang, 2, 3, LIBRARY),
        full(stop, 0, 2, []),
        full(stop, 2, 3, []),
        full(hang, 1, 3, []),
        full(stop, 3, 4, ["--tp", 2, *LIBRARY]),
        full(hang, 3, 4, ["--tp", 2, *LIBRARY]),
        full(stop, 0, 2, ["--dp", 2]),
        full(hang, 0, None, []),
    ],
)
def test_a_stalled_rank_is_named_and_finished_lines_are_kept(tmp_path, fault, victim, ranks, flags):
    job = Job(tmp_path, LONG)
    with running(job, *flags, ranks=ranks) as (process, pids):
        saved = job.saved()
        fault(pids[victim])
        assert blamed(process.communicate(timeout=20)[1]) == victim
        assert process.returncode == 1
    assert len(read_lines(job.partial)) >= saved


@pytest.mark.parametrize("fault", [stop, full(hang)])
def test_waiting_for_input_is_no_stall_but_hides_none(tmp_path, fault):
    job = Job(tmp_path, numbered(1))
    flags = ["-i", "-", "--stall-timeout", 1]
    with running(job, *flags, ranks=2, stdin=subprocess.PIPE) as (process, pids):
        time.sleep(2.5)
        assert process.poll() is None
        fault(pids[0])
        assert process.wait(20) == 1
        assert blamed(process.stderr.read()) == 0


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], LIBRARY])
def test_a_job_that_is_suspended_whole_goes_on(tmp_path, flags):
    job = Job(tmp_path, LONG)
    with running(job, *flags, ranks=2) as (process, pids):
        for pid in pids:
            stop(pid)
        time.sleep(5)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.2)
        time.sleep(1)
        process.send_signal(signal.SIGUSR1)
        assert process.wait(40) == 75


def test_a_rank_that_never_starts_is_named(tmp_path):
    script = 'if [ "$PMIX_RANK" = 1 ]; then kill -STOP $$; fi; exec "$@"'
    words = Job(tmp_path, numbered(1)).words("--stall-timeout", 1)
    log = execute("sh", "-c", script, "sh", LOCKSTEP, *words, ranks=2, status=1, timeout=25).stderr
    assert blamed(log) == 1


@pytest.mark.parametrize(
    "fault",
    ["stops-while-loading", "stops-as-mpi-ends", "spins-in-a-step", full("blocks-while-loading")],
)
def test_stalls_at_chosen_moments(fault):
    assert blamed(execute(driver("watchdog"), fault, ranks=3, status=1, timeout=60).stderr) == 1


def test_slow_loading_is_no_stall():
    assert execute(driver("watchdog"), "loads-slowly", ranks=2).stderr == ""


def test_a_slow_conversion_is_no_stall(tmp_path):
    cache = tmp_path / "cache"
    env = {**os.environ, "LOCKSTEP_CACHE": str(cache)}
    job = Job(tmp_path, numbered(1))
    job.run(env=env)
    next(cache.glob("*.h5")).unlink()
    with next(cache.glob("*.lock")).open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        with job.start("--stall-timeout", 1, ranks=2, env=env) as process:
            assert "waiting for another process" in process.stderr.readline()
            time.sleep(2.5)
            turn.close()
            assert process.wait(60) == 0


@pytest.mark.full
def test_a_slow_reader_of_the_results_is_no_stall(tmp_path):
    job = Job(tmp_path, numbered(500))
    with job.start("-o", "-", "--stall-timeout", 1, stdout=subprocess.PIPE) as process:
        time.sleep(6)
        assert len([json.loads(line) for line in process.stdout]) == 500
    assert process.returncode == 0


@pytest.mark.parametrize("victim", ["launcher", full("rank"), full("launcher of a stopped rank")])
def test_a_kill_leaves_nothing_behind(tmp_path, victim):
    job = Job(tmp_path, LONG)
    with adopting_orphans(), running(job, "--stall-timeout", 600, ranks=2) as (process, pids):
        if "stopped" in victim:
            stop(pids[1])
        os.kill(pids[1] if victim == "rank" else process.pid, signal.SIGKILL)
        assert process.wait(20) != 0
