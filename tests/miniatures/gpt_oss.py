"""Writes the gpt-oss miniatures, in BF16 and with MXFP4 experts, and their references:

python -m tests.miniatures.gpt_oss
"""

import math
import random
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from tests.harness import MINIATURES
from tests.miniatures.make import TOKENIZER_SIZE, choose_cases, train_tokenizer, write_json
from tests.miniatures.reference import seeded_tensor, separate_routes, write_reference

EXPERTS = 5
# They follow the tokenizer's others, among which is <|end|>.
SPECIALS = ["<|return|>", "<|constrain|>", "<|channel|>", "<|start|>", "<|message|>", "<|call|>"]

CHAT_TEMPLATE = """\
{{- '<|start|>system<|message|>Reasoning: ' + reasoning_effort | default('medium') + '<|end|>' }}
{%- for message in messages %}
    {{- '<|start|>' + message.role }}
    {{- '<|channel|>final' if message.role == 'assistant' }}
    {{- '<|message|>' + message.content + '<|end|>' }}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}
"""

# The published config but for its sizes. Few original positions make YaRN's ramp short, so that it
# matters whether its ends are rounded.
CONFIG = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 523,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 19,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "attention_bias": True,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 3,
    "hidden_act": "silu",
    "swiglu_limit": 7.0,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 128,
        "truncate": False,
    },
    "eos_token_id": TOKENIZER_SIZE + SPECIALS.index("<|return|>"),
    "tie_word_embeddings": False,
}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def seeded(name, shape, generator):
    """Sinks compete with the best score, and one gated value in five is clamped."""
    noise = torch.randn(shape, generator=generator)
    if name.endswith("sinks"):
        return 4 + noise
    if name.endswith("gate_up_proj"):
        return 5 / math.sqrt(shape[1]) * noise
    if name.endswith("gate_up_proj_bias"):
        return noise
    if name.endswith("down_proj"):
        return 0.06 / math.sqrt(shape[1]) * noise
    if name.endswith("router.bias"):
        return torch.linspace(-0.15, 0.15, EXPERTS)[noise.argsort()]
    if name.endswith(("q_proj.weight", "k_proj.weight")):  # YaRN sharpens the scores enough
        return noise / math.sqrt(shape[1])
    return seeded_tensor(name, shape, generator)


def seeded_weights(folder, seed):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: seeded(name, parameter.shape, generator).bfloat16()
        for name, parameter in model.named_parameters()
    }
    separate_routes(weights, EXPERTS, seed)
    return weights


def pack(matrices):
    """[experts, inputs, outputs] as MXFP4's blocks and scales."""
    groups = matrices.float().mT.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1).clamp(min=2**-20) / 6).log2().ceil()
    scaled = groups / exponents.exp2()[..., None]
    codes = (scaled[..., None] - torch.tensor(FP4_VALUES)).abs().argmin(-1).to(torch.uint8)
    blocks = codes[..., 0::2] | codes[..., 1::2] << 4
    return blocks.contiguous(), (exponents + 127).to(torch.uint8).contiguous()


def quantise(weights):
    """The checkpoint with packed experts, and the weights that transformers unpacks from it."""
    packed, unpacked = dict(weights), dict(weights)
    for name in weights:
        if name.endswith(("gate_up_proj", "down_proj")):
            blocks, scales = pack(packed.pop(name))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            unpacked[name] = convert_moe_packed_tensors(blocks, scales).cpu().contiguous()
    return packed, unpacked


def write_text_files(folder):
    tokenizer = train_tokenizer(adds_begin=False)
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|return|>"}
    write_json(folder / "tokenizer_config.json", settings)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def make(name, seed, quantised):
    folder = MINIATURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    write_text_files(folder)
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch)
        write_json(plain / "config.json", CONFIG)
        weights = seeded_weights(plain, seed)
        stored, exact = quantise(weights) if quantised else (weights, weights)
        save_file(exact, plain / "model.safetensors", metadata={"format": "pt"})
        cases = choose_cases(plain, CONFIG["vocab_size"], random.Random(seed))
    quantisation = {"quantization_config": MXFP4} if quantised else {}
    write_json(folder / "config.json", CONFIG | quantisation)
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    write_reference(folder / "reference.jsonl", cases)


if __name__ == "__main__":
    make("gpt_oss", 0, quantised=False)
    make("gpt_oss_mxfp4", 1, quantised=True)
