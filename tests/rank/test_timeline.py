"""--profile, and what it shows of the ways to fuse an allreduce."""

import json
from collections import Counter

import pytest

from tests.harness import MINIATURES, lockstep, run_batch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
REQUESTS = [
    {"prompt": [7 + i] * (5 + 9 * i), "max_tokens": 4, "ignore_eos": True, "logprobs": 1}
    for i in range(4)
]


def profiled(folder, model, *flags, ranks=2):
    path = folder / "profile.json"
    results, manifest = run_batch(folder, model, REQUESTS, "--profile", path, *flags, ranks=ranks)
    return choices(results), manifest, json.loads(path.read_text())


def choices(results):
    return [line["response"]["body"]["choices"] for line in results]


def calls(profile, rank=0):
    totals = profile["otherData"]["ranks"][rank]["totals"]
    return Counter({total["name"]: total["calls"] for total in totals})


def with_depths(spans):
    """Viewers drop spans that overlap without nesting."""
    ends = []
    for span in spans:
        start = round(1000 * span["ts"])
        end = start + round(1000 * span["dur"])
        while ends and ends[-1] <= start and (ends[-1] < end or span["cat"] == "step"):
            ends.pop()
        assert start <= end <= min(ends, default=end)
        yield len(ends), span
        ends.append(end)


@pytest.mark.parametrize("device", DEVICES)
def test_each_rank_has_its_steps_with_their_ops_and_collectives(tmp_path, device):
    model, flags = MINIATURES / "qwen3_moe", ["--device", device, "--ep", 2, "--enforce-eager"]
    answers, manifest, profile = profiled(tmp_path, model, *flags)
    assert answers == choices(run_batch(tmp_path, model, REQUESTS, *flags, ranks=2)[0])
    events = profile["traceEvents"]
    names = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    assert list(names) == ["rank 0", "rank 1"]
    for rank, process in enumerate(names.values()):
        spans = list(with_depths(e for e in events if e["ph"] == "X" and e["pid"] == process))
        assert all((depth == 0) == (span["cat"] == "step") for depth, span in spans)
        steps = [span["args"] for depth, span in spans if depth == 0]
        assert sum(step["tokens"] for step in steps) == manifest["tokens"]["prompt"] + 3 * 4
        assert calls(profile, rank)["dispatch"] == manifest["collectives"]["all2all"] > 0
        assert {"linear", "experts", "combine", "sample"} < set(calls(profile, rank))
        for total in profile["otherData"]["ranks"][rank]["totals"]:
            own = [s["dur"] for depth, s in spans if depth <= 1 and s["name"] == total["name"]]
            assert total["seconds"] == pytest.approx(sum(own) / 1e6, abs=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_the_norm_and_the_quantisation_fuse_apart_with_the_same_bits(tmp_path, device):
    # The miniature's own width is too odd for FP8 activations.
    config = json.loads((MINIATURES / "llama" / "config.json").read_text())
    model = tmp_path / "config.json"
    model.write_text(json.dumps({**config, "hidden_size": 144}))
    flags = ["--device", device, "--load-format", "dummy", "-q", "fp8", "--enforce-eager"]
    flags += ["--one-shot-limit", "4K"]
    runs = [
        profiled(tmp_path, model, *flags, *more)
        for more in ([], ["--no-fuse-quantization"], ["--no-fuse-allreduce"])
    ]
    assert runs[0][0] == runs[1][0] == runs[2][0]
    assert min(runs[1][1]["collectives"][path] for path in ("one_shot", "two_shot")) > 0
    both, norm, neither = (calls(profile) for *_, profile in runs)
    assert both["allreduce_norm"] == norm["allreduce_norm"] > 0 == neither["allreduce_norm"]
    assert neither["add_norm"] - both["add_norm"] == both["allreduce_norm"]
    assert norm["quantise"] > both["quantise"]


@pytest.mark.full
def test_a_long_job_keeps_its_totals_but_not_all_its_spans(tmp_path):
    path = tmp_path / "profile.json"
    requests = [{"prompt": [7], "max_tokens": 100, "ignore_eos": True, "n": 100}]
    flags = ["--device", "cpu", "--max-num-seqs", 1, "--profile", path]
    run_batch(tmp_path, MINIATURES / "llama", requests, *flags, env={"OMP_NUM_THREADS": "1"})
    profile = json.loads(path.read_text())
    steps = [event for event in profile["traceEvents"] if event["name"] == "step"]
    assert calls(profile)["step"] == len(steps) > 9000
    assert len(profile["traceEvents"]) < 215_000
    assert profile["otherData"]["ranks"][0]["spans_left_out"] > 0


def test_a_file_that_cannot_be_written_is_refused(tmp_path):
    flags = ["--model", MINIATURES / "llama", "--profile", tmp_path / "absent" / "profile.json"]
    result = lockstep("run", "-i", "-", "-o", "-", *flags, status=2, ranks=2)
    assert result.stderr.count("--profile") == 1
