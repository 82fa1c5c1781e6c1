"""Mixtures of experts on every layout, and the cases that are hard for All2All."""

import random
import re

import numpy as np
import pytest

from tests.checkpoints import copy_miniature, edit_config, read_tensors, write_tensors
from tests.harness import MINIATURES, lockstep, run_batch, write_lines
from tests.rank.models.test_models import ask, check, miniature_cases
from tests.rank.test_engine import (
    TINY_CACHE,
    choices,
    mixed_requests,
    request,
    stall_a_replica,
    tokens,
)

MODEL = MINIATURES / "qwen3_moe"
EXPERTS, TOP_K, EXPERT_LAYERS = 7, 3, 2


def divisors(number):
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def layouts():
    """(ranks, tp, ep, path); test_models.py has those of one replica without --ep."""
    yield 1, 1, 1, "auto"
    for ranks in (2, 3, 4):
        for tp in divisors(ranks):
            if tp < ranks:
                yield ranks, tp, None, "auto"
            for ep in divisors(ranks)[tp == ranks :]:
                yield ranks, tp, ep, "peer"
                yield pytest.param(ranks, tp, ep, "library", marks=[pytest.mark.full] * (ep != 2))
    yield 8, 8, 8, "peer"  # 7 experts leave a rank without any
    yield 8, 1, 8, "peer"
    yield 8, 2, 8, "library"


def check_layout(folder, device, ranks, tp, ep, path):
    cases = miniature_cases("qwen3_moe")
    flags = ["--device", device, "--tp", tp, "--all2all", path, *(["--ep", ep] if ep else [])]
    if device == "cuda":  # few graphs, so that some steps fit one and some do not
        flags += ["--max-num-seqs", 16, "--max-num-batched-tokens", 256]
    check(f"{ranks} ranks, {flags}", cases, ask(folder, MODEL, cases, *flags, ranks=ranks))


@pytest.mark.parametrize(("ranks", "tp", "ep", "path"), list(layouts()))
def test_every_layout_matches_transformers(tmp_path, ranks, tp, ep, path):
    check_layout(tmp_path, "cpu", ranks, tp, ep, path)


def cuda_layouts():
    """NCCL joins ranks on one GPU through sockets, which is slow, so it has one layout."""
    quick = [(2, 1, 2, "library"), (3, 3, 3, "peer"), (4, 2, 2, "peer"), (8, 1, 8, "peer")]
    yield from quick
    for layout in (getattr(each, "values", each) for each in layouts()):
        if layout[3] != "library" and layout not in quick:
            yield pytest.param(*layout, marks=pytest.mark.full)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "tp", "ep", "path"), list(cuda_layouts()))
def test_layouts_on_cuda(tmp_path, ranks, tp, ep, path):
    check_layout(tmp_path, "cuda", ranks, tp, ep, path)


def run(folder, requests, *flags, model=MODEL, ranks=None):
    results, manifest = run_batch(folder, model, requests, "--device", "cpu", *flags, ranks=ranks)
    return choices(results), manifest


def shared(dp):
    return ["--dp", dp, "--enable-expert-parallel"]


def uneven_requests():
    """One replica goes on decoding while the others prefill in pieces, and then long after."""
    generator = random.Random(4)
    return [request(tokens(generator, 3), max_tokens=120)] + [
        request(tokens(generator, 70), max_tokens=2) for _ in range(5)
    ]


@pytest.mark.parametrize(
    ("requests", "flags"),
    [
        (mixed_requests(), TINY_CACHE),
        (mixed_requests(), ["--no-async-scheduling", "--all2all", "library"]),
        (uneven_requests(), ["--max-num-seqs", 1, "--max-num-batched-tokens", 16]),
        (uneven_requests()[:1], []),
    ],
    ids=["preempted", "sync", "prefill beside decode", "replicas with no tokens"],
)
def test_replicas_in_step_answer_as_if_alone(tmp_path, requests, flags):
    """A token's sum depends on where the experts are, and on nothing else."""
    expected, _ = run(tmp_path, requests, *shared(3), "--max-num-seqs", 1, ranks=3)
    answers, manifest = run(tmp_path, requests, *shared(3), *flags, ranks=3)
    assert answers == expected
    assert manifest["collectives"]["all2all"] == EXPERT_LAYERS * manifest["steps"] / 3


@pytest.mark.parametrize("path", ["peer", "library"])
def test_every_token_on_one_expert(tmp_path, path):
    """Equal logits choose expert 0, whose rank gets full steps from all replicas at once."""
    model = copy_miniature("qwen3_moe", tmp_path)
    edit_config(model, num_experts_per_tok=1)
    tensors = read_tensors(model)
    routers = [name for name in tensors if name.endswith("mlp.gate.weight")]
    write_tensors(model, tensors | {name: np.zeros_like(tensors[name]) for name in routers})
    generator = random.Random(5)
    requests = [request(tokens(generator, 64), max_tokens=3, logprobs=0) for _ in range(8)]
    expected, _ = run(tmp_path, requests, model=model)
    flags = [*shared(4), "--max-num-batched-tokens", 32, "--all2all", path]
    answers, manifest = run(tmp_path, requests, *flags, model=model, ranks=4)
    assert answers == expected
    total = 8 * (64 + 2)
    layer = [total] + [0] * (EXPERTS - 1)
    experts = manifest["experts"]
    assert experts["tokens_per_expert"] == [layer, None, layer]
    assert experts["routes_per_rank"] == [EXPERT_LAYERS * total, 0, 0, 0]
    assert experts["rank_imbalance"] == 4
    assert experts["touched"] == 1 < experts["touched_if_uniform"]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(None, []), (4, ["--tp", 4]), (4, ["--tp", 2]), (4, ["--tp", 2, "--ep", 2]), (3, ["--ep", 3])],
)
def test_the_manifest_counts_each_token_once(tmp_path, ranks, flags):
    requests = [request([5 + i], max_tokens=10) for i in range(2)]
    _, manifest = run(tmp_path, requests[:1], *flags, ranks=ranks)
    assert manifest["experts"]["touched"] == TOP_K
    assert manifest["experts"]["touched_if_uniform"] == pytest.approx(TOP_K)
    _, manifest = run(tmp_path, requests, *flags, ranks=ranks)
    first, dense, last = manifest["experts"]["tokens_per_expert"]
    assert dense is None
    assert sum(first) == sum(last) == 20 * TOP_K
    assert (manifest["collectives"]["all2all"] > 0) == ("--ep" in flags)


@pytest.mark.parametrize(
    ("family", "ranks", "flags", "message"),
    [
        ("llama", 2, ["--ep", 2], "--ep spreads experts over ranks, but this llama model has none"),
        ("llama", None, ["--enable-expert-parallel"], "this llama model has none"),
        ("qwen3_moe", 3, ["--ep", 2], "--ep 2 does not divide the job's 3 ranks"),
        ("qwen3_moe", 2, ["--ep", 1, "--enable-expert-parallel"], "means --ep 2 in this job"),
    ],
)
def test_layouts_that_are_refused(tmp_path, family, ranks, flags, message):
    source = write_lines(tmp_path / "requests.jsonl", [request([5])])
    files = ["--model", MINIATURES / family, "-i", source, "-o", tmp_path / "results.jsonl"]
    assert lockstep("run", *files, *flags, ranks=ranks, status=2).stderr.count(message) == 1


def test_a_replica_that_stops_is_named_by_those_that_wait_for_its_experts():
    messages = stall_a_replica(MODEL, *shared(2), "--device", "cpu", "--max-num-seqs", 1)
    assert re.search(
        "rank 1 (did not arrive at a collective|has taken no message|has been silent)", messages
    )
