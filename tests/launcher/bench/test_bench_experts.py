"""bench all2all, and what the engine's benchmarks say of experts."""

import json

import pytest

from tests.collectives.test_collectives import CUDA
from tests.harness import MINIATURES, lockstep


def bench(folder, *words, ranks):
    lockstep("bench", *words, "--json", folder / "figures.json", ranks=ranks)
    return json.loads((folder / "figures.json").read_text())


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("path", ["peer", "library"])
def test_all2all_is_timed_and_checked(tmp_path, device, path):
    shape = ["--hidden-size", 72, "--num-experts", 3, "--experts-per-token", 2]
    flags = ["--device", device, "--all2all", path, "--max-num-batched-tokens", 4]
    figures = bench(tmp_path, "all2all", *shape, *flags, ranks=3)
    assert figures["path"] == path
    assert [row["tokens"] for row in figures["rows"]] == [1, 2, 4]
    for row in figures["rows"]:
        assert (row["copies"], row["wrong"]) == (2, 0)
        assert row["ratio"] == pytest.approx(row["all2all_us"] / row["one_shot_us"], rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "two ranks or more"),
        (["--num-experts", 2, "--experts-per-token", 3], "--num-experts is only 2"),
        (["--ep", 2], "--ep 2 does not divide"),
    ],
)
def test_all2all_refuses(flags, message):
    assert message in lockstep("bench", "all2all", *flags, status=2).stderr


@pytest.mark.parametrize("name", ["latency", "throughput"])
def test_a_lone_token_touches_its_own_experts(tmp_path, name):
    workload = ["--input-len", 1, "--output-len", 4, "--num-prompts", 1, "--device", "cpu"]
    model = ["--model", MINIATURES / "qwen3_moe", "--dp", 2, "--ep", 2]
    figures = bench(tmp_path, name, *model, *workload, ranks=2)
    assert figures["experts_touched"] == figures["experts_touched_if_uniform"] == 3
    assert figures["floor_percent"] > 0
