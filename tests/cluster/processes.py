"""Looks at, and interferes with, the ranks of a job that a test started."""

import contextlib
import ctypes
import os
import re
import signal
from pathlib import Path

import pytest

from tests.launcher.batch.jobs import wait_until

PTRACE_SEIZE, PTRACE_INTERRUPT = 0x4206, 0x4207
PR_SET_CHILD_SUBREAPER = 36


def rank_of(pid):
    variables = Path(f"/proc/{pid}/environ").read_bytes()
    found = re.search(rb"(?:^|\0)PMIX_RANK=(\d+)", variables)
    return int(found[1]) if found else None


def ranks_of(launcher):
    """The process ids of the ranks that `launcher` started, in rank order."""
    lists = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    return sorted((int(pid) for each in lists for pid in each.read_text().split()), key=rank_of)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def shared_memory_of(pid):
    """Checks, each of which tells whether one of the process's shared segments still exists."""
    checks = []
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        inode, path = (line.split() + [""])[4:6]
        if path.startswith("/dev/shm/"):
            checks.append(Path(path).exists)
        elif path.startswith("/SYSV"):
            checks.append(lambda segment=inode: segment in system_v_segments())
    return checks


def system_v_segments():
    return [line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]


@contextlib.contextmanager
def leaving_nothing(ranks):
    """Expects the ranks and their shared memory to be gone after the block."""
    segments = [check for pid in ranks for check in shared_memory_of(pid)]
    assert segments or len(ranks) == 1
    try:
        yield
        wait_until(lambda: all(map(is_gone, ranks)), 10)
        wait_until(lambda: not any(exists() for exists in segments), 10)
    finally:
        for pid in ranks:
            if not is_gone(pid):
                os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def adopting_orphans():
    """As a container's first process does. The kernel then sends a stopped orphan no SIGHUP."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def hang(pid):
    """Holds the main thread as a debugger would, while the others run on, until the process dies.

    The holder is a child, which must collect that death before the launcher can see it.
    """
    reading, writing = os.pipe()
    holder = os.fork()
    if holder == 0:
        ptrace = ctypes.CDLL(None).ptrace
        held = ptrace(PTRACE_SEIZE, pid, 0, 0) == 0 and ptrace(PTRACE_INTERRUPT, pid, 0, 0) == 0
        os.write(writing, b"y" if held else b"n")
        while held and os.WIFSTOPPED(os.waitpid(pid, 0)[1]):
            pass
        os._exit(0)
    held = os.read(reading, 1) == b"y"
    os.close(reading)
    os.close(writing)
    if not held:
        pytest.skip("this user may not trace processes")
