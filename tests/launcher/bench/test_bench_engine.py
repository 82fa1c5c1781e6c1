"""bench ceilings, latency, throughput and allreduce, whose figures must agree with each other."""

import json

import pytest

from tests.harness import MINIATURES, lockstep

MODEL = ["--model", MINIATURES / "llama", "--input-len", 20, "--output-len", 6]


def bench(folder, name, *flags, ranks=None):
    target = folder / "figures.json"
    result = lockstep("bench", name, "--device", "cpu", "--json", target, *flags, ranks=ranks)
    figures = json.loads(target.read_text())
    assert (figures["format_version"], figures["benchmark"]) == (1, name)
    assert f"# commit: {figures['commit']}" in result.stdout
    return figures


def test_latency_is_the_first_token_and_then_the_others(tmp_path):
    figures = bench(tmp_path, "latency", *MODEL, "--batch-size", 3)
    assert figures["read_gb_per_second"] > 0 and figures["gemm_tflop_per_second"] > 0
    assert 0 < figures["first_token_ms"] < figures["latency_ms"]
    assert figures["output_tokens_per_second"] == pytest.approx(
        3000 / figures["output_token_ms"], rel=1e-4
    )


def test_requests_arrive_at_their_rate_and_each_is_timed(tmp_path):
    figures = bench(tmp_path, "latency", *MODEL, "--request-rate", 400, "--num-prompts", 200)
    assert figures["arrival_rate"] == pytest.approx(400, rel=0.2)
    assert figures["seconds"] > 199 / figures["arrival_rate"]
    for name in ("ttft", "tpot", "e2el"):
        assert 0 < figures[f"median_{name}_ms"] < figures[f"p99_{name}_ms"]
    assert figures["mean_e2el_ms"] == pytest.approx(
        figures["mean_ttft_ms"] + 5 * figures["mean_tpot_ms"], rel=1e-4
    )


def test_the_wait_for_a_place_counts_towards_the_first_token(tmp_path):
    flags = ["--request-rate", "inf", "--num-prompts", 50, "--max-num-seqs", 1]
    figures = bench(tmp_path, "latency", *MODEL, *flags)
    assert figures["p99_ttft_ms"] > 48 * 5 * figures["mean_tpot_ms"] / 2


def test_throughput_counts_every_token_and_hits_no_prefix(tmp_path):
    flags = [*MODEL, "--num-prompts", 40, "--max-num-seqs", 8]
    figures = bench(tmp_path, "throughput", *flags, ranks=2)
    assert figures["output_tokens_per_second"] * figures["seconds"] == pytest.approx(240, rel=1e-4)
    assert (figures["batch_size"], figures["cached_tokens"], figures["preemptions"]) == (8, 0, 0)
    assert figures["steps"] >= 40 // 8 * 6


@pytest.mark.parametrize("epilogue", ["norm", "fp8", "fp8-token", "fp8-group"])
def test_allreduce_times_and_checks_every_path(tmp_path, epilogue):
    flags = ["--hidden-size", 200, "--max-num-batched-tokens", 4, "--epilogue", epilogue]
    figures = bench(tmp_path, "allreduce", *flags, ranks=3)
    assert [(row["tokens"], row["bytes"], row["wrong"]) for row in figures["rows"]] == [
        (1, 400, 0),
        (2, 800, 0),
        (4, 1600, 0),
    ]
    paths = ["one_shot_us", "one_shot_unfused_us", "two_shot_us", "two_shot_unfused_us"]
    assert all(row[path] > 0 for row in figures["rows"] for path in [*paths, "library_us"])
    assert figures["best_flags"].startswith("--one-shot-limit ")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["latncy"], "unknown benchmark 'latncy'"),
        (["latency"], "needs --model"),
        (["latency", "--request-rate", 1, "--batch-size", 2], "leave out --batch-size"),
        (["throughput", "--request-rate", 1], "all requests at once"),
        (["allreduce"], "two ranks or more"),
    ],
)
def test_refusals(words, message):
    assert message in lockstep("bench", *words, status=2).stderr
