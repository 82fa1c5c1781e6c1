"""Quantised models with dummy weights, which need no reference: layouts and paths must agree."""

import functools
import random

import numpy as np
import pytest

from tests.checkpoints import copy_miniature, edit_config
from tests.rank.models.test_models import ask

# BF16 sums differ with the layout. FP8 activations magnify that, and a rank finds the dynamic
# scale of its own columns alone. Unrelated weights are several times further apart than either.
BF16_TOLERANCE, FP8_TOLERANCE = 0.04, 0.2

SCHEMES = {
    "fp8 static": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
    "fp8 by token": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "fp8 blocks": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "int4": {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": []},
}
FP8_SCHEMES = [scheme for scheme in SCHEMES if scheme.startswith("fp8")]

# To a rank without heads, the last layer looks like the first.
SCHEMES["fp8 but for one output"] = SCHEMES["fp8 static"] | {
    "ignore": ["lm_head", "model.layers.2.self_attn.o_proj"]
}

# Against groups of 128 columns. Three ranks cannot all have heads but in whole groups.
HEADS = {
    "KV heads in pairs": {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 32},
    "query heads in pairs": {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64},
    "whole groups": {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 128},
    "two heads": {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64},
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """A dense layer between two with experts, whose two groups of width leave a rank none."""
    draw = random.Random(0)
    cases = [{"prompt": draw.choices(range(500), k=k), "generated": [0] * 6} for k in (3, 20, 45)]

    @functools.cache
    def of(scheme, heads, device, ranks, *flags):
        folder = tmp_path_factory.mktemp("dummy")
        model = copy_miniature("qwen3_moe", folder)
        sizes = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 256}
        edit_config(model, quantization_config=SCHEMES[scheme], **sizes, **HEADS[heads])
        flags += ("--load-format", "dummy", "--device", device)
        flags += ("--max-num-seqs", 4, "--max-num-batched-tokens", 48)
        return ask(folder, model, cases, *flags, ranks=ranks)

    return of


def distance(first, second):
    """The median over the prompts' tokens, since rounding may change a few tokens' experts."""
    pairs = zip(first, second, strict=True)
    gaps = [np.subtract(ours, theirs)[: -len(tokens)] for (tokens, ours), (_, theirs) in pairs]
    return np.median(np.abs(np.concatenate(gaps)))


LAYOUTS = [
    ("fp8 static", "KV heads in pairs", ("--tp", 1, "--ep", 3)),
    ("fp8 but for one output", "two heads", ()),
    ("fp8 by token", "query heads in pairs", ("--ep", 3, "--all2all", "library")),
    ("fp8 blocks", "KV heads in pairs", ()),
    ("fp8 blocks", "query heads in pairs", ("--ep", 1)),
    ("int4", "query heads in pairs", ()),
    ("nvfp4", "whole groups", ()),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("scheme", "heads", "flags"), LAYOUTS)
def test_dummy_codes_do_not_depend_on_the_layout(scheme, heads, flags, device, answers):
    alone, split = answers(scheme, heads, "cpu", None), answers(scheme, heads, device, 3, *flags)
    print(f"\n{scheme}, {heads}: {distance(alone, split):.4f} apart")
    assert distance(alone, split) < (FP8_TOLERANCE if scheme.startswith("fp8") else BF16_TOLERANCE)


def test_other_codes_are_told_apart(answers):
    int4, blocks = (answers(s, "query heads in pairs", "cpu", None) for s in ("int4", "fp8 blocks"))
    assert distance(int4, blocks) > 3 * FP8_TOLERANCE


def fusions():
    """Each path once with a different scaling, and in the full tier every pair."""
    for row, scheme in enumerate(FP8_SCHEMES):
        for column, path in enumerate(["one-shot", "two-shot", "library"]):
            tier = [pytest.mark.full] * (row != column)
            yield pytest.param(scheme, path, "cpu", marks=tier)
            yield pytest.param(scheme, path, "cuda", marks=[pytest.mark.gpu, *tier])


@pytest.mark.parametrize(("scheme", "path", "device"), list(fusions()))
def test_fusing_the_allreduce_changes_no_bit_of_fp8(scheme, path, device, answers):
    fused, unfused = (
        answers(scheme, "whole groups", device, 3, "--allreduce", path, switch)
        for switch in ("--fuse-allreduce", "--no-fuse-allreduce")
    )
    assert fused == unfused
