"""gpt-oss against transformers, as test_models.py measures it, and its configs and chats."""

import functools
import json

import numpy as np
import pytest

from tests.checkpoints import (
    copy_miniature,
    edit_config,
    read_tensors,
    refusal,
    write_tensors,
)
from tests.harness import MINIATURES, run_batch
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

MODELS = ["gpt_oss", "gpt_oss_mxfp4"]
YARN = json.loads((MINIATURES / "gpt_oss" / "config.json").read_text())["rope_scaling"]


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_miniatures(name, ranks, tmp_path):
    check_model(tmp_path, MINIATURES / name, miniature_cases(name), "cpu", ranks)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_miniatures_on_cuda(name, ranks, tmp_path):
    check_model(tmp_path, MINIATURES / name, miniature_cases(name), "cuda", ranks)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "flags",
    [
        ["--tp", 1, "--enable-expert-parallel"],
        ["--max-num-seqs", 2, "--max-num-batched-tokens", 40],  # so window pages are used again
    ],
    ids=["experts spread", "small window pool"],
)
def test_other_ways_to_run(flags, device, tmp_path):
    name, cases = "gpt_oss_mxfp4", miniature_cases("gpt_oss_mxfp4")
    check(name, cases, ask(tmp_path, MINIATURES / name, cases, "--device", device, *flags, ranks=2))


def lift_the_clamp_on_up(folder):
    """up + 1 becomes an eighth, which is never clamped, and the down matrices make up for it."""
    tensors = {name: value.astype(np.float32) for name, value in read_tensors(folder).items()}
    for name, tensor in tensors.items():
        if name.endswith("gate_up_proj"):
            tensor[..., 1::2] /= 8
        elif name.endswith("gate_up_proj_bias"):
            tensor[..., 1::2] = (tensor[..., 1::2] + 1) / 8 - 1
        elif name.endswith("down_proj"):
            tensor *= 8
    write_tensors(folder, tensors)


OMISSIONS = {
    "sinks": functools.partial(fill, endings="sinks", value=-100),
    "one token of the window": functools.partial(edit_config, sliding_window=18),
    "the full layer": functools.partial(edit_config, layer_types=["sliding_attention"] * 3),
    "yarn's exact ramp": functools.partial(edit_config, rope_scaling=YARN | {"truncate": True}),
    "yarn's magnitude": functools.partial(edit_config, rope_scaling=YARN | {"attention_factor": 1}),
    "output bias": functools.partial(fill, endings="o_proj.bias", value=0),
    "router bias": functools.partial(fill, endings="router.bias", value=0),
    "gate and up biases": functools.partial(fill, endings="gate_up_proj_bias", value=0),
    "down bias": functools.partial(fill, endings="down_proj_bias", value=0),
    "the last route": functools.partial(edit_config, num_experts_per_tok=2),
    "the clamp on up": lift_the_clamp_on_up,
}


@pytest.mark.parametrize("omission", OMISSIONS)
def test_a_step_left_out_is_noticed(omission, tmp_path):
    model, cases = copy_miniature("gpt_oss", tmp_path), miniature_cases("gpt_oss")
    OMISSIONS[omission](model)
    ratio = max(error_ratios(cases, ask(tmp_path, model, cases, "--device", "cpu"), prompt_span))
    print(f"\n{omission}: error ratio {ratio:.1f}")
    assert ratio > TOLERANCE


def test_the_defaults_are_the_published_120b(shared_data, tmp_path):
    published = json.loads((shared_data / "configs/gpt-oss-120b/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(published | {"quantization_config": None}))
    model = parse(tmp_path)
    assert [layer["window"] for layer in model["layers"]] == [128, 0] * 18
    (tmp_path / "config.json").write_text('{"model_type": "gpt_oss"}')
    assert parse(tmp_path) == model


@pytest.mark.parametrize(
    "setting", [{"swiglu_limit": 10}, {"sliding_window": None}, {"num_local_experts": 0}]
)
def test_a_setting_that_cannot_be_run_is_named(setting, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_oss"} | setting))
    assert next(iter(setting)) in refusal(tmp_path, "no-weights")


def prompt_text(body):
    scores = [score for scores in body["prompt_logprobs"][1:] for score in scores.values()]
    return "".join(score["decoded_token"] for score in scores)


def test_a_chat_is_in_harmony(tmp_path):
    added = json.loads((MINIATURES / "gpt_oss/tokenizer.json").read_text())["added_tokens"]
    ids = {token["content"]: token["id"] for token in added}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    requests = [
        chat | {"logit_bias": {ids[mark]: 100}, "prompt_logprobs": 0, "reasoning_effort": "low"}
        for mark in ("<|call|>", "<|return|>", "<|end|>")
    ]
    lines, _ = run_batch(tmp_path, MINIATURES / "gpt_oss", requests, "--device", "cpu")
    bodies = [line["response"]["body"] for line in lines]
    assert [body["choices"][0]["finish_reason"] for body in bodies] == ["stop", "stop", "length"]
    message = {"role": "assistant", "content": None, "reasoning": None, "refusal": None}
    assert bodies[2]["choices"][0]["message"] == message
    assert "Reasoning: low<|end|>" in prompt_text(bodies[0])


def test_a_call_goes_back_through_the_published_template(shared_data, tmp_path):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    call = {"id": "call_1", "type": "function", "function": function}
    messages = [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": None, "reasoning": "Ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "3"},
    ]
    request = {"messages": messages, "reasoning_effort": "high", "prompt_logprobs": 0}
    flags = ["--chat-template", shared_data / "chat-templates/gptoss.jinja", "--max-tokens", 1]
    lines, _ = run_batch(tmp_path, MINIATURES / "gpt_oss", [request], "--device", "cpu", *flags)
    prompt = prompt_text(lines[0]["response"]["body"])
    assert "Reasoning: high" in prompt
    assert "analysis<|message|>Ask.<|end|><|start|>assistant to=functions.weather" in prompt
