"""A miniature in each format against FP32 transformers on the dequantised weights.

Where only weights are quantised, the tolerance is test_models.py's. Where activations or the cache
are, the error may be twice that of a transformers that rounds them in the same way.
"""

import itertools
import re

import numpy as np
import pytest

from tests.checkpoints import copy_miniature, read_tensors, write_tensors
from tests.harness import MINIATURES, lockstep, write_lines
from tests.miniatures.quantised import BASES, SCHEMES, publish, reference_cases
from tests.rank.models.test_models import (
    TOLERANCE,
    ask,
    check,
    generated_span,
    miniature_cases,
    prompt_span,
)

ROUNDED_TOLERANCE = 2
FULL, GPU = pytest.mark.full, pytest.mark.gpu

# The base model, ranks and flags.
LAYOUTS = {
    "dense": ("dense", None, ()),
    "moe-3-ep": ("moe", 3, ("--ep", 3)),
    "dense-3": ("dense", 3, ()),
    "moe": ("moe", None, ()),
    "dense-2": ("dense", 2, ()),
    "moe-2": ("moe", 2, ()),
    "moe-3": ("moe", 3, ()),
    "moe-2-dp-ep": ("moe", 2, ("--tp", 1, "--ep", 2, "--all2all", "library")),
}
PORTABLE = {f"{base}-portable": (base, None, ("--portable-kernels",)) for base in BASES}

# One scheme for each way that the engine keeps weights and scales activations.
FORMATS = ["modelopt-fp8", "compressed-fp8-channel", "fp8-block", "awq", "modelopt-mixed"]


def run(folder, scheme, layout, device, *flags, changes=None):
    base, ranks, layout_flags = (LAYOUTS | PORTABLE)[layout]
    checkpoint, cases = publish(base, scheme), reference_cases(base, scheme)
    flags += (*checkpoint.flags, *layout_flags, "--device", device)
    flags += ("--max-num-seqs", 8, "--max-num-batched-tokens", 256)
    return cases, ask(
        folder, checkpoint.write(folder / "model", changes), cases, *flags, ranks=ranks
    )


def error_ratio(cases, answers, key, span):
    """Our root mean square error over that of the reference `key`, which has all generated tokens
    where we have those up to the first that differs."""
    ours, theirs = [], []
    for case, (tokens, logprobs) in zip(cases, answers, strict=True):
        ours += list(np.subtract(logprobs, case["fp32"])[span(case, tokens)])
        theirs += list(np.subtract(case[key], case["fp32"])[span(case, case["generated"])])
    assert len(ours) >= len(cases), "too few tokens follow the reference"
    return np.sqrt(np.mean(np.square(ours)) / np.mean(np.square(theirs)))


def reference_key(scheme, cases):
    if (SCHEMES[scheme].modelopt or {}).get("kv_cache_quant_algo"):
        return "fp8_cache"
    return "rounded" if "rounded" in cases[0] else "bf16"


def check_against(key, label, cases, answers):
    if key == "bf16":
        check(label, cases, answers)
        return
    prefill, decode = (error_ratio(cases, answers, key, s) for s in (prompt_span, generated_span))
    print(f"\n{label}: error ratio {prefill:.2f} in prefill and {decode:.2f} in decode")
    assert max(prefill, decode) <= ROUNDED_TOLERANCE


def runs():
    """The quick tier gives each scheme one layout on the CPU, and the full tier gives it all."""
    for scheme, own in zip(SCHEMES, itertools.cycle(LAYOUTS)):
        for layout in LAYOUTS:
            yield pytest.param(scheme, layout, "cpu", marks=[FULL] * (layout != own))
    for scheme, layout in itertools.product(FORMATS, BASES):
        yield pytest.param(scheme, layout, "cuda", marks=GPU)
    for scheme, layout in [
        ("compressed-int4", "dense"),
        ("modelopt-fp8", "dense-3"),
        ("compressed-fp8-channel", "dense-2"),
        ("fp8-block", "moe-3-ep"),
        ("compressed-int4-zeros", "moe-2"),
        ("modelopt-mixed", "dense-portable"),
        ("fp8-block", "moe-portable"),
    ]:
        yield pytest.param(scheme, layout, "cuda", marks=GPU)


@pytest.mark.parametrize(("scheme", "layout", "device"), list(runs()))
def test_every_scheme_matches_transformers(scheme, layout, device, tmp_path):
    cases, answers = run(tmp_path, scheme, layout, device)
    check_against(reference_key(scheme, cases), f"{scheme}, {layout}, {device}", cases, answers)


@pytest.mark.parametrize(
    ("scheme", "layout", "cache", "device"),
    [
        ("bf16", "dense-2", "fp8", "cpu"),
        ("bf16", "moe-3", "nvfp4", "cpu"),
        ("compressed-fp8-tensor", "moe", "fp8", "cpu"),
        ("modelopt-fp8", "dense", "nvfp4", "cpu"),
        pytest.param("bf16", "moe", "fp8", "cuda", marks=GPU),
        pytest.param("bf16", "moe", "nvfp4", "cuda", marks=GPU),
        pytest.param("modelopt-fp8", "dense-2", "nvfp4", "cuda", marks=GPU),
        pytest.param("bf16", "dense-portable", "fp8", "cuda", marks=GPU),
    ],
)
def test_a_cache_costs_what_its_rounding_does(scheme, layout, cache, device, tmp_path):
    cases, answers = run(tmp_path, scheme, layout, device, "--kv-cache-dtype", cache)
    check_against(f"{cache}_cache", f"{scheme}, {layout}, {cache} cache, {device}", cases, answers)
    unrounded = 1 / ROUNDED_TOLERANCE
    assert error_ratio(cases, answers, f"{cache}_cache", prompt_span) > unrounded


# The scheme, the layout, a tensor of layer 0, and its wrong factor. An input's or a cache's scale
# is divided out again, so it does harm only by making values saturate.
FAULTS = {
    "tensor": ("modelopt-fp8", "dense", "mlp.down_proj.weight_scale", 2),
    "channel": ("compressed-fp8-channel", "dense", "self_attn.v_proj.weight_scale", 2),
    "block": ("fp8-block", "moe", "mlp.experts.3.up_proj.weight_scale_inv", 2),
    "int4": ("awq", "moe", "mlp.experts.3.down_proj.scales", 1.25),
    "nvfp4": ("modelopt-nvfp4", "dense", "mlp.gate_proj.weight_scale_2", 1.25),
    "input": ("modelopt-fp8", "dense", "mlp.down_proj.input_scale", 1 / 64),
    "cache": ("modelopt-fp8", "dense", "self_attn.k_proj.k_scale", 1 / 64),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_scale_is_noticed(fault, device, tmp_path):
    scheme, layout, name, factor = FAULTS[fault]
    name = f"model.layers.0.{name}"
    scale = publish(LAYOUTS[layout][0], scheme).tensors[name]
    changes = {name: np.asarray(scale.astype(np.float32) * factor).astype(scale.dtype)}
    cases, answers = run(tmp_path, scheme, layout, device, changes=changes)
    key = reference_key(scheme, cases)
    ratio = error_ratio(cases, answers, key, prompt_span)
    print(f"\na wrong {fault} scale: error ratio {ratio:.1f}")
    assert ratio > (TOLERANCE if key == "bf16" else ROUNDED_TOLERANCE)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_a_wrong_mxfp4_exponent_is_noticed(device, tmp_path):
    """test_gpt_oss.py has the unharmed miniature."""
    model, cases = copy_miniature("gpt_oss_mxfp4", tmp_path), miniature_cases("gpt_oss_mxfp4")
    tensors, name = read_tensors(model), "model.layers.0.mlp.experts.down_proj_scales"
    tensors[name] = tensors[name].copy()
    tensors[name][1, :, 0] += 1
    write_tensors(model, tensors)
    answers = ask(tmp_path, model, cases, "--device", device, "--max-num-seqs", 8)
    ratio = error_ratio(cases, answers, "bf16", prompt_span)
    print(f"\none wrong MXFP4 block in each row of an expert: error ratio {ratio:.1f}")
    assert ratio > TOLERANCE


def tokens_that_fit(folder, cache):
    """The refusal of too large a cache says how many tokens the memory would hold."""
    files = ["-i", write_lines(folder / "in.jsonl", [{"prompt": [5]}]), "-o", folder / "out.jsonl"]
    flags = ["--device", "cpu", "--gpu-memory-utilization", 0.1, "--max-num-seqs", 1]
    flags += ["--kv-cache-dtype", cache, "--kv-cache-tokens", 2 * 10**9]
    refusal = lockstep("run", "--model", MINIATURES / "llama", *files, *flags, status=2).stderr
    return int(re.search(r"only ([\d,]+) fit", refusal)[1].replace(",", ""))


def test_cache_capacity_against_bf16(tmp_path):
    bf16, fp8, nvfp4 = (tokens_that_fit(tmp_path, cache) for cache in ("bfloat16", "fp8", "nvfp4"))
    print(f"\nFP8 holds {fp8 / bf16:.3f} times as much, and NVFP4 {nvfp4 / bf16:.3f}")
    assert fp8 / bf16 == pytest.approx(2, rel=0.01)
    assert nvfp4 / bf16 == pytest.approx(32 / 9, rel=0.01)
