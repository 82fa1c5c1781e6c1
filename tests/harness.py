"""Where the built programs are, and how tests start them."""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build")).resolve()
LOCKSTEP = BUILD / "lockstep"
EMULATED = (BUILD / "tests" / "emulator").is_dir()  # its CUDA kernels run on the CPU
SHARED = Path(os.environ.get("LOCKSTEP_SHARED", ROOT.parent / "shared"))
MINIATURES = ROOT / "tests" / "miniatures"
HAS_GPU = (
    not EMULATED
    and shutil.which("nvidia-smi") is not None
    and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
)

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "mpi_yield_when_idle", "1"]

# Start-up runs a layer at every step size, which takes the emulator minutes at a GPU's defaults.
EMULATED_LIMITS = ["--max-num-seqs", 16, "--max-num-batched-tokens", 160]


def driver(name):
    return BUILD / "tests" / f"driver_{name}"


def waits_on_the_gpu(arguments, ranks):
    return HAS_GPU and (ranks or 1) > 1 and "cuda" in arguments


@contextlib.contextmanager
def turn_to_wait_on_the_gpu():
    """Blocks that wait for a peer leave it room, but not if two jobs' blocks share the card."""
    with open(Path(tempfile.gettempdir()) / f"lockstep-gpu-{os.getuid()}", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        yield


def command(program, *arguments, ranks=None):
    """The command line for `program`, alone or under mpirun."""
    launcher = [*MPIRUN, "-np", str(ranks)] if ranks else []
    if EMULATED and program == LOCKSTEP and arguments[0] in ("run", "serve"):
        arguments = (arguments[0], *EMULATED_LIMITS, *arguments[1:])
    if program == LOCKSTEP and waits_on_the_gpu(arguments, ranks):
        arguments = (arguments[0], "--stall-timeout", 15, *arguments[1:])
    return [*launcher, str(program), *map(str, arguments)]


def execute(program, *arguments, ranks=None, status=0, env=None, stdin="", timeout=300):
    """Runs a program to its end and checks its exit status, unless `status` is None."""
    waits = waits_on_the_gpu(arguments, ranks)
    with turn_to_wait_on_the_gpu() if waits else contextlib.nullcontext():
        result = subprocess.run(
            command(program, *arguments, ranks=ranks),
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            env={**os.environ, **(env or {})},
            timeout=timeout,
        )
    assert status in (None, result.returncode), (
        f"exit status {result.returncode}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    )
    return result


def lockstep(*arguments, **options):
    return execute(LOCKSTEP, *arguments, **options)


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def run_batch(folder, model, requests, *flags, **options):
    """Answers `requests` in `folder`, and returns the result lines and the manifest."""
    source = write_lines(folder / "requests.jsonl", requests)
    target = folder / "results.jsonl"
    lockstep("run", "--model", model, "-i", source, "-o", target, "--overwrite", *flags, **options)
    return read_lines(target), json.loads(Path(f"{target}.manifest.json").read_text())
