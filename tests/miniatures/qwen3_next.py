"""Writes the miniatures of Qwen3-Next and Qwen3.5, and their references:

python -m tests.miniatures.qwen3_next [NAME...]
"""

import random
import shutil
import sys

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.harness import MINIATURES
from tests.miniatures.make import COMMON, choose_cases, write_json, write_text_files
from tests.miniatures.reference import (
    as_published,
    seeded_tensor,
    separate_routes,
    write_reference,
)

LINEAR, FULL = "linear_attention", "full_attention"
SHARED = COMMON | {"vocab_size": 519, "max_position_embeddings": 4096, "dtype": "bfloat16"}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
TOWER |= {"num_position_embeddings": 16}


def delta(key_heads, value_heads, key_dim, value_dim):
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
    }


TEXT_CONFIGS = {
    # Old spellings, and a dense layer between two with experts.
    "qwen3_next": {
        "hidden_size": 56,
        "intermediate_size": 75,
        "full_attention_interval": 2,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "rope_theta": 5000.0,
        **delta(3, 6, 16, 24),
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 72,
        "mlp_only_layers": [1],
    },
    # As the 0.8B is, with its heads' sizes and a tied head.
    "qwen3_5": {
        "hidden_size": 40,
        "intermediate_size": 77,
        "layer_types": [LINEAR, LINEAR, FULL],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rope_parameters": ROTARY | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        **delta(2, 2, 128, 128),
        "tie_word_embeddings": True,
    },
    # Fused experts, biases, YaRN, and a shorter convolution.
    "qwen3_5_moe": {
        "hidden_size": 48,
        "layer_types": [LINEAR, FULL, LINEAR],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "attention_bias": True,
        "rope_parameters": ROTARY
        | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
        | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
        **delta(4, 12, 16, 8),
        "linear_conv_kernel_dim": 3,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 40,
    },
}


def config_of(name, text):
    text = SHARED | text
    if name == "qwen3_next":
        return {"architectures": ["Qwen3NextForCausalLM"], "model_type": name} | text
    return {
        "architectures": [f"Qwen3_5{'Moe' * name.endswith('moe')}ForConditionalGeneration"],
        "model_type": name,
        "text_config": {"model_type": f"{name}_text"} | text,
        "vision_config": TOWER | {"out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


def hybrid_tensor(name, shape, generator):
    """Some heads forget within a few tokens, and others remember for hundreds."""
    if name.endswith("A_log"):
        return torch.linspace(-5, -1, shape[0])
    if name.endswith(("dt_bias", "conv1d.weight")):
        return 0.5 * torch.randn(shape, generator=generator)
    tensor = seeded_tensor(name.replace("language_model.", ""), shape, generator)
    centred = name.endswith("norm.weight") and "linear_attn" not in name and "visual" not in name
    return tensor - 1 if centred else tensor


def fuse_experts(weights, experts):
    for first in [name for name in weights if name.endswith("experts.0.gate_proj.weight")]:
        module = first.removesuffix("0.gate_proj.weight")
        gate, up, down = (
            torch.stack([weights.pop(f"{module}{e}.{part}_proj.weight") for e in range(experts)])
            for part in ("gate", "up", "down")
        )
        weights |= {f"{module}gate_up_proj": torch.cat([gate, up], 1), f"{module}down_proj": down}


def write_checkpoint(folder, name, text, seed):
    """With a tower and a prediction head that have no use, where published ones have those."""
    write_json(folder / "config.json", config_of(name, text))
    write_text_files(folder, name)
    kind = AutoModelForCausalLM if name == "qwen3_next" else AutoModelForImageTextToText
    with torch.device("meta"):
        model = kind.from_config(AutoConfig.from_pretrained(folder))
    generator = torch.Generator().manual_seed(seed)
    weights = {"mtp.fc.weight": torch.zeros(8, 16, dtype=torch.bfloat16)}
    for key, parameter in model.named_parameters():
        weights |= as_published(key, hybrid_tensor(key, parameter.shape, generator).bfloat16())
    if experts := text.get("num_experts"):
        separate_routes(weights, experts, seed)
    for key, tensor in weights.items():
        if experts and key.endswith(("out_proj.weight", "post_attention_layernorm.weight")):
            tensor[:experts] = 0
        elif key.endswith("A_log"):
            weights[key] = tensor.float()
    if name == "qwen3_5_moe":
        fuse_experts(weights, experts)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    for seed, (name, text) in enumerate(TEXT_CONFIGS.items()):
        if name not in (sys.argv[1:] or TEXT_CONFIGS):
            continue
        folder = MINIATURES / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        write_checkpoint(folder, name, text, seed)
        cases = choose_cases(folder, SHARED["vocab_size"], random.Random(seed))
        write_reference(folder / "reference.jsonl", cases)
