"""Qwen3-Next and Qwen3.5 against transformers, under the tolerance of test_models.py."""

import json
import random
import shutil
from functools import partial

import numpy as np
import pytest

from tests.checkpoints import copy_miniature, edit_config, read_tensors, refusal, write_tensors
from tests.harness import MINIATURES, lockstep, run_batch
from tests.miniatures.quantised import SCHEMES, quantise, write_safetensors
from tests.rank.models.test_models import (
    TOLERANCE,
    ask,
    check,
    error_ratios,
    fill,
    miniature_cases,
    prompt_span,
    shared_length,
)
from tests.rank.models.test_quantised_models import ROUNDED_TOLERANCE

VARIANTS = ["qwen3_next", "qwen3_5", "qwen3_5_moe"]
FULL, GPU = pytest.mark.full, pytest.mark.gpu
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]
LIMITS = ["--max-num-seqs", 8, "--max-num-batched-tokens", 100]  # so prompts come in chunks


def on_devices(*values, quick=()):
    """A case for each device, of which only the `quick` ones are not in the full tier."""
    return [
        pytest.param(
            *values, device, marks=[GPU] * (device == "cuda") + [FULL] * (device not in quick)
        )
        for device in ("cpu", "cuda")
    ]


@pytest.mark.parametrize(
    ("variant", "ranks", "flags", "device"),
    [
        *on_devices("qwen3_next", None, (), quick=["cpu"]),
        *on_devices("qwen3_next", 2, ("--ep", 2), quick=["cpu", "cuda"]),
        *on_devices("qwen3_next", 3, ()),
        *on_devices("qwen3_5", None, (), quick=["cpu", "cuda"]),
        *on_devices("qwen3_5", 2, ()),
        *on_devices("qwen3_5", 3, (), quick=["cpu"]),
        *on_devices("qwen3_5_moe", None, (), quick=["cpu"]),
        *on_devices("qwen3_5_moe", 3, (), quick=["cpu"]),
        *on_devices("qwen3_5_moe", 4, ("--tp", 2, "--ep", 2)),
        *on_devices("qwen3_5_moe", 8, ()),
    ],
)
def test_miniatures(variant, ranks, flags, device, tmp_path):
    cases = miniature_cases(variant)
    flags = [*flags, *LIMITS, "--device", device]
    check(variant, cases, ask(tmp_path, MINIATURES / variant, cases, *flags, ranks=ranks))


def continuations(cases):
    """Each case, cut at every sixth generated token: prompts that share all but their ends."""
    fields = {"top_k": 1, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    for case in cases:
        tokens = case["prompt"] + case["generated"]
        for start in range(len(case["prompt"]), len(tokens), 6):
            request = {"prompt": tokens[:start], "max_tokens": len(tokens) - start, "n": 2}
            yield case, start, request | fields


@pytest.mark.parametrize(
    ("variant", "ranks", "swap", "device"),
    [
        *on_devices("qwen3_next", 3, 0.01, quick=["cpu"]),
        *on_devices("qwen3_5", None, 0.01, quick=["cpu", "cuda"]),
        *on_devices("qwen3_5_moe", None, 0, quick=["cpu"]),
        *on_devices("qwen3_5_moe", 2, 0.01),
    ],
)
def test_hits_forks_preemption_and_swap(variant, ranks, swap, device, tmp_path):
    asked = list(continuations(miniature_cases(variant)[3:6]))
    flags = ["--max-num-seqs", 8, "--max-num-batched-tokens", 100, "--kv-cache-tokens", 192]
    flags += ["--swap-space", swap, "--device", device]
    requests = [request for _, _, request in asked] + [
        {"prompt": [token] * 90, "max_tokens": 20, "ignore_eos": True} for token in range(3)
    ]
    # Two choices that outgrow the cache and share no page, so that swapping beats computing again.
    requests.append({"prompt": [3], "max_tokens": 120, "ignore_eos": True, "n": 2})
    lines, manifest = run_batch(tmp_path, MINIATURES / variant, requests, *flags, ranks=ranks)
    assert manifest["tokens"]["cached"] >= 2 * (32 + 64 + 144)
    assert manifest["preemptions"] > 0
    assert (manifest["swaps"] > 0) == (swap > 0)

    ours, theirs = [], []
    for (case, start, _), line in zip(asked, lines, strict=False):
        for choice in line["response"]["body"]["choices"]:
            expected = case["generated"][start - len(case["prompt"]) :]
            part = slice(start - 1, start - 1 + shared_length(choice["token_ids"], expected))
            exact = case["fp32"][part]
            ours += list(np.subtract(choice["logprobs"]["token_logprobs"][: len(exact)], exact))
            theirs += list(np.subtract(case["bf16"][part], exact))
    assert len(ours) > 150
    assert np.linalg.norm(ours) <= TOLERANCE * np.linalg.norm(theirs)
    assert np.abs(ours).max() <= TOLERANCE * np.abs(theirs).max()


@pytest.mark.parametrize("variant", ["qwen3_5_moe", "qwen2"])
def test_pressure_changes_no_bit_on_the_cpu(variant, tmp_path):
    draw = random.Random(0)
    text = draw.choices(range(500), k=160)
    fields = {"max_tokens": 120, "ignore_eos": True, "logprobs": 0, "n": 2}
    requests = [
        {"prompt": text[:shared] + draw.choices(range(500), k=9), "seed": shared} | fields
        for shared in (160, 150, 100, 96, 20, 0)
    ]

    def answer(*flags):
        flags += ("--device", "cpu", "--max-model-len", 300)
        lines, manifest = run_batch(tmp_path, MINIATURES / variant, requests, *flags)
        return [line["response"]["body"]["choices"] for line in lines], manifest

    roomy, _ = answer("--no-enable-prefix-caching")
    for swap in (0, 0.01):
        tight, manifest = answer("--kv-cache-tokens", 512, "--swap-space", swap)
        assert manifest["swaps" if swap else "preemptions"] > 0
        assert tight == roomy


def edit_text_config(folder, **settings):
    text = json.loads((folder / "config.json").read_text()).get("text_config")
    edit_config(folder, **({"text_config": text | settings} if text else settings))


def drop_oldest_tap(folder):
    tensors = {name: values.copy() for name, values in read_tensors(folder).items()}
    tensors["model.layers.0.linear_attn.conv1d.weight"][..., 0] = 0
    write_tensors(folder, tensors)


OMISSIONS = {
    "qwen3_next: one tap": drop_oldest_tap,
    "qwen3_next: the shared expert's gate": partial(fill, endings="expert_gate.weight", value=0),
    "qwen3_next: partial rotary": partial(edit_config, partial_rotary_factor=0.5),
    "qwen3_5: decay": partial(fill, endings="A_log", value=-20),
    "qwen3_5: the step bias": partial(fill, endings="dt_bias", value=0),
    "qwen3_5_moe: strength": partial(fill, endings="in_proj_b.weight", value=0),
    "qwen3_5_moe: the gate's bias": partial(fill, endings="q_proj.bias", value=0),
}


@pytest.mark.parametrize("omission", OMISSIONS)
def test_a_step_left_out_is_noticed(omission, tmp_path):
    variant = omission.split(":")[0]
    model, cases = copy_miniature(variant, tmp_path), miniature_cases(variant)
    OMISSIONS[omission](model)
    answers = ask(tmp_path, model, cases, *LIMITS, "--device", "cpu")
    assert max(error_ratios(cases, answers, prompt_span)) > TOLERANCE


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_the_text_model_loads_alone(prefix, tmp_path):
    """transformers saves it under either prefix, as it came by the weights."""
    model, cases = copy_miniature("qwen3_5", tmp_path), miniature_cases("qwen3_5")[:5]
    text = json.loads((model / "config.json").read_text())["text_config"]
    (model / "config.json").write_text(json.dumps(text | {"architectures": ["Qwen3_5ForCausalLM"]}))
    tensors = read_tensors(model).items()
    write_tensors(model, {name.replace("model.language_model.", prefix): t for name, t in tensors})
    assert "warning" not in lockstep("convert", model, "-o", tmp_path / "model.h5").stderr
    check(prefix, cases, ask(tmp_path, tmp_path / "model.h5", cases, "--device", "cpu"))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"linear_num_value_heads": 3}, "not a multiple of linear_num_key_heads"),
        ({"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ({"output_gate_type": "gelu"}, "output_gate_type"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "whole pairs"),
    ],
)
def test_other_settings_are_refused(settings, named, tmp_path):
    model = copy_miniature("qwen3_5", tmp_path)
    edit_text_config(model, **settings)
    assert named in refusal(model)


WIDE = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
WIDE |= {"shared_expert_intermediate_size": 384, "head_dim": 128}
WIDE |= {"linear_key_head_dim": 32, "linear_value_head_dim": 64}


def write_wide_model(variant, folder):
    """Wide enough for every scheme's groups."""
    from tests.miniatures.qwen3_next import TEXT_CONFIGS, write_checkpoint

    folder.mkdir()
    text = TEXT_CONFIGS[variant] | WIDE | {"tie_word_embeddings": False}
    write_checkpoint(folder, variant, text, 0)
    return folder


def scores_of(dequantised, checkpoint, prompt):
    """By transformers: in FP32, and rounding as the checkpoint's scheme says."""
    import torch
    from transformers import AutoModelForCausalLM

    from tests.miniatures.make_quantised import make_rounding
    from tests.miniatures.reference import score

    models = [
        AutoModelForCausalLM.from_pretrained(dequantised, dtype=dtype).eval()
        for dtype in (torch.float32, torch.bfloat16)
    ]
    for named in (checkpoint.tensors, checkpoint.weights, checkpoint.activations):
        for name in list(named):
            named[name.replace("language_model.", "")] = named.pop(name)
    make_rounding(models[1], checkpoint, "bf16")
    with torch.inference_mode():
        return [score(model, prompt)[0].numpy() for model in models]


@FULL
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("variant", "scheme"),
    [
        ("qwen3_next", "fp8-block"),
        ("qwen3_next", "compressed-int4-zeros"),
        ("qwen3_5", "modelopt-fp8"),
        ("qwen3_5", "modelopt-nvfp4"),
    ],
)
def test_quantised_checkpoints(variant, scheme, device, tmp_path):
    """Within twice the error of a transformers that rounds activations in the same way."""
    wide_model = write_wide_model(variant, tmp_path / "wide")
    stored = read_tensors(wide_model)
    plain = {
        name: stored.pop(name)
        for name in list(stored)
        if "visual" in name or name.endswith(("_a.weight", "_b.weight", "_ba.weight"))
    }
    weights = {name: values.astype(np.float32) for name, values in stored.items()}
    checkpoint = quantise({"num_hidden_layers": 0}, weights, SCHEMES[scheme])
    packed, unpacked = (shutil.copytree(wide_model, tmp_path / name) for name in ("q", "exact"))
    write_safetensors(packed / "model.safetensors", checkpoint.tensors | plain)
    write_safetensors(unpacked / "model.safetensors", checkpoint.weights | plain)
    settings = SCHEMES[scheme].settings or {"quant_method": "modelopt", "quant_algo": "FP8"}
    edit_config(packed, quantization_config=settings)

    prompt = list(range(7, 300))
    flags = [*LIMITS, "--device", device]
    [(_, ours)] = ask(tmp_path, packed, [{"prompt": prompt, "generated": [0]}], *flags, ranks=3)
    exact, rounded = scores_of(unpacked, checkpoint, prompt)
    assert np.linalg.norm(ours[:-1] - exact) <= ROUNDED_TOLERANCE * np.linalg.norm(rounded - exact)


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.5-35B-A3B", "Qwen3.6-27B-NVFP4"])
def test_published_configs_are_planned(name, shared_data, tmp_path):
    path = tmp_path / "plan.json"
    flags = ["--gpu", "h100", "--gpus", 2, "--tp", 2, "--max-num-seqs", 64, "--json", path]
    lockstep("plan", "--model", shared_data / "configs" / name, "--max-model-len", 32768, *flags)
    layout = json.loads(path.read_text())["layouts"][0]
    assert layout["states"] > 64
    assert layout["cache_tokens"] > 32768
