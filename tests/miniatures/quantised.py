"""Two miniatures in every quantisation scheme, as published. They are made from seeds, not kept.

    checkpoint = publish("moe", "awq")
    run(checkpoint.write(folder), *checkpoint.flags)

reference_cases("moe", "awq") is what transformers says of it; make_quantised.py writes those.
"""

import functools
import json
import shutil
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tests.harness import MINIATURES, read_lines
from tests.miniatures import layouts
from tests.miniatures.layouts import BF16, F32, FP8

COMMON = {
    "vocab_size": 520,
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 1,
    "torch_dtype": "bfloat16",
}

# Each has an odd number of 128-wide blocks in its feed-forward and in its attention's output.
BASES = {
    "dense": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 384,
        "intermediate_size": 640,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "attention_bias": True,
    },
    "moe": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "hidden_size": 256,
        "moe_intermediate_size": 384,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 128,
    },
}


def linear_shapes(config):
    """Those of one layer, its router aside."""
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    queries, keys = (config[f"num_{kind}_heads"] * head_dim for kind in ("attention", "key_value"))
    sides = {
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "o": (hidden, queries),
    }
    shapes = {f"self_attn.{name}_proj": shape for name, shape in sides.items()}
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    for mlp in [f"mlp.experts.{i}" for i in range(config.get("num_experts", 0))] or ["mlp"]:
        shapes |= {f"{mlp}.{name}_proj": (width, hidden) for name in ("gate", "up")}
        shapes[f"{mlp}.down_proj"] = (hidden, width)
    return shapes


def seeded_matrix(random, shape, gain=1):
    """Blocks and rows differ in size, as their scales then do."""
    blocks = random.uniform(0.6, 1.4, [-(-side // 128) for side in shape])
    sizes = layouts.spread(blocks, shape, 128, 128) * random.uniform(0.7, 1.3, (shape[0], 1))
    return gain / np.sqrt(shape[1]) * sizes * random.standard_normal(shape)


def seeded_layer(config, random):
    hidden, experts = config["hidden_size"], config.get("num_experts", 0)
    norms = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], hidden)
    if experts:
        norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], config["head_dim"])
    weights = {f"{name}.weight": random.normal(1, 0.3, size) for name, size in norms.items()}
    for name, shape in linear_shapes(config).items():
        weights[f"{name}.weight"] = seeded_matrix(random, shape)
        if name.endswith(("o_proj", "down_proj")):
            weights[f"{name}.weight"][:experts] = 0
        if name.startswith("self_attn") and config.get("attention_bias"):
            weights[f"{name}.bias"] = random.normal(0, 0.1, shape[0])
    if experts:  # routes are kept apart as in reference.separate_routes
        weights["post_attention_layernorm.weight"][:experts] = 1
        weights["mlp.gate.weight"] = router = seeded_matrix(random, (experts, hidden), 0.04)
        router[range(experts), random.permutation(experts)] = 3
    return weights


def seeded_weights(config):
    random = np.random.RandomState(1)  # unlike a Generator's, its stream is the same in any numpy
    table = config["vocab_size"], config["hidden_size"]
    weights = {
        "model.embed_tokens.weight": seeded_matrix(random, table, 4),
        "lm_head.weight": seeded_matrix(random, table, 4),
        "model.norm.weight": random.normal(1, 0.3, table[1]),
    }
    experts = config.get("num_experts", 0)
    orders = random.rand(table[0], experts).argsort()
    weights["model.embed_tokens.weight"][:, :experts] = np.linspace(-0.75, 0.75, experts)[orders]
    for layer in range(config["num_hidden_layers"]):
        parts = seeded_layer(config, random).items()
        weights |= {f"model.layers.{layer}.{name}": values for name, values in parts}
    return {name: values.astype(F32).astype(BF16).astype(F32) for name, values in weights.items()}


@dataclass(frozen=True)
class Format:
    pack: Callable  # from layouts.py
    activations: str = "none"  # or static, per-token, per-group


@dataclass(frozen=True)
class Scheme:
    formats: dict  # by a piece of a module's name; the first that fits counts, and None is BF16
    settings: dict | None = None  # config.json's quantization_config
    modelopt: dict | None = None  # hf_quant_config.json's quantization
    cache_scale: str | None = None  # the name, within the attention, of K's or V's
    flags: tuple = ()


def compressed(layout, weights, inputs=None, ignore=()):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*mlp.gate$", *ignore],
    }


def float8(strategy, **others):
    return {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True, **others}


def compressed_int4(group, symmetric):
    weights = {"type": "int", "num_bits": 4, "group_size": group, "symmetric": symmetric}
    weights["strategy"] = "group" if group else "channel"
    pack = partial(layouts.packed_int4, group=group, symmetric=symmetric)
    return Scheme({"_proj": Format(pack)}, compressed("pack-quantized", weights))


def mixed_layers():
    names = {name for config in BASES.values() for name in linear_shapes(COMMON | config)}
    modules = ["lm_head"] + [f"model.layers.{i}.{name}" for i in (0, 1) for name in sorted(names)]
    return {name: {"quant_algo": "FP8" if "attn" in name else "W4A16_NVFP4"} for name in modules}


STATIC_FP8, NVFP4 = Format(layouts.fp8, "static"), Format(layouts.nvfp4)
CHANNELS = partial(layouts.fp8, tile=(1, None), scale_dtype=BF16)
BLOCKS = partial(layouts.fp8, tile=(128, 128))
FLOAT4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}

SCHEMES = {
    "bf16": Scheme({}),
    "fp8-when-converted": Scheme(
        {"_proj": Format(layouts.fp8_when_converted, "per-token")}, flags=("--quantization", "fp8")
    ),
    "modelopt-fp8": Scheme(
        {"layers.1.self_attn.o_proj": None, "_proj": STATIC_FP8},
        modelopt={
            "quant_algo": "FP8",
            "kv_cache_quant_algo": "FP8",
            "exclude_modules": ["lm_head", "model.layers.1.self_attn.o*"],
        },
        cache_scale="{0}_proj.{0}_scale",
    ),
    "modelopt-nvfp4": Scheme(
        {"_proj": NVFP4},
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    ),
    "modelopt-mixed": Scheme(
        {"self_attn": STATIC_FP8, "_proj": NVFP4, "lm_head": NVFP4},
        modelopt={"quant_algo": "MIXED_PRECISION", "quantized_layers": mixed_layers()},
    ),
    "compressed-fp8-tensor": Scheme(
        {"_proj": STATIC_FP8},
        compressed("float-quantized", float8("tensor"), float8("tensor", dynamic=False)),
        cache_scale="{0}_scale",
    ),
    "compressed-fp8-channel": Scheme(
        {"layers.0.mlp": None, "_proj": Format(CHANNELS, "per-token")},
        compressed(
            "float-quantized",
            float8("channel"),
            float8("token", dynamic=True),
            ignore=[r"re:model\.layers\.0\.mlp\..*"],
        ),
    ),
    "compressed-fp8-weights": Scheme(
        {"_proj": Format(CHANNELS)}, compressed("naive-quantized", float8("channel"))
    ),
    "compressed-fp8-block": Scheme(
        {"_proj": Format(partial(BLOCKS, scale_dtype=BF16), "per-group")},
        compressed(
            "float-quantized",
            float8("block", block_structure=[128, 128]),
            float8("group", dynamic=True, group_size=128),
        ),
    ),
    "fp8-block": Scheme(
        {"_proj": Format(partial(BLOCKS, name="weight_scale_inv"), "per-group")},
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"],
        },
    ),
    "awq": Scheme(
        {"_proj": Format(layouts.awq)},
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": 128,
            "version": "gemm",
            "zero_point": True,
        },
    ),
    "compressed-int4": compressed_int4(32, symmetric=True),
    "compressed-int4-zeros": compressed_int4(64, symmetric=False),
    "compressed-int4-channel": compressed_int4(None, symmetric=True),
    "compressed-nvfp4": Scheme(
        {"_proj": Format(partial(layouts.nvfp4, compressed_tensors=True))},
        compressed("nvfp4-pack-quantized", FLOAT4, FLOAT4 | {"dynamic": "local"}),
    ),
}

DTYPE_NAMES = {BF16: "BF16", np.float16: "F16", F32: "F32", FP8: "F8_E4M3", np.uint8: "U8"}
DTYPE_NAMES |= {np.int8: "I8", np.int32: "I32", np.int64: "I64"}


def write_safetensors(path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, values in tensors.items():
        extent = [end, end := end + values.nbytes]
        dtype = DTYPE_NAMES[values.dtype.type]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": extent}
    text = json.dumps(header).encode()
    contents = [values.tobytes() for values in tensors.values()]
    path.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *contents]))


@dataclass(frozen=True)
class Checkpoint:
    config: dict  # without its quantisation
    scheme: Scheme
    tensors: dict = field(default_factory=dict)  # as published
    weights: dict = field(default_factory=dict)  # dequantised, under a BF16 checkpoint's names
    activations: dict = field(default_factory=dict)  # by quantised module
    cache_scales: dict = field(default_factory=dict)  # by (layer, "k" or "v")

    @property
    def flags(self):
        """What the program must be told to run it as its reference does."""
        return self.scheme.flags

    def write(self, folder, changes=None, **settings):
        """`changes` replaces tensors, or removes them with None; `settings` go in config.json."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(MINIATURES / "qwen3_moe" / name, folder)
        config = self.config | {"quantization_config": self.scheme.settings} | settings
        (folder / "config.json").write_text(json.dumps(config))
        if self.scheme.modelopt:
            text = json.dumps(
                {"producer": {"name": "modelopt"}, "quantization": self.scheme.modelopt}
            )
            (folder / "hf_quant_config.json").write_text(text)
        tensors = (self.tensors | (changes or {})).items()
        write_safetensors(folder / "model.safetensors", {k: v for k, v in tensors if v is not None})
        return folder


def quantise(config, weights, scheme):
    checkpoint, random = Checkpoint(config, scheme), np.random.RandomState(2)
    for name, values in weights.items():
        module = name.removesuffix(".weight")
        fitting = (format for piece, format in scheme.formats.items() if piece in module)
        format = next(fitting, None) if values.ndim == 2 else None
        if not format:
            checkpoint.tensors[name], checkpoint.weights[name] = values.astype(BF16), values
            continue
        parts, checkpoint.weights[name] = format.pack(values, random)
        if format.activations == "static":
            parts["input_scale"] = np.array(random.uniform(0.02, 0.08), F32)
        checkpoint.tensors.update({f"{module}.{part}": data for part, data in parts.items()})
        checkpoint.activations[module] = format.activations
    for layer in range(config["num_hidden_layers"] if scheme.cache_scale else 0):
        for kind, least in (("k", 0.03), ("v", 0.012)):
            scale = np.array(random.uniform(least, 2 * least), F32)
            checkpoint.cache_scales[layer, kind] = float(scale)
            name = f"model.layers.{layer}.self_attn.{scheme.cache_scale.format(kind)}"
            checkpoint.tensors[name] = scale
    return checkpoint


@functools.cache
def base_weights(base):
    return seeded_weights(COMMON | BASES[base])


@functools.lru_cache(4)
def publish(base, scheme):
    """The result is shared: change it only through Checkpoint.write."""
    return quantise(COMMON | BASES[base], base_weights(base), SCHEMES[scheme])


def reference_path(base, scheme):
    return MINIATURES / "quantised" / f"{base}-{scheme}.jsonl"


def reference_cases(base, scheme):
    """As in a miniature's reference.jsonl, on the dequantised weights.

    Where the scheme rounds activations, "rounded" is the BF16 run that does too. For bf16 and for
    schemes with cache scales, "fp8_cache" and "nvfp4_cache" round the cache as well.
    """
    return read_lines(reference_path(base, scheme))
