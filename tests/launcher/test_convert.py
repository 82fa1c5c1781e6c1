"""lockstep convert and inspect, and through them the safetensors reader."""

import json
import math
import os
import resource
import shutil
import signal
import struct
import subprocess
import time

import h5py
import ml_dtypes
import numpy as np
import pytest

from tests.checkpoints import (
    FAMILIES,
    copy_miniature,
    describe,
    edit_config,
    read_tensors,
    write_tensors,
)
from tests.harness import LOCKSTEP, MINIATURES, command, lockstep

NORM = "model.norm.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def checkpoint(tmp_path):
    return copy_miniature("qwen2", tmp_path)


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.h5"


def stored_tensors(path):
    """The file as docs/model-file.md tells other programs to read it."""
    tensors = {}
    with h5py.File(path, "r") as file:
        for name, dataset in file["tensors"].items():
            assert dataset.attrs["dtype"] == b"BF16"
            assert dataset.chunks is None
            assert dataset.nbytes < 4096 or dataset.id.get_offset() % 4096 == 0
            values = dataset[...]
            if values.ndim == 3:
                values = np.hstack(values)[:, : dataset.attrs["columns"]]
            tensors[name] = values.view(ml_dtypes.bfloat16)
    return tensors


def assert_same(stored, expected):
    assert stored.keys() == expected.keys()
    for name, values in expected.items():
        rounded = values.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)
        np.testing.assert_array_equal(stored[name].astype(np.float32), rounded, name)


def refused(source, output, *flags):
    message = lockstep("convert", source, "-o", output, *flags, status=2).stderr
    assert message.count("\n") == 1
    assert not list(output.parent.iterdir())
    return message


@pytest.mark.parametrize("family", FAMILIES)
def test_h5py_reads_the_weights_and_assets(family, output):
    lockstep("convert", MINIATURES / family, "-o", output)
    assert list(output.parent.iterdir()) == [output]
    assert_same(stored_tensors(output), read_tensors(MINIATURES / family))
    with h5py.File(output, "r") as file:
        assert file.attrs["format_version"] == 2
        assert {"config.json", "tokenizer.json"} <= file["assets"].keys()
        for name, dataset in file["assets"].items():
            assert dataset[...].tobytes() == (MINIATURES / family / name).read_bytes()


def stack_experts(tensors, layer, experts):
    prefix = f"model.layers.{layer}.mlp.experts"
    for parts in (["gate", "up"], ["down"]):
        matrices = [
            np.vstack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for part in parts])
            for expert in range(experts)
        ]
        tensors[f"{prefix}.{'_'.join(parts)}_proj"] = np.stack(matrices)


def test_stacked_experts_are_taken_apart(tmp_path, output):
    checkpoint = copy_miniature("qwen3_moe", tmp_path)
    tensors = read_tensors(checkpoint)
    stack_experts(tensors, layer=2, experts=7)
    down = "model.layers.2.mlp.experts.down_proj"
    write_tensors(checkpoint, tensors | {down: tensors[down].swapaxes(0, 1).copy()})
    assert "config.json implies [7, 72, 136]" in refused(checkpoint, output)
    for stack in (tensors[down], tensors[down].swapaxes(1, 2).copy()):
        write_tensors(checkpoint, tensors | {down: stack})
        assert "warning" not in lockstep("convert", checkpoint, "-o", output).stderr
        assert_same(stored_tensors(output), read_tensors(MINIATURES / "qwen3_moe"))
        output.unlink()


@pytest.mark.full
@pytest.mark.parametrize("original", [True, False])
def test_experts_as_transformers_saves_them(original, tmp_path, output):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MINIATURES / "qwen3_moe")
    model.save_pretrained(tmp_path / "saved", save_original_format=original)
    stacked = any(name.endswith("gate_up_proj") for name in read_tensors(tmp_path / "saved"))
    assert stacked != original
    lockstep("convert", tmp_path / "saved", "-o", output)
    assert_same(stored_tensors(output), read_tensors(MINIATURES / "qwen3_moe"))


@pytest.mark.skipif(not shutil.which("h5ls"), reason="no h5ls")
def test_h5ls_lists_it(checkpoint, output):
    lockstep("convert", checkpoint, "-o", output)
    assert NORM in subprocess.check_output(["h5ls", "-r", output], text=True)


def test_wider_and_narrower_floats_are_rounded(checkpoint, output):
    random = np.random.default_rng(0)
    tensors = {
        name: random.standard_normal(values.shape, np.float32)
        for name, values in read_tensors(checkpoint).items()
    }
    tensors[NORM][:4] = [1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-40]  # ties, overflow, subnormal
    every_half = np.arange(tensors[EMBEDDING].size).astype(np.uint16).view(np.float16)
    tensors[EMBEDDING] = every_half.reshape(tensors[EMBEDDING].shape)
    write_tensors(checkpoint, tensors)
    lockstep("convert", checkpoint, "-o", output)
    with np.errstate(invalid="ignore", over="ignore"):
        assert_same(stored_tensors(output), tensors)


def test_shards_need_no_index_and_give_the_same_bytes(tmp_path, output):
    folder = copy_miniature("llama", tmp_path)
    files = []
    for change in (
        lambda: None,
        (folder / "model.safetensors.index.json").unlink,
        lambda: write_tensors(folder, read_tensors(folder)),
    ):
        change()
        lockstep("convert", folder, "-o", output)
        files.append(output.read_bytes())
    assert files[0] == files[1] == files[2]


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", EMBEDDING]])
def test_a_tied_table_may_have_either_name(names, checkpoint, output):
    expected = read_tensors(checkpoint)
    others = {name: values for name, values in expected.items() if name != EMBEDDING}
    write_tensors(checkpoint, others | dict.fromkeys(names, expected[EMBEDDING]))
    assert "warning" not in lockstep("convert", checkpoint, "-o", output).stderr
    assert_same(stored_tensors(output), expected)


def test_unused_tensors_get_a_warning(checkpoint, output):
    edit_config(checkpoint, num_hidden_layers=2)
    assert "model.layers.2." in lockstep("convert", checkpoint, "-o", output).stderr


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        ({}, "is missing"),
        ({NORM: np.ones(145, np.float32)}, "has the shape [145], but config.json implies [144]"),
        ({NORM: np.ones((1, 144), np.float32)}, "has the shape [1, 144]"),
        ({NORM: np.ones(144, np.int8)}, "is I8"),
    ],
)
def test_a_wrong_tensor_is_named(replacement, cause, checkpoint, output):
    tensors = read_tensors(checkpoint)
    del tensors[NORM]
    write_tensors(checkpoint, tensors | replacement)
    assert f"{NORM} {cause}" in refused(checkpoint, output)


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def one_tensor(**fields):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | fields


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "truncated"),
        (struct.pack("<Q", 100) + b"{}", "truncated"),
        (struct.pack("<Q", 2**64 - 1) + b"{}", "over the limit"),
        (b"version https://example.invalid/spec/v1\n", "git lfs pull"),
        (with_header(b""), "not valid JSON"),
        (with_header(b'{"a": \xff}'), "not valid JSON"),
        (with_header(b"[" * 5000), "not valid JSON"),
        (with_header([1]), "a list"),
        (with_header({"a": 1}), "no valid dtype"),
        (with_header({"a": one_tensor()}, bytes(7)), "truncated"),
        (with_header({"a": one_tensor(data_offsets=[-8, 0])}, bytes(8)), "no valid dtype"),
        (with_header({"a": one_tensor(data_offsets=[8, 0])}, bytes(8)), "no valid dtype"),
        (with_header({"a": one_tensor(data_offsets=[0, 2**63 - 1])}), "truncated"),
        (with_header({"a": one_tensor(shape=[3])}, bytes(8)), "does not match"),
        (with_header({"a": one_tensor(shape=[-1, -2])}, bytes(8)), "does not match"),
        (with_header({"a": one_tensor(shape=[2**62 + 2, 4])}, bytes(8)), "does not match"),
        (with_header({"a": one_tensor(shape=[1] * 99)}, bytes(8)), "does not match"),
        (with_header({"a": one_tensor(), "b": one_tensor()}, bytes(8)), "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_safetensors_file_is_named(contents, cause, checkpoint, output):
    (checkpoint / "model.safetensors").write_bytes(contents)
    message = refused(checkpoint, output)
    assert "model.safetensors" in message
    assert cause in message


def test_incomplete_checkpoints_are_explained(tmp_path, output):
    folder = copy_miniature("llama", tmp_path)
    index = folder / "model.safetensors.index.json"
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors" in refused(folder, output)
    index.write_text(json.dumps({"weight_map": {NORM: "../elsewhere.safetensors"}}))
    assert "no file within the folder" in refused(folder, output)
    index.unlink()
    shutil.copy(folder / "model-00001-of-00002.safetensors", folder / "again.safetensors")
    assert "is in both" in refused(folder, output)
    for path in folder.glob("*.safetensors"):
        path.unlink()
    assert "has no safetensors files" in refused(folder, output)
    assert "--load-format dummy" in refused(folder / "config.json", output)
    (folder / "config.json").unlink()
    assert "no config.json" in refused(folder, output)


def test_only_model_files_are_replaced_unasked(checkpoint, output):
    output.write_text("my notes")
    assert "--overwrite" in lockstep("convert", checkpoint, "-o", output, status=2).stderr
    assert output.read_text() == "my notes"
    lockstep("convert", checkpoint, "-o", output, "--overwrite")
    lockstep("convert", MINIATURES / "llama", "-o", output)
    assert "llama" in lockstep("inspect", output).stdout
    lockstep("convert", checkpoint, "-o", output.parent, "--overwrite", status=2)


@pytest.mark.parametrize("limit", [0, 5000, 500_000])
def test_a_failed_write_keeps_the_old_file(limit, checkpoint, output):
    lockstep("convert", checkpoint, "-o", output)
    before = output.read_bytes()
    result = subprocess.run(
        command(LOCKSTEP, "convert", MINIATURES / "llama", "-o", output),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr == f"lockstep: {output}: cannot write: File too large\n"
    assert list(output.parent.iterdir()) == [output]
    assert output.read_bytes() == before


def make_sparse(folder, **settings):
    """Turns a checkpoint into one of FP32 zeros that take no disk."""
    edit_config(folder, **settings)
    header, end = {}, 0
    for name, shape in describe(folder, "no-weights")["tensors"].items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = one_tensor(shape=shape, data_offsets=[start, end])
    path = folder / "model.safetensors"
    os.truncate(path, path.write_bytes(with_header(header)) + end)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_nothing(ending, checkpoint, output):
    make_sparse(checkpoint, vocab_size=4_000_000)
    with subprocess.Popen(command(LOCKSTEP, "convert", checkpoint, "-o", output)) as process:
        while process.poll() is None and not any(output.parent.iterdir()):
            time.sleep(0.002)
        process.send_signal(ending)
    assert process.returncode == -ending
    assert not output.exists()
    assert ending == signal.SIGKILL or not any(output.parent.iterdir())
    lockstep("convert", MINIATURES / "qwen2", "-o", output)
    assert list(output.parent.iterdir()) == [output]


def peak_memory(*arguments):
    """Sanitizers are told not to hoard freed memory."""
    options = os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=1"
    with subprocess.Popen(
        command(LOCKSTEP, *arguments), env=os.environ | {"ASAN_OPTIONS": options}
    ) as process:
        peak = 0
        # The kernel's figure for a finished child starts from the size of this process.
        while process.poll() is None:
            with open(f"/proc/{process.pid}/status") as status:
                peaks = [int(line.split()[1]) << 10 for line in status if "VmHWM" in line]
            peak = max([peak, *peaks])
            time.sleep(0.002)
    assert process.returncode == 0
    return peak


@pytest.mark.parametrize("vocabulary", [1_000_000, pytest.param(4_000_000, marks=pytest.mark.full)])
def test_memory_does_not_follow_the_largest_tensor(vocabulary, checkpoint, output):
    make_sparse(checkpoint, vocab_size=vocabulary)
    assert 0 < peak_memory("convert", checkpoint, "-o", output) < 100 << 20
    assert peak_memory("inspect", "--verify", output) < 100 << 20
    assert output.stat().st_size > 250 << 20
    output.unlink()


def test_dummy_weights_need_only_a_config(tmp_path, output):
    config = shutil.copy(MINIATURES / "llama" / "config.json", tmp_path / "settings.json")
    lockstep("convert", config, "-o", output, "--load-format", "dummy")
    assert "dummy" in lockstep("inspect", "--verify", output).stdout
    tensors = stored_tensors(output)
    assert tensors.keys() == read_tensors(MINIATURES / "llama").keys()
    assert len({values.tobytes() for values in tensors.values()}) == len(tensors)
    for name, stored in tensors.items():
        values = stored.astype(np.float64)
        if values.ndim == 2:  # it keeps the size of what it multiplies
            assert values.var() * values.shape[1] == pytest.approx(1, abs=0.05)
        else:
            assert values.mean() == pytest.approx(1 if "norm" in name else 0, abs=0.05)


def test_inspect_describes_a_file(checkpoint, output):
    lockstep("convert", checkpoint, "-o", output)
    text = lockstep("inspect", output).stdout
    parameters = sum(values.size for values in read_tensors(checkpoint).values())
    for fact in ("qwen2", f"{parameters:,} parameters", describe(checkpoint)["fingerprint"]):
        assert fact in text
    assert "verified" not in text
    assert "verified" in lockstep("inspect", "--verify", output).stdout
    assert "lockstep convert" in lockstep("inspect", checkpoint, "--verify", status=2).stderr


def test_verify_names_a_damaged_tensor(checkpoint, output):
    lockstep("convert", checkpoint, "-o", output)
    with h5py.File(output, "r") as file:
        offset = file["tensors"][EMBEDDING].id.get_offset()
    contents = bytearray(output.read_bytes())
    contents[offset + 100_000] ^= 1
    output.write_bytes(contents)
    lockstep("inspect", output)
    assert EMBEDDING in lockstep("inspect", "--verify", output, status=1).stderr


@pytest.mark.parametrize(
    ("alter", "cause"),
    [
        (lambda contents: contents[:-1], "truncated"),
        (lambda contents: contents[:1000], "truncated"),
        (lambda contents: contents + b"\0", "damaged"),
        (lambda contents: b"", "not an HDF5 model file"),
        (lambda contents: bytes(8) + contents[8:], "damaged"),
        (lambda contents: contents[:4104] + b"\3" + contents[4105:], "format version 3"),
    ],
)
def test_a_broken_file_gets_one_message(alter, cause, checkpoint, output):
    lockstep("convert", checkpoint, "-o", output)
    output.write_bytes(alter(output.read_bytes()))
    message = lockstep("inspect", "--verify", output, status=1).stderr
    assert cause in message
    assert message.count("\n") == 1
    assert lockstep("inspect", output, status=2).stderr == message
