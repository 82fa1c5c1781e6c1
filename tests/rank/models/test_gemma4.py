"""Gemma 4 against transformers, as test_models.py measures it, and its configs and chats."""

import functools
import json
import math

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.checkpoints import copy_miniature, edit_config, refusal
from tests.harness import MINIATURES, lockstep, run_batch
from tests.miniatures.quantised import SCHEMES, quantise
from tests.rank.models.test_architecture import parse
from tests.rank.models.test_models import (
    TOLERANCE,
    ask,
    check,
    check_model,
    error_ratios,
    fill,
    miniature_cases,
    prompt_span,
)

MODELS = ["gemma4", "gemma4_moe", "gemma4_small"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_miniatures(name, ranks, device, tmp_path):
    check_model(tmp_path, MINIATURES / name, miniature_cases(name), device, ranks)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "flags", [["--ep", 2], ["--tp", 1, "--ep", 2], ["--no-fuse-allreduce"]], ids=str
)
def test_the_mixture_in_other_layouts(flags, device, tmp_path):
    name, cases = "gemma4_moe", miniature_cases("gemma4_moe")
    check(name, cases, ask(tmp_path, MINIATURES / name, cases, "--device", device, *flags, ranks=2))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_chunks_and_prefix_hits_in_a_small_cache(name, device, tmp_path):
    cases = miniature_cases(name)[:-1] * 3
    fields = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    requests = [fields | {"prompt": case["prompt"], "max_tokens": 60} for case in cases]
    flags = ["--device", device, "--max-model-len", 256, "--kv-cache-tokens", 320]
    flags += ["--max-num-batched-tokens", 40, "--allreduce", "two-shot"]
    lines, manifest = run_batch(tmp_path, MINIATURES / name, requests, *flags, ranks=2)
    assert manifest["tokens"]["cached"] > 0
    answers = []
    for case, line in zip(cases, lines, strict=True):
        choice, count = line["response"]["body"]["choices"][0], len(case["generated"])
        scores = case["fp32"][:-count] + choice["logprobs"]["token_logprobs"][:count]
        answers.append((choice["token_ids"][:count], scores))
    check(name, cases, answers)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["gemma4", "gemma4_small"])
def test_a_quantised_cache(name, device, tmp_path):
    """E4M3 has 4 bits fewer than BF16 and E2M1 has 6, which bounds how much the error may grow."""
    cases = miniature_cases(name)
    for dtype, bits in ("fp8", 4), ("nvfp4", 6):
        flags = ["--device", device, "--kv-cache-dtype", dtype]
        answers = ask(tmp_path, MINIATURES / name, cases, *flags)
        assert 1 < error_ratios(cases, answers, prompt_span)[0] < 2**bits


@pytest.mark.parametrize("scheme", ["modelopt-nvfp4", "compressed-fp8-weights", "compressed-int4"])
def test_quantised_weights_are_their_dequantised_values(scheme, tmp_path):
    """The mixture with inputs for its layers, made wide enough for the formats' groups."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "moe_intermediate_size": 128}
    sizes |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 523}
    folder = copy_miniature("gemma4_moe", tmp_path)
    edit_config(folder, num_experts=3, attention_bias=False, **sizes)  # so all experts are chosen
    random = np.random.RandomState(0)
    weights = {}
    for name, shape in parse(folder)["tensors"].items():
        noise = random.standard_normal(shape).astype(np.float32)
        weights[name] = noise / np.float32(shape[1] ** 0.5) if shape[1:] else 0.5 + 0.1 * noise
    config = json.loads((folder / "config.json").read_text())
    packed = quantise(config, weights, SCHEMES[scheme])
    assert any(".experts." in module for module in packed.activations)
    plain = quantise(config, packed.weights, SCHEMES["bf16"])
    unrounded = quantise(config, weights, SCHEMES["bf16"])

    def scores(checkpoint, name, ranks):
        cases = [miniature_cases("gemma4_moe")[5] | {"generated": []}]
        flags = ["--device", "cpu", "--kv-cache-dtype", "bfloat16"]
        return ask(tmp_path, checkpoint.write(tmp_path / name), cases, *flags, ranks=ranks)[0][1]

    expected = scores(plain, "plain", None)
    error = np.linalg.norm(np.subtract(scores(packed, "packed", 2), expected))
    assert error < np.linalg.norm(np.subtract(scores(unrounded, "unrounded", None), expected)) / 3


def edit_text_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    if "text_config" in config:
        settings = {"text_config": config["text_config"] | settings}
    edit_config(folder, **settings)


def reset(ending, value=1):
    return functools.partial(fill, endings=ending, value=value)


def setting(**settings):
    return functools.partial(edit_text_config, **settings)


WHOLE_TURN = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6},
}
OMISSIONS = {
    "gemma4: the cap": setting(final_logit_softcapping=None),
    "gemma4: one token of the window": setting(sliding_window=20),
    "gemma4: the pairs that do not turn": setting(rope_parameters=WHOLE_TURN),
    "gemma4: gelu": setting(hidden_activation="silu"),
    "gemma4: layer scalars": reset("layer_scalar"),
    "gemma4: attention's second norm": reset("post_attention_layernorm.weight"),
    "gemma4: the feed-forward's second norm": reset("post_feedforward_layernorm.weight"),
    "gemma4_moe: the router's scale": reset("router.scale"),
    "gemma4_moe: the experts' scales": reset("per_expert_scale"),
    "gemma4_moe: the experts' first norm": reset("pre_feedforward_layernorm_2.weight"),
    "gemma4_moe: the dense branch": reset("layernorm_1.weight", 0),
    "gemma4_moe: the last route": setting(top_k_experts=2),
    "gemma4_small: the layers' table": reset("embed_tokens_per_layer.weight", 0),
    "gemma4_small: the layers' projection": reset("per_layer_model_projection.weight", 0),
    "gemma4_small: the projection's norm": reset("per_layer_projection_norm.weight"),
}


@pytest.mark.full
@pytest.mark.parametrize("omission", OMISSIONS)
def test_a_step_left_out_is_noticed(omission, tmp_path):
    name = omission.split(":")[0]
    model, cases = copy_miniature(name, tmp_path), miniature_cases(name)
    OMISSIONS[omission](model)
    ratio = max(error_ratios(cases, ask(tmp_path, model, cases, "--device", "cpu"), prompt_span))
    print(f"\n{omission}: error ratio {ratio:.1f}")
    assert ratio > TOLERANCE


def test_the_unified_model_is_the_dense_one(tmp_path):
    model = copy_miniature("gemma4", tmp_path)
    names = {"architectures": ["Gemma4UnifiedForConditionalGeneration"]}
    text = json.loads((model / "config.json").read_text())["text_config"]
    del text["hidden_size_per_layer_input"]
    edit_config(model, model_type="gemma4_unified", text_config=text, **names)
    check_model(tmp_path, model, miniature_cases("gemma4"), "cpu", None)


@pytest.mark.parametrize(
    ("name", "billions"), [("gemma-4-26B-A4B", 25.2), ("Gemma-4-31B-IT-NVFP4", 30.7)]
)
def test_published_configs_have_the_published_sizes(name, billions, shared_data):
    folder = shared_data / "configs" / name
    assert round(sum(map(math.prod, parse(folder)["tensors"].values())) / 1e9, 1) == billions
    assert (
        "--tp 2 --dp 1" in lockstep("plan", "--model", folder, "--gpu", "h100", "--gpus", 2).stdout
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_bidirectional_attention": "all"}, "only causal"),
        ({"num_kv_shared_layers": 27}, "no keys of its type"),
        ({"enable_moe_block": True}, "num_experts"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"05": {"head_dim": 512}}}, "other layers of its type"),
        ({"per_layer_config": {"05": {"sliding_window": 8}}}, "may set only"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "not a multiple"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "has no full_attention"),
    ],
)
def test_a_setting_that_cannot_be_run_is_named(settings, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4_text"} | settings))
    assert words in refusal(tmp_path, "no-weights")


def test_text_is_tokenized_in_bytes_where_it_must_be(tmp_path):
    model, text = MINIATURES / "gemma4_small", "  Smörgåsbord 🙂\n\tfor  世界 "
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    fields = {"max_tokens": 40, "return_token_ids": True, "ignore_eos": True, "seed": 1}
    requests = [{"prompt": text}, {"messages": [{"role": "user", "content": text}]}]
    lines, _ = run_batch(tmp_path, model, [r | fields for r in requests], "--device", "cpu")
    completion, chat = (line["response"]["body"]["choices"][0] for line in lines)
    assert completion["prompt_token_ids"] == tokenizer.encode(text).ids
    assert completion["text"] == tokenizer.decode(completion["token_ids"])
    turn = f"<|turn>user\n{text.strip()}<turn|>\n<|turn>model\n"
    assert chat["prompt_token_ids"] == tokenizer.encode(turn).ids


def test_a_call_goes_back_through_the_published_template(shared_data, tmp_path):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    call = {"id": "call_1", "type": "function", "function": function}
    messages = [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": None, "reasoning": "Ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "3"},
    ]
    model, template = MINIATURES / "gemma4", shared_data / "chat-templates/diffusion_gemma.jinja"
    request = {"messages": messages, "return_token_ids": True, "max_tokens": 1}
    lines, _ = run_batch(tmp_path, model, [request], "--device", "cpu", "--chat-template", template)
    tokens = lines[0]["response"]["body"]["prompt_token_ids"]
    prompt = Tokenizer.from_file(str(model / "tokenizer.json")).decode(tokens, False)
    assert 'Ask.\n<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>' in prompt


def test_a_call_can_be_forced_after_the_thinking(tmp_path):
    model = MINIATURES / "gemma4_small"
    mark = Tokenizer.from_file(str(model / "tokenizer.json")).token_to_id
    parameters = {"type": "object", "properties": {"n": {"enum": [3]}}, "required": ["n"]}
    function = {"name": "count", "parameters": parameters | {"additionalProperties": False}}
    request = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "count"}},
        "logit_bias": {mark("<|channel>"): 50, mark("<channel|>"): 100},
        "max_tokens": 200,
        "temperature": 0,
        "return_token_ids": True,
    }
    lines, _ = run_batch(tmp_path, model, [request], "--device", "cpu")
    choice = lines[0]["response"]["body"]["choices"][0]
    assert choice["token_ids"][:3] == [
        mark(m) for m in ("<|channel>", "<channel|>", "<|tool_call>")
    ]
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "count",
        {"n": 3},
    )
