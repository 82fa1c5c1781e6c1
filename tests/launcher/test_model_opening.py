"""What --model may name, and the cache of converted checkpoints."""

import fcntl
import json
import os
import shutil
import subprocess

import h5py
import pytest

from tests.checkpoints import copy_miniature, describe, edit_config, refusal
from tests.harness import LOCKSTEP, MINIATURES, MPIRUN, command, driver, execute, lockstep


@pytest.fixture
def checkpoint(tmp_path):
    return copy_miniature("qwen3", tmp_path)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "a [cache]"))
    return tmp_path / "a [cache]"


def converts(model):
    return "converting" in execute(driver("model"), model).stderr


def fingerprint(model, *words, **options):
    return describe(model, *words, **options)["fingerprint"]


def test_the_fingerprint_follows_the_contents_alone(checkpoint, tmp_path):
    file = tmp_path / "no-suffix"
    lockstep("convert", checkpoint, "-o", file)
    original = fingerprint(MINIATURES / "qwen3")
    assert fingerprint(checkpoint) == fingerprint(file) == original
    assert describe(file) == describe(checkpoint)
    (checkpoint / "chat_template.jinja").write_text("")
    assert describe(checkpoint)["assets"]["chat_template.jinja"] == ""
    assert fingerprint(checkpoint) != original


def test_a_folder_is_converted_again_only_when_it_changes(checkpoint, cache, tmp_path):
    assert converts(checkpoint)
    (tmp_path / "link").symlink_to(checkpoint)
    assert not converts(f"{checkpoint}/")
    assert not converts(tmp_path / "link")
    before = fingerprint(checkpoint)

    weights = checkpoint / "model.safetensors"
    times = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-2] + b"\1\2")
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fingerprint(checkpoint) != before

    edit_config(checkpoint, rms_norm_eps=1e-4)
    assert converts(checkpoint)
    [converted] = cache.glob("*.h5")
    os.truncate(converted, 20_000)
    assert converts(checkpoint)


@pytest.mark.parametrize("locks", [True, False])
def test_jobs_that_start_together_agree(locks, checkpoint, cache):
    jobs = [
        subprocess.Popen(
            command(driver("model"), checkpoint),
            env=os.environ | ({} if locks else {"NO_LOCKS": "1"}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for _ in range(8)
    ]
    outputs, messages = zip(*(job.communicate(timeout=120) for job in jobs), strict=True)
    assert [job.returncode for job in jobs] == [0] * 8
    assert len(set(outputs)) == 1
    assert not locks or "".join(messages).count("converting") == 1
    assert sorted(path.suffix for path in cache.iterdir()) == [".h5", ".lock"]
    lockstep("inspect", "--verify", *cache.glob("*.h5"))


def test_one_rank_converts(checkpoint):
    result = execute(driver("model"), checkpoint, "together", ranks=3)
    assert result.stderr.count("converting") == 1
    assert "waiting" not in result.stderr
    assert json.loads(result.stdout)["has_file"]


def test_ranks_agree_on_errors(checkpoint):
    assert refusal("/no/such/model", "together", ranks=2).count("/no/such/model") == 1
    first = ["-np", 1, driver("model"), checkpoint, "together"]
    second = ["-np", 1, driver("model"), MINIATURES / "llama", "together"]
    message = execute(*MPIRUN, *first, ":", *second, status=2).stderr
    assert message.count("not the same model here as on rank 0") == 1


def put_in_hub(hub, commit, family, *, main=True):
    repository = hub / "models--some-one--Tiny_1.0"
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    blobs = shutil.copytree(MINIATURES / family, repository / "blobs" / commit)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(os.path.relpath(blob, snapshot))
    if main:
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
    return blobs


@pytest.mark.parametrize(
    ("variables", "hub"),
    [
        ({}, ".cache/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/xdg"}, "xdg/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/xdg", "HF_HOME": "~/hf"}, "hf/hub"),
        ({"HF_HOME": "~/hf", "HF_HUB_CACHE": "~/shared/models/"}, "shared/models"),
    ],
)
def test_hub_names_are_found_and_converted_beside_the_hub(variables, hub, tmp_path):
    put_in_hub(tmp_path / hub, "aaaa", "llama")
    put_in_hub(tmp_path / hub, "bbbb", "qwen2")
    model = describe("some-one/Tiny_1.0", env=variables | {"LOCKSTEP_CACHE": ""})
    assert model["model_type"] == "qwen2"
    assert len(list((tmp_path / hub).parent.glob("lockstep/some-one--Tiny_1.0-*.h5"))) == 1


def test_a_pinned_or_broken_download(tmp_path):
    assert "hf download some-one/Tiny_1.0" in refusal("some-one/Tiny_1.0")
    blobs = put_in_hub(tmp_path / ".cache/huggingface/hub", "aaaa", "llama", main=False)
    assert describe("some-one/Tiny_1.0")["model_type"] == "llama"
    (blobs / "tokenizer.json").unlink()
    assert "tokenizer.json" in refusal("some-one/Tiny_1.0")


def test_without_weights_nothing_is_converted(checkpoint, cache):
    (checkpoint / "model.safetensors").unlink()
    model = describe(checkpoint, "no-weights")
    assert not model["has_file"]
    assert describe(checkpoint / "config.json", "no-weights") == model
    assert not cache.exists()
    assert "--load-format dummy" in refusal(checkpoint)
    assert "--load-format dummy" in refusal(checkpoint / "config.json")


def test_another_tokenizer_replaces_the_template_too(checkpoint, tmp_path):
    other = MINIATURES / "llama"
    model = describe(checkpoint, f"tokenizer={other}")
    assert model["assets"]["tokenizer.json"].encode() == (other / "tokenizer.json").read_bytes()
    assert "chat_template.jinja" not in model["assets"]
    assert model["model_type"] == "qwen3"
    assert not converts(checkpoint)
    assert model["fingerprint"] != fingerprint(checkpoint)
    lockstep("convert", checkpoint, "--tokenizer", other, "-o", tmp_path / "both.h5")
    assert describe(tmp_path / "both.h5") == model
    assert "has no tokenizer.json" in refusal(checkpoint, f"tokenizer={tmp_path}")


def test_other_files_are_refused(checkpoint, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["data"] = range(10_000)
    assert "not a lockstep model file" in refusal(tmp_path / "other.h5")
    assert "lockstep convert" in refusal(checkpoint / "model.safetensors")
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")


def test_an_unusable_cache_names_the_way_out(checkpoint, cache):
    cache.write_text("a file")
    assert "LOCKSTEP_CACHE" in refusal(checkpoint)


def test_a_model_file_opens_while_another_process_has_locked_it(checkpoint, tmp_path):
    file = tmp_path / "model.h5"
    lockstep("convert", checkpoint, "-o", file, env={"HDF5_USE_FILE_LOCKING": "TRUE"})
    with file.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert fingerprint(file, env={"NO_LOCKS": "1"}) == fingerprint(checkpoint)
        lockstep("inspect", "--verify", file, env={"HDF5_USE_FILE_LOCKING": "TRUE"})


@pytest.mark.parametrize("model", ["model.h5", MINIATURES / "qwen3"], ids=["file", "folder"])
def test_a_model_and_its_cache_may_be_read_only(model, checkpoint, cache, tmp_path):
    lockstep("convert", checkpoint, "-o", tmp_path / "model.h5")
    assert converts(MINIATURES / "qwen3")
    # Root writes whatever the modes say, unless it gives up that right.
    drop = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    execute("chmod", "-R", "a-w", tmp_path)
    try:
        execute(*drop, "touch", cache / "new", status=1)
        words = ["run", "--model", tmp_path / model, "-i", "-", "-o", "-"]
        line = execute(*drop, LOCKSTEP, *words, stdin='{"prompt": "Hello"}').stdout
        assert json.loads(line)["response"]["status_code"] == 200
    finally:
        execute("chmod", "-R", "u+w", tmp_path)


def test_a_dry_run_converts_and_checks_but_answers_nothing(checkpoint, tmp_path):
    words = [
        "run",
        "--dry-run",
        "--model",
        checkpoint,
        "--tp",
        8,
        "-i",
        "-",
        "-o",
        tmp_path / "out",
    ]
    assert "prompt tokens" in lockstep(*words, stdin='{"prompt": "Hello"}').stdout
    assert not converts(checkpoint)
    lockstep(*words, stdin="{", status=1)
    assert not list(tmp_path.glob("out*"))
