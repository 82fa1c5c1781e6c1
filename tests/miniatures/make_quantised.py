"""Writes the references of quantised.py's miniatures. Needs torch.

python -m tests.miniatures.make_quantised [SCHEME...]
"""

import json
import random
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM

from tests.miniatures.quantised import BASES, SCHEMES, Checkpoint, publish, reference_path
from tests.miniatures.reference import rounded, score, write_reference

PROMPT_LENGTHS = [2, 9, 33, 70, 150]
NEW_TOKENS = 18
CANDIDATES = 12


def to_fp8(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def to_fp4(values):
    """Steps are 0.5 below 2, 1 below 4 and then 2, so rounding them to even ties as E2M1 does."""
    size = values.abs()
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((values / step).round() * step).clamp(-6, 6)


def round_activations(values, kind, static_scale):
    """As kernels/ops.h says. The result is FP32, since FP8 times a scale need not fit BF16."""
    values = values.float()
    if kind == "none":
        return values
    groups = values.unflatten(-1, (-1, 128 if kind == "per-group" else values.shape[-1]))
    scales = static_scale or groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (to_fp8(groups * (1 / scales)) * scales).flatten(-2)


def round_cached(values, dtype, scale):
    """As kernels/kv_cache.h says."""
    values = values.float()
    if dtype == "fp8":
        return to_fp8(values * (1 / scale)) * scale
    if dtype == "nvfp4":
        groups = values.unflatten(-1, (-1, 16))
        scales = to_fp8(groups.abs().amax(-1, keepdim=True) * (1 / (6 * scale))) * scale
        return (to_fp4((groups * (1 / scales)).nan_to_num(0, 0, 0)) * scales).flatten(-2)
    return values


def stack_of(module):
    """The same for modules that share an input scale."""
    return re.sub(r"\.[kv]_proj", ".q_proj", re.sub(r"experts\.\d+", "experts", module)).replace(
        "up_proj", "gate_proj"
    )


def rounding_linear(checkpoint, module, bias=None):
    """Rounds its input as the scheme says and its output to BF16, with exact weights between."""
    weight = torch.from_numpy(checkpoint.weights[f"{module}.weight"])
    kind = checkpoint.activations.get(module, "none")
    stack = [other for other in checkpoint.activations if stack_of(other) == stack_of(module)]
    scales = [checkpoint.tensors[f"{other}.input_scale"] for other in stack if kind == "static"]
    scale = float(max(scales, default=0))
    bias = None if bias is None else bias.float()
    return lambda x: functional.linear(round_activations(x, kind, scale), weight, bias).bfloat16()


def rounding_experts(checkpoint, prefix, hidden, chosen, weights):
    output = torch.zeros(hidden.shape)
    for expert in chosen.unique().tolist():
        gate, up, down = (
            rounding_linear(checkpoint, f"{prefix}.{expert}.{name}_proj")
            for name in ("gate", "up", "down")
        )
        tokens, places = torch.where(chosen == expert)
        answer = down(functional.silu(gate(hidden[tokens])) * up(hidden[tokens]))
        output[tokens] += answer.float() * weights[tokens, places, None].float()
    return output.bfloat16()


def rounding_attention(checkpoint, cache, module, query, key, value, *_, scaling, **_options):
    """Of whole sequences only."""
    key, value = (
        round_cached(values, cache, checkpoint.cache_scales.get((module.layer_idx, kind), 1))
        for kind, values in (("k", key), ("v", value))
    )
    output = functional.scaled_dot_product_attention(
        query.float(), key, value, is_causal=True, scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2).bfloat16(), None


def make_rounding(model, checkpoint, cache):
    """Makes a BF16 model round where lockstep does."""
    AttentionInterface.register("rounding", partial(rounding_attention, checkpoint, cache))
    model.set_attn_implementation("rounding")
    for name, module in model.named_modules():
        if name in checkpoint.activations:
            module.forward = rounding_linear(checkpoint, name, module.bias)
        elif name.endswith(".experts"):
            module.forward = partial(rounding_experts, checkpoint, name)


def load_dequantised(checkpoint):
    """In FP32 and in BF16."""
    with tempfile.TemporaryDirectory() as name:
        plain = Checkpoint(checkpoint.config, SCHEMES["bf16"], checkpoint.weights)
        folder = plain.write(Path(name))
        (folder / "config.json").write_text(json.dumps(checkpoint.config))
        return [
            AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
            for dtype in (torch.float32, torch.bfloat16)
        ]


def choose_case(model, prompts):
    """The prompt whose greedy continuation is furthest from a tie."""
    fresh, cache, tokens, margins = torch.tensor(prompts), None, [], []
    for _ in range(NEW_TOKENS):
        output = model(fresh, past_key_values=cache, logits_to_keep=1)
        best = output.logits[:, -1].topk(2)
        cache, fresh = output.past_key_values, best.indices[:, :1]
        tokens.append(fresh[:, 0])
        margins.append(best.values[:, 0] - best.values[:, 1])
    tokens, margins = torch.stack(tokens, 1), torch.stack(margins, 1)
    chosen = int(margins.amin(1).argmax())
    return {
        "prompt": prompts[chosen],
        "generated": tokens[chosen].tolist(),
        "margins": rounded(margins[chosen]),
    }


def add_scores(cases, key, model):
    for case in cases:
        case[key] = rounded(score(model, case["prompt"] + case["generated"])[0])


@torch.inference_mode()
def make_cases(base, scheme):
    checkpoint = publish(base, scheme)
    exact, coarse = load_dequantised(checkpoint)
    draw = partial(random.Random(1).choices, range(checkpoint.config["vocab_size"]))
    cases = [
        choose_case(exact, [draw(k=length) for _ in range(CANDIDATES)]) for length in PROMPT_LENGTHS
    ]
    add_scores(cases, "fp32", exact)
    add_scores(cases, "bf16", coarse)
    runs = {"rounded": None} if set(checkpoint.activations.values()) - {"none"} else {}
    if scheme == "bf16" or checkpoint.cache_scales:
        runs |= {"fp8_cache": "fp8", "nvfp4_cache": "nvfp4"}
    for key, cache in runs.items():
        make_rounding(coarse, checkpoint, cache)
        add_scores(cases, key, coarse)
    return cases


if __name__ == "__main__":
    for scheme in sys.argv[1:] or SCHEMES:
        for base in BASES:
            reference_path(base, scheme).parent.mkdir(exist_ok=True)
            write_reference(reference_path(base, scheme), make_cases(base, scheme))
