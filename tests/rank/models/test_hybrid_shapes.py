"""The published hybrid models' shapes, with dummy weights, on two ranks that share a large GPU."""

import json
import random

import pytest

from tests.harness import MINIATURES, run_batch
from tests.rank.test_timeline import calls

pytestmark = [pytest.mark.gpu(real=True), pytest.mark.full]

FLAGS = ["--device", "cuda", "--load-format", "dummy", "--tokenizer", MINIATURES / "llama"]


def requests_for(prompts, max_tokens):
    return [{"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True} for prompt in prompts]


def usages(results):
    return [line["response"]["body"]["usage"] for line in results]


def test_qwen3_6_answers_32k_prompts_within_its_plan(shared_data, tmp_path):
    config = json.loads((shared_data / "configs/Qwen3.6-27B-NVFP4/config.json").read_text())
    config.pop("quantization_config", None)
    model = tmp_path / "config.json"
    model.write_text(json.dumps(config))
    length, answer = 32760, 8
    first, second = (random.Random(seed).choices(range(500), k=length) for seed in range(2))
    flags = [*FLAGS, "--quantization", "awq", "--tp", 2, "--kv-cache-dtype", "nvfp4"]
    flags += ["--max-model-len", 32768, "--max-num-seqs", 64]
    requests = requests_for([first, second, first], answer)
    results, manifest = run_batch(tmp_path, model, requests, *flags, ranks=2)

    assert [usage["completion_tokens"] for usage in usages(results)] == [answer] * 3
    hits = sorted(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages(results))
    memory, plan = manifest["memory"], manifest["memory"]["plan"]
    print(f"\nhits {hits}, memory {memory}, timings {manifest['timings']}")
    assert hits[:2] == [0, 0] and hits[2] >= (length - 1) // 16 * 16
    rest = memory["planned"] - plan["weights"] - plan["cache"]
    assert abs(memory["used"] - memory["planned"]) <= 0.02 * rest


@pytest.mark.parametrize("layout", [[], ["--enable-expert-parallel"]], ids=["tensor", "expert"])
def test_qwen3_next_decodes_in_whole_graphs(layout, tmp_path):
    from transformers import Qwen3NextConfig

    model, profile, answer = tmp_path / "model", tmp_path / "profile.json", 32
    Qwen3NextConfig(num_hidden_layers=12).save_pretrained(model)
    prompts = [random.Random(seed).choices(range(500), k=100) for seed in range(16)]
    flags = [*FLAGS, "--tp", 2, *layout, "--max-num-seqs", 64, "--profile", profile]
    results, manifest = run_batch(tmp_path, model, requests_for(prompts, answer), *flags, ranks=2)

    assert [usage["completion_tokens"] for usage in usages(results)] == [answer] * len(prompts)
    assert manifest["settings"]["async_scheduling"]
    assert (manifest["collectives"]["all2all"] > 0) == bool(layout)
    counts = calls(json.loads(profile.read_text()))
    print(f"\n{manifest['steps']} steps, {dict(counts)}, timings {manifest['timings']}")
    assert counts["forward_graph"] == counts["sample_graph"] >= answer - 1
    assert counts["embed"] == manifest["steps"] - counts["forward_graph"]
