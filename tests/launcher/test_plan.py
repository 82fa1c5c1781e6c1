"""`plan` lists what fits, and agrees with the engine that it speaks for."""

import json
import subprocess

import pytest

from tests.harness import MINIATURES, lockstep, run_batch

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64}
MIXTURE = LLAMA_8B | {"model_type": "qwen3_moe", "hidden_size": 2048, "head_dim": 128}
MIXTURE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
REQUESTS = [{"prompt": [1, 2, 3], "max_tokens": 2}]


def plan(folder, config, *flags, gpu="h100", status=0):
    """The JSON and the process."""
    (folder / "config.json").write_text(json.dumps(config))
    target = folder / "plan.json"
    words = ["plan", "--model", folder / "config.json", "--gpu", gpu, "--json", target, *flags]
    process = lockstep(*words, status=status)
    return json.loads(target.read_text()) if target.exists() else None, process


def layouts(rows):
    return [(row["tp"], row["dp"], row["ep"]) for row in rows]


def test_a_dense_model_fits_once_it_is_split_enough(tmp_path):
    found, process = plan(tmp_path, LLAMA_70B, "--gpus", 8)
    assert layouts(found["layouts"]) == [(2, 4, 0), (4, 2, 0), (8, 1, 0)]
    assert layouts(found["refused"]) == [(1, 8, 0)]
    for row in found["layouts"]:
        memory = row["memory"]
        assert memory["weights"] == pytest.approx(2 * 70.55e9 / row["tp"], rel=0.001)
        token_bytes = 80 * 2 * 8 * 128 * 2 // row["tp"]
        assert memory["cache"] == (row["cache_tokens"] + 16) * token_bytes
        assert row["bytes_per_rank"] == sum(memory.values())
        assert 0 <= 0.9 * found["gpu_bytes"] - row["bytes_per_rank"] < 16 * token_bytes
        assert f"{row['cache_tokens']:,}" in process.stdout
    assert "estimate, not a measurement" in process.stdout


def test_the_fullest_rank_decides(tmp_path):
    (row,) = plan(tmp_path, LLAMA_8B, "--tp", 3)[0]["layouts"]  # with 2, 3 and 3 KV heads
    assert row["memory"]["cache"] == (row["cache_tokens"] + 16) * 32 * 2 * 3 * 128 * 2
    assert row["bytes_per_rank"] <= 0.9 * 85_017_493_504


def test_experts_are_spread_in_each_way_unless_the_flags_choose(tmp_path):
    rows = plan(tmp_path, MIXTURE, "--gpus", 2)[0]["layouts"]
    assert layouts(rows) == [(1, 2, 0), (1, 2, 1), (1, 2, 2), (2, 1, 0), (2, 1, 2)]
    experts = 32 * 128 * 3 * 2048 * 768 * 2
    assert rows[0]["memory"]["weights"] - rows[2]["memory"]["weights"] == experts // 2
    chosen = plan(tmp_path, MIXTURE, "--dp", 4, "--enable-expert-parallel")[0]["layouts"]
    assert layouts(chosen) == [(1, 4, 4)]


def test_one_sequence_runs_at_the_rate_that_its_weights_are_read(tmp_path):
    flags = ["--max-num-seqs", 1, "--input-len", 1, "--output-len", 10]
    (row,) = plan(tmp_path, LLAMA_8B, *flags)[0]["layouts"]
    assert row["estimated_tokens_per_second"] == pytest.approx(3.06e12 / 15.01e9, rel=0.01)


@pytest.mark.parametrize(
    ("config", "gpu", "flags", "message"),
    [
        (LLAMA_70B, "L40S", ["--gpus", 2], "no layout fits 2 x l40s"),
        (LLAMA_8B, "h100", ["--gpu-memory-utilization", 0.2], "the model does not fit"),
        (LLAMA_8B, "h100", ["--kv-cache-tokens", "1m"], "--kv-cache-tokens is 1,000,000"),
        (LLAMA_70B, "h100", ["--tp", 2, "--max-model-len", "64K"], "the cache holds only"),
        (LLAMA_8B, "h100", ["--gpus", 8, "--tp", 3], "does not divide"),
        (LLAMA_8B, "h100", ["--ep", 2], "has none"),
        (LLAMA_8B, "v100", [], "one of h100, h200"),
    ],
)
def test_refusals(tmp_path, config, gpu, flags, message):
    assert message in plan(tmp_path, config, *flags, gpu=gpu, status=2)[1].stderr


def test_weights_and_cache_are_those_of_a_run(tmp_path):
    config = json.loads((MINIATURES / "qwen3_moe" / "config.json").read_text())
    (row,) = plan(tmp_path, config, "--kv-cache-tokens", 4096)[0]["layouts"]
    flags = ["--load-format", "dummy", "--kv-cache-tokens", 4096]
    real = run_batch(tmp_path, tmp_path, REQUESTS, *flags)[1]["memory"]["plan"]
    assert (row["memory"]["weights"], row["memory"]["cache"]) == (real["weights"], real["cache"])


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("flags", [[], ["--kv-cache-tokens", "64K"]])
@pytest.mark.parametrize("config", [LLAMA_8B, MIXTURE], ids=["dense", "mixture"])
def test_memory_is_within_two_percent_of_a_run_on_the_gpu(tmp_path, config, flags):
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    name = subprocess.check_output(query, encoding="utf-8").splitlines()[0]
    card = {"NVIDIA H100 80GB HBM3": "h100", "NVIDIA H200": "h200"}.get(name)
    if not card:
        pytest.skip(f"plan's figures for {name} are not measured")
    (row,) = plan(tmp_path, config, *flags, gpu=card)[0]["layouts"]
    flags = [*flags, "--load-format", "dummy", "--device", "cuda"]
    real = run_batch(tmp_path, tmp_path, REQUESTS, *flags)[1]["memory"]
    print(f"planned {row['memory']}, real {real}")
    assert row["bytes_per_rank"] == pytest.approx(real["used"], rel=0.02)
    assert row["memory"]["cache"] == pytest.approx(real["plan"]["cache"], rel=0.02)
