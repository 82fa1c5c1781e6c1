"""`lockstep bench kernels`, and the comparison with torch that is built on it."""

import json
import sys

import pytest

from tests.harness import MINIATURES, ROOT, execute, lockstep

MIXTURE = MINIATURES / "qwen3_moe"
BRIEFLY = ["--no-floors", "--input-len", 20, "--batch-size", 2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(real=True))])
def test_an_expert_layer_is_timed_and_checked(device, tmp_path):
    path = tmp_path / "figures.json"
    flags = [
        "--device",
        device,
        "--max-num-batched-tokens",
        1024,
        "--json",
        path,
        "--input-len",
        20,
    ]
    lockstep("bench", "kernels", "--model", MIXTURE, *flags)
    rows = json.loads(path.read_text())["rows"]
    assert [row["tokens"] for row in rows] == [1, 64, 1024]
    for column in ("balanced_experts", "routed_experts", "uniform_experts"):
        assert [row[column] for row in rows] == pytest.approx([3, 7, 7])
    assert all(row["wrong"] == 0 and row["balanced_us"] > 0 < row["routed_us"] for row in rows)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(real=True))])
@pytest.mark.parametrize(
    ("model", "named"),
    [([MINIATURES / "gpt_oss_mxfp4"], "MXFP4"), ([MIXTURE, "--quantization", "fp8"], "FP8")],
)
def test_the_layer_keeps_the_models_format(device, model, named):
    flags = ["--device", device, "--max-num-batched-tokens", 64, *BRIEFLY]
    assert f"# format: {named}" in lockstep("bench", "kernels", "--model", *model, *flags).stdout


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(real=True))])
def test_a_dense_models_ops_are_timed_at_its_shapes(device, tmp_path):
    path = tmp_path / "figures.json"
    flags = ["--device", device, "--max-num-batched-tokens", 64, "--json", path, "-q", "fp8"]
    flags += ["--kv-cache-dtype", "fp8", "--batch-size", 3, "--input-len", 100]
    lockstep("bench", "kernels", "--model", MINIATURES / "qwen2", *flags)
    figures = json.loads(path.read_text())
    ops = {(op["name"], op["tokens"]): op for op in figures["ops"]}
    names = ["add_norm", "qkv", "output", "rotate", "gate_up", "down", "head", "sample"]
    attention = {("prefill_attention", 64), ("decode_attention", 1), ("decode_attention", 3)}
    assert set(ops) == {(name, tokens) for name in names for tokens in (1, 64)} | attention
    assert (ops["qkv", 1]["inputs"], ops["decode_attention", 3]["context"]) == (144, 100)
    assert all(op["us"] > 0 < op["floor_percent"] for op in ops.values())
    assert "rows" not in figures


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(real=True))])
def test_a_recurrent_layer_is_timed_and_checked(device, tmp_path):
    path = tmp_path / "figures.json"
    flags = ["--device", device, "--max-num-batched-tokens", 256, "--json", path, "--input-len", 20]
    lockstep("bench", "kernels", "--model", MINIATURES / "qwen3_5_moe", *flags)
    rows = json.loads(path.read_text())["delta_rows"]
    assert [(row["sequences"], row["tokens"]) for row in rows] == [(1, 1), (64, 1), (1, 256)]
    assert all(row["wrong"] == 0 and row["us"] > 0 for row in rows)
    assert rows[1]["read_ceiling_percent"] > 0 < rows[2]["step_percent"] < 100


def test_it_needs_a_model():
    assert "needs --model" in lockstep("bench", "kernels", status=2).stderr


@pytest.mark.full
def test_torch_is_timed_beside_it():
    script = ["-m", "tests.performance.experts_against_torch", MIXTURE, "--max-tokens", 64]
    result = execute(sys.executable, *script, status=None, env={"PYTHONPATH": str(ROOT)})
    assert result.stdout.splitlines()[-1].split()[:2] == ["64", "routed"], result.stderr


@pytest.mark.full
def test_peers_are_timed_at_the_same_shapes():
    script = ["-m", "tests.performance.ops_against_peers", MINIATURES / "qwen2", "--no-floors"]
    script += ["--max-num-batched-tokens", 64, "--input-len", 20]
    output = execute(sys.executable, *script, env={"PYTHONPATH": str(ROOT)}).stdout
    timed = {line.split()[0] for line in output.partition("peer / lockstep\n")[2].splitlines()}
    assert {"add_norm", "gate_up", "prefill_attention", "decode_attention", "sample"} < timed
    assert "# torch for" not in output
