"""The cache's types and groups, through `lockstep run`."""

import random

import pytest

from tests.checkpoints import copy_miniature, edit_config
from tests.harness import MINIATURES, lockstep, run_batch, write_lines

ONE_TOKEN = [{"prompt": [5], "max_tokens": 1}]
FULL, SLIDING = "full_attention", "sliding_attention"


def cache_bytes(folder, model, *flags):
    """For a fixed number of tokens."""
    flags = ["--device", "cpu", "--kv-cache-tokens", "1M", "--load-format", "dummy", *flags]
    return run_batch(folder, model, ONE_TOKEN, *flags)[1]["memory"]["plan"]["cache"]


def test_a_narrower_type_holds_more_tokens(tmp_path):
    sizes = {
        dtype: cache_bytes(tmp_path, MINIATURES / "qwen3", "--kv-cache-dtype", dtype)
        for dtype in ("auto", "fp8", "fp8_e4m3", "nvfp4")
    }
    assert [sizes["auto"] / size for size in sizes.values()] == [1, 2, 2, 32 / 9]


FP8 = {"type": "float", "num_bits": 8}


@pytest.mark.parametrize(
    ("scheme", "flag", "dtype"),
    [
        ({"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}, "auto", "fp8"),
        ({"quant_method": "modelopt", "kv_cache_quant_algo": None}, "auto", "bfloat16"),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": FP8}, "auto", "fp8"),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": FP8}, "bfloat16", "bfloat16"),
    ],
)
def test_auto_follows_the_checkpoint(scheme, flag, dtype, tmp_path):
    model = copy_miniature("qwen3", tmp_path)
    edit_config(model, quantization_config=scheme)
    flags = ["--device", "cpu", "--kv-cache-dtype", flag]
    assert run_batch(tmp_path, model, ONE_TOKEN, *flags)[1]["settings"]["kv_cache_dtype"] == dtype


@pytest.mark.parametrize(
    ("dtype", "cause"), [("nvfp4", "the head size is 24"), ("fp8_e5m2", "not 'fp8_e5m2'")]
)
def test_a_type_that_cannot_be_had_is_refused(dtype, cause, tmp_path):
    source = write_lines(tmp_path / "requests.jsonl", ONE_TOKEN)
    flags = ["-i", source, "-o", tmp_path / "results.jsonl", "--kv-cache-dtype", dtype]
    assert cause in lockstep("run", "--model", MINIATURES / "qwen2", *flags, status=2).stderr


def test_windows_in_half_the_layers_nearly_halve_the_cache(tmp_path):
    model = copy_miniature("gpt_oss", tmp_path)
    sizes = []
    for types in ([FULL, FULL], [SLIDING, FULL]):
        edit_config(model, num_hidden_layers=2, layer_types=types, sliding_window=128)
        sizes.append(cache_bytes(tmp_path, model))
    assert sizes[0] / sizes[1] > 1.9


def busy_requests():
    """Questions on two documents, with forks and scoring."""
    draw = random.Random(0)
    documents = [draw.choices(range(500), k=length) for length in (70, 150)]
    fields = {"max_tokens": 45, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    return [
        {
            "prompt": documents[i // 5] + draw.choices(range(500), k=1 + 3 * i),
            "n": 1 + i % 3,
            "echo": i % 4 == 3,
            "seed": i,
        }
        | fields
        for i in range(10)
    ]


@pytest.mark.parametrize(
    ("types", "tokens", "dtype"),
    [
        ([SLIDING, FULL, SLIDING], 320, "auto"),
        ([FULL, SLIDING, FULL], 320, "nvfp4"),
        ([SLIDING] * 3, 160, "fp8"),  # fewer than a sequence has
    ],
)
def test_freed_pages_change_no_answer(types, tokens, dtype, tmp_path):
    model = copy_miniature("gpt_oss", tmp_path)
    edit_config(model, layer_types=types)
    common = ["--device", "cpu", "--max-model-len", 256, "--kv-cache-dtype", dtype]
    roomy = ["--no-enable-prefix-caching", "--max-num-batched-tokens", 4096]
    tight = ["--kv-cache-tokens", tokens, "--max-num-seqs", 4, "--max-num-batched-tokens", 24]
    answers = []
    for flags in (roomy, tight):
        lines, manifest = run_batch(tmp_path, model, busy_requests(), *common, *flags)
        bodies = [line["response"]["body"] for line in lines]
        answers.append([body["choices"] for body in bodies])
    assert answers[0] == answers[1]
    assert any(body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in bodies)
    assert manifest["preemptions"] > 0
