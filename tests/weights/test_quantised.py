"""Quantised checkpoints: each converted file against the weights that were packed, and refusals."""

import json
import shutil
from dataclasses import replace
from functools import partial

import h5py
import numpy as np
import pytest

from tests.checkpoints import describe, refusal
from tests.harness import MINIATURES, lockstep
from tests.miniatures import layouts
from tests.miniatures.layouts import BF16, F32, FP4, FP8
from tests.miniatures.quantised import (
    BASES,
    COMMON,
    SCHEMES,
    Checkpoint,
    Format,
    compressed,
    compressed_int4,
    float8,
    publish,
    quantise,
    seeded_weights,
)

QUERY, KEY = "model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.k_proj"
DOWN = "model.layers.0.mlp.down_proj"


def plane(tensors, name):
    dataset = tensors[name]
    values = dataset[...]
    return np.hstack(values)[:, : dataset.attrs["columns"]] if values.ndim == 3 else values


def dequantise(tensors, name):
    """As docs/model-file.md tells other programs to."""
    codes, attributes = plane(tensors, name), tensors[name].attrs
    format = attributes.get("format", b"BF16").decode()
    if format == "BF16":
        return codes.view(BF16).astype(F32)
    if format == "FP8":
        return codes.view(FP8).astype(F32) * plane(tensors, f"{name}.row_scales")
    if format != "FP8_BLOCKS":
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    groups = plane(tensors, f"{name}.groups")
    each = partial(layouts.spread, shape=codes.shape, rows=1, columns=attributes["group"])
    if format == "FP8_BLOCKS":
        return codes.view(FP8).astype(F32) * each(groups)
    if format == "INT4":
        return (codes - each(groups.view(BF16)[:, 1::2])) * each(groups.view(BF16)[:, ::2])
    values = codes.view(FP4).astype(F32)
    if format == "MXFP4":
        return values * each(2.0 ** (groups.astype(int) - 127))
    return values * each(groups.view(FP8)) * plane(tensors, f"{name}.row_scales")


def read_converted(path):
    """Each tensor's weights, and its attributes."""
    with h5py.File(path, "r") as file:
        tensors = file["tensors"]
        names = [name for name in tensors if not name.endswith((".groups", ".row_scales"))]
        weights = {name: dequantise(tensors, name) for name in names}
        return weights, {name: dict(tensors[name].attrs) for name in names}


def convert(source, folder, *flags):
    output = folder / "model.h5"
    assert "warning" not in lockstep("convert", source, "-o", output, *flags).stderr
    return output


def assert_weights(stored, expected, tolerance=0):
    assert stored.keys() == expected.keys()
    for name, values in expected.items():
        assert stored[name].shape == values.shape, name
        assert (np.abs(stored[name] - values) <= tolerance * np.abs(values)).all(), name


def tolerance_of(scheme):
    """AWQ's FP16 scales are rounded to BF16. Nothing else is changed."""
    return 2**-8 if scheme == "awq" else 0


def formats_of(attributes):
    return {
        name: (facts["format"].decode(), facts["group"], facts["activations"].decode())
        for name, facts in attributes.items()
        if "format" in facts
    }


def fingerprint(path):
    lines = lockstep("inspect", path).stdout.splitlines()
    return next(line.split()[1] for line in lines if line.startswith("fingerprint"))


def small(scheme, base="dense", **sizes):
    """One layer, in sizes of the caller's choosing."""
    config = COMMON | BASES[base] | {"num_hidden_layers": 1} | sizes
    return quantise(config, seeded_weights(config), scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("base", ["dense", pytest.param("moe", marks=pytest.mark.full)])
def test_a_converted_file_holds_what_was_published(base, scheme, tmp_path):
    checkpoint = publish(base, scheme)
    folder = checkpoint.write(tmp_path / "checkpoint")
    weights, attributes = read_converted(convert(folder, tmp_path, *checkpoint.flags))
    assert_weights(weights, checkpoint.weights, tolerance_of(scheme))

    formats = formats_of(attributes)
    kinds = {name.removesuffix(".weight"): format[2] for name, format in formats.items()}
    assert kinds == checkpoint.activations
    for module in kinds:
        published = checkpoint.tensors.get(f"{module}.input_scale")
        assert attributes[f"{module}.weight"].get("input_scale") == published
    scales = {
        (int(name.split(".")[2]), name.split(".")[4][0]): facts["cache_scale"]
        for name, facts in attributes.items()
        if "cache_scale" in facts
    }
    assert scales == checkpoint.cache_scales

    dummy = convert(folder, tmp_path, *checkpoint.flags, "--load-format", "dummy")
    weights, attributes = read_converted(dummy)
    assert formats_of(attributes) == formats
    for name in formats:
        assert 0.7 < weights[name].std() * np.sqrt(weights[name].shape[1]) < 1.4 or "o_proj" in name


RAGGED = {"hidden_size": 208, "moe_intermediate_size": 176, "vocab_size": 517, "head_dim": 24}


@pytest.mark.parametrize(
    "scheme",
    ["fp8-block", "awq", "compressed-int4-zeros", "compressed-int4-channel", "modelopt-mixed"],
)
def test_experts_and_sizes_that_are_not_whole_blocks(scheme, tmp_path):
    checkpoint = small(SCHEMES[scheme], "moe", **RAGGED)
    weights, _ = read_converted(convert(checkpoint.write(tmp_path / "checkpoint"), tmp_path))
    assert_weights(weights, checkpoint.weights, tolerance_of(scheme))


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["fp8-block", "awq", "compressed-int4-zeros"])
def test_a_matrix_may_take_several_batches(scheme, tmp_path):
    """The gate's second batch starts within a block of rows, and within a word of them."""
    config = COMMON | BASES["dense"] | {"hidden_size": 2432, "intermediate_size": 3520}
    config |= {"num_hidden_layers": 1, "vocab_size": 8, "head_dim": 8}
    gate = dict.fromkeys(["gate_proj", "up_proj"], SCHEMES[scheme].formats["_proj"])
    checkpoint = quantise(config, seeded_weights(config), replace(SCHEMES[scheme], formats=gate))
    weights, _ = read_converted(convert(checkpoint.write(tmp_path / "checkpoint"), tmp_path))
    assert_weights(weights, checkpoint.weights, tolerance_of(scheme))


@pytest.mark.parametrize(("published", "kept"), [(96, 32), (192, 64), (256, 128)])
def test_wide_groups_are_repeated(published, kept, tmp_path):
    checkpoint = small(compressed_int4(published, symmetric=False))
    weights, attributes = read_converted(convert(checkpoint.write(tmp_path / "in"), tmp_path))
    assert_weights(weights, checkpoint.weights)
    assert attributes[f"{DOWN}.weight"]["group"] == kept
    assert attributes["model.layers.0.self_attn.o_proj.weight"]["group"] == min(kept, 64)  # a head


@pytest.mark.parametrize(
    "scheme", ["modelopt-fp8", "fp8-block", "compressed-int4", "modelopt-nvfp4"]
)
def test_a_quantised_router_or_embedding_becomes_bf16(scheme, tmp_path):
    formats = dict.fromkeys(["mlp.gate", "embed_tokens"], SCHEMES[scheme].formats["_proj"])
    checkpoint = small(replace(SCHEMES[scheme], formats=formats), "moe", num_experts=2)
    weights, attributes = read_converted(convert(checkpoint.write(tmp_path / "in"), tmp_path))
    assert not formats_of(attributes)
    assert_weights(weights, {k: v.astype(BF16).astype(F32) for k, v in checkpoint.weights.items()})


def test_the_tensors_overrule_the_settings(tmp_path):
    formats = {"self_attn": None, "lm_head": Format(layouts.awq), "_proj": Format(layouts.awq)}
    checkpoint = small(replace(SCHEMES["awq"], formats=formats))
    _, attributes = read_converted(convert(checkpoint.write(tmp_path / "in"), tmp_path))
    assert formats_of(attributes).keys() == {f"{name}.weight" for name in checkpoint.activations}


def test_groups_in_order_and_unpacked_zero_points_are_read(tmp_path):
    checkpoint = small(SCHEMES["compressed-int4"])
    extras = {
        f"{QUERY}.weight_g_idx": np.arange(384, dtype=np.int32) // 32,
        f"{DOWN}.weight_zero_point": np.full((384, 20), -2, np.int8),
    }
    weights, _ = read_converted(convert(checkpoint.write(tmp_path / "in", extras), tmp_path))
    shift = 2 * layouts.spread(checkpoint.tensors[f"{DOWN}.weight_scale"], (384, 640), 1, 32)
    shifted = {f"{DOWN}.weight": checkpoint.weights[f"{DOWN}.weight"] + shift}
    assert_weights(weights, checkpoint.weights | shifted)


def gpt_oss_experts(name, packed, random):
    """A stack of two experts: its tensors, and the weights and biases of each expert's matrices."""
    parts = ["gate", "up"] if name.endswith("gate_up_proj") else ["down"]
    shape = (2, 192, 160) if len(parts) == 2 else (2, 160, 96)
    values = random.normal(size=shape).astype(BF16).astype(F32)
    biases = random.normal(size=shape[:2]).astype(BF16)
    tensors = {f"{name}_bias": biases}
    if packed:
        stacks, values = zip(*(layouts.mxfp4(matrix, random) for matrix in values), strict=True)
        tensors |= {f"{name}_{key}": np.stack([each[key] for each in stacks]) for key in stacks[0]}
    else:
        tensors[name] = values.transpose(0, 2, 1).astype(BF16)
    weights = {
        f"{name.rpartition('.')[0]}.{expert}.{part}_proj.{kind}": whole[expert][first :: len(parts)]
        for expert in range(2)
        for first, part in enumerate(parts)
        for kind, whole in (("weight", values), ("bias", biases.astype(F32)))
    }
    return tensors, weights


@pytest.mark.parametrize("packed", [False, True])
def test_gpt_oss_experts_are_taken_apart(packed, tmp_path):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 1, "vocab_size": 8, "hidden_size": 160}
    config |= {"intermediate_size": 96, "num_local_experts": 2, "num_experts_per_tok": 1}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    scheme = replace(SCHEMES["bf16"], settings={"quant_method": "mxfp4"} if packed else None)
    checkpoint, random = Checkpoint(config, scheme), np.random.RandomState(3)
    for name, shape in describe(checkpoint.write(tmp_path / "in"), "no-weights")["tensors"].items():
        if ".experts." not in name:
            checkpoint.tensors[name] = random.normal(size=shape).astype(BF16)
            checkpoint.weights[name] = checkpoint.tensors[name].astype(F32)
    for stack in ("gate_up_proj", "down_proj"):
        tensors, weights = gpt_oss_experts(f"model.layers.0.mlp.experts.{stack}", packed, random)
        checkpoint.tensors.update(tensors)
        checkpoint.weights.update(weights)
    weights, attributes = read_converted(convert(checkpoint.write(tmp_path / "in"), tmp_path))
    assert_weights(weights, checkpoint.weights)
    assert list(formats_of(attributes).values()) == [("MXFP4", 32, "none")] * 6 * packed


def test_fp8_is_the_same_from_a_folder_and_from_a_file_and_is_cached_apart(tmp_path):
    folder, cache = MINIATURES / "qwen2", {"LOCKSTEP_CACHE": str(tmp_path / "cache")}
    plain = shutil.move(convert(folder, tmp_path), tmp_path / "bf16.h5")
    direct = convert(folder, tmp_path, "--quantization", "fp8").read_bytes()
    packed = convert(plain, tmp_path, "--quantization", "fp8")
    assert packed.read_bytes() == direct
    assert "FP8 with per-token activations" in lockstep("inspect", "--verify", packed).stdout
    assert fingerprint(packed) != fingerprint(plain)
    assert (
        describe(packed, "no-weights")["layers"] == describe(plain, "no-weights", "fp8")["layers"]
    )
    assert describe(folder, env=cache)["fingerprint"] == fingerprint(plain)
    for source in (folder, plain, packed):
        assert describe(source, "fp8", env=cache)["fingerprint"] == fingerprint(packed)
    assert len(list((tmp_path / "cache").glob("*.h5"))) == 3


@pytest.mark.parametrize("name", [f"{DOWN}.input_scale", f"{KEY}.k_scale"])
def test_the_fingerprint_covers_single_scales(name, tmp_path):
    checkpoint = publish("dense", "modelopt-fp8")
    changed = checkpoint.write(tmp_path / "changed", {name: np.array(0.5, F32)})
    original = checkpoint.write(tmp_path / "original")
    assert describe(changed)["fingerprint"] != describe(original)["fingerprint"]


def test_a_stack_takes_its_largest_input_scale_and_the_cache_its_own(tmp_path):
    checkpoint = publish("moe", "modelopt-fp8")
    unreached = "model.layers.0.mlp.experts.1.down_proj.input_scale"
    layer = describe(checkpoint.write(tmp_path, {unreached: np.array(0, F32)}))["layers"][0]

    def largest(*endings):
        names = [name for name in checkpoint.tensors if ".layers.0." in name and name != unreached]
        endings = tuple(f"{ending}_proj.input_scale" for ending in endings)
        return max(checkpoint.tensors[name] for name in names if name.endswith(endings))

    stacks = [largest(".q", ".k", ".v"), largest(".o"), largest("gate", "up"), largest("down")]
    assert layer["input_scales"] == stacks
    assert layer["cache_scales"] == [checkpoint.cache_scales[0, kind] for kind in "kv"]
    assert describe(MINIATURES / "qwen2")["layers"][0]["cache_scales"] == [1, 1]


@pytest.mark.parametrize(
    ("method", "format"),
    [
        ("modelopt", ("FP8", 0, "static")),
        ("fp8", ("FP8", 0, "per-token")),
        ("awq", ("INT4", 128, "none")),
        ("mxfp4", ("MXFP4", 32, "none")),
        ("nvfp4", ("NVFP4", 16, "none")),
    ],
)
def test_dummy_weights_take_any_format(method, format, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(COMMON | BASES["moe"] | {"num_experts": 2}))
    output = convert(config, tmp_path, "--load-format", "dummy", "--quantization", method)
    _, attributes = read_converted(output)
    assert formats_of(attributes) == {name: format for name in attributes if "_proj" in name}


@pytest.mark.parametrize(
    ("scheme", "matching"),
    [
        ("bf16", {"fp8"}),
        ("modelopt-fp8", {"modelopt", "fp8"}),
        ("modelopt-nvfp4", {"modelopt", "nvfp4"}),
        ("fp8-block", {"fp8"}),
        ("compressed-int4", {"compressed-tensors", "awq"}),
    ],
)
def test_the_flag_must_match_a_checkpoint(scheme, matching, tmp_path):
    folder = publish("dense", scheme).write(tmp_path / "in")
    for method in ("modelopt", "fp8", "awq", "mxfp4", "nvfp4", "compressed-tensors"):
        flags = "-o", tmp_path / "model.h5", "--quantization", method
        result = lockstep("convert", folder, *flags, status=0 if method in matching else 2)
        assert method in matching or method in result.stderr


def awq(**others):
    return SCHEMES["awq"].settings | others


INT4, INT8 = {"type": "int", "num_bits": 4}, {"type": "int", "num_bits": 8}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, '"gptq"'),
        ({"quant_method": "bitsandbytes"}, '"bitsandbytes"'),
        ({"load_in_4bit": True}, "quant_method"),
        (awq(version="gemv"), '"gemv"'),
        (awq(bits=3), "bits 3"),
        (awq(zero_point=False), "zero_point"),
        (awq(group_size=16), "group_size 16"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, '"e5m2"'),
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}}},
            "INT8",
        ),
        (compressed("int-quantized", INT8, INT8), '"int-quantized"'),
        (compressed("pack-quantized", INT8), "int8 weights"),
        (compressed("pack-quantized", INT4, float8("token")), "int4 weights and float8"),
        (compressed("marlin-24", INT4), '"marlin-24"'),
        (compressed("float-quantized", float8("group")), '"group"'),
        (compressed("float-quantized", float8("tensor", symmetric=False)), "not symmetric"),
        (compressed("dense", INT4, ignore=["re:("]), "not a regular expression"),
        (compressed("dense", INT4) | {"transform_config": {"a": 1}}, "transform_config"),
        (compressed("dense", INT4) | {"sparsity_config": {"format": "sparse-24"}}, "sparse-24"),
        (awq(modules_to_not_convert=["k_proj"]), f"{KEY}.weight is BF16"),
    ],
)
def test_other_schemes_are_refused_by_name(settings, cause, tmp_path):
    config = COMMON | BASES["dense"] | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cause in refusal(tmp_path, "no-weights")


@pytest.mark.parametrize(
    ("scheme", "changes", "cause"),
    [
        ("modelopt-fp8", {f"{DOWN}.weight_scale": None}, f"{DOWN}.weight_scale is missing"),
        ("modelopt-fp8", {f"{DOWN}.input_scale": None}, f"{DOWN}.input_scale is missing"),
        ("modelopt-fp8", {f"{DOWN}.input_scale": np.array(np.nan, F32)}, "input_scale is nan"),
        ("modelopt-fp8", {f"{KEY}.k_scale": np.array(-1, F32)}, "k_scale is -1"),
        ("modelopt-fp8", {f"{DOWN}.weight_scale": np.ones((3, 5), F32)}, "has the shape [3, 5]"),
        ("modelopt-fp8", {f"{DOWN}.weight": np.ones((384, 640), np.int8)}, "is I8"),
        ("modelopt-fp8", {f"{KEY}.weight": np.ones((192, 384), BF16)}, f"{KEY}.weight is BF16"),
        ("modelopt-nvfp4", {f"{DOWN}.pre_quant_scale": np.ones(640, F32)}, "pre_quant_scale"),
        ("modelopt-nvfp4", {f"{DOWN}.weight_scale": np.ones((384, 40), np.uint8)}, "is U8"),
        ("fp8-block", {f"{DOWN}.weight_scale_inv": np.ones((5, 3), F32)}, "implies [3, 5]"),
        ("awq", {f"{DOWN}.qweight": np.ones((80, 384), np.int32)}, "implies [640, 48]"),
        ("compressed-int4", {f"{DOWN}.weight_g_idx": np.arange(640, dtype=np.int32) % 20}, "g_idx"),
        ("compressed-int4-zeros", {f"{DOWN}.weight_zero_point": None}, "zero_point is missing"),
        ("bf16", {f"{DOWN}.weight": np.ones((384, 640), FP8)}, "describes a quantisation"),
    ],
)
def test_a_wrong_part_is_named(scheme, changes, cause, tmp_path):
    assert cause in refusal(publish("dense", scheme).write(tmp_path, changes))


def test_a_layers_experts_must_agree(tmp_path):
    odd = "model.layers.1.mlp.experts.3.down_proj.weight"
    folder = publish("moe", "fp8-block").write(tmp_path, {odd: np.ones((256, 384), BF16)})
    assert f"{odd} is BF16" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "attention", "feed_forward"),
    [
        ("Llama-3.1-70B-Instruct-FP8", *["FP8 with static activations"] * 2),
        ("Qwen3-30B-A3B-FP8", *["FP8_BLOCKS with per-group activations"] * 2),
        ("gpt-oss-20b", "BF16", "MXFP4"),
    ],
)
def test_published_settings(name, attention, feed_forward, shared_data):
    for layer in describe(shared_data / "configs" / name, "no-weights")["layers"]:
        assert layer["formats"] == [attention, attention, feed_forward, feed_forward]
