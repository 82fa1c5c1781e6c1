"""Writes the three miniatures of Gemma 4 and their references:

python -m tests.miniatures.gemma4
"""

import json
import math
import random
import shutil

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters
from transformers import AutoConfig, AutoModelForCausalLM

from tests.harness import MINIATURES
from tests.miniatures.make import TOKENIZER_SIZE, choose_cases, write_json
from tests.miniatures.reference import LOGIT_SPREAD, seeded_tensor, write_reference

SPECIALS = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
SPECIALS += ["<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>"]
SPECIALS += ["<tool_response|>", '<|"|>', "<|think|>"]
STOPS = [SPECIALS.index(mark) for mark in ("<eos>", "<turn|>", "<|tool_response>")]

CHAT_TEMPLATE = """\
{{- bos_token }}
{%- for message in messages %}
    {{- '<|turn>' + message.role.replace('assistant', 'model') + '\\n' }}
    {{- message.content | trim + '<turn|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|turn>model\\n' }}
{%- endif %}
"""

SLIDING, FULL = "sliding_attention", "full_attention"
COMMON = {
    "model_type": "gemma4_text",
    "vocab_size": 523,
    "max_position_embeddings": 4096,
    "sliding_window": 21,
    "final_logit_softcapping": 12.0,
    "hidden_size_per_layer_input": 0,
    "dtype": "bfloat16",
}
TOWER = {"model_type": "gemma4_vision", "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
TOWER |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
TOWER |= {"patch_size": 2, "position_embedding_size": 4}

TEXT_CONFIGS = {
    # As the 31B is, with its heads' sizes.
    "gemma4": {
        "hidden_size": 40,
        "intermediate_size": 141,
        "layer_types": [SLIDING, FULL],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
    },
    # As the 26B-A4B is, but with biases, and saved again by transformers without its tower.
    "gemma4_moe": {
        "hidden_size": 56,
        "intermediate_size": 139,
        "layer_types": [SLIDING, FULL],
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 32,
        "per_layer_config": {"01": {"head_dim": 64, "num_key_value_heads": 2}},
        "attention_k_eq_v": True,
        "attention_bias": True,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 3,
        "moe_intermediate_size": 72,
    },
    # As the E2B is. Without attention_k_eq_v, num_global_key_value_heads means nothing.
    "gemma4_small": {
        "hidden_size": 40,
        "intermediate_size": 69,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "num_global_key_value_heads": 3,
        "head_dim": 32,
        "global_head_dim": 64,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": 523,
    },
}


def config_of(name):
    text = COMMON | TEXT_CONFIGS[name]
    text["num_hidden_layers"] = len(text["layer_types"])
    if name == "gemma4_moe":
        return {"architectures": ["Gemma4ForCausalLM"]} | text
    return {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": text,
        "vision_config": TOWER,
        "audio_config": None,
    }


def write_text_files(folder):
    """Pieces are characters and their merges, and any other character is spelled in bytes."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = splitters.Split("▁", "merged_with_next")
    byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=SPECIALS + byte_pieces,
        limit_alphabet=70,
        show_progress=False,
    )
    tokenizer.train([str(MINIATURES / "corpus.txt")], trainer)
    tokenizer.pre_tokenizer = splitters.Split(" ", "merged_with_previous")
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", SPECIALS.index("<bos>"))]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    stored = json.loads(tokenizer.to_str())
    del stored["added_tokens"][len(SPECIALS) :]
    (folder / "tokenizer.json").write_text(json.dumps(stored, ensure_ascii=False))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>"}
    write_json(folder / "tokenizer_config.json", settings | {"eos_token": "<eos>"})
    write_json(folder / "generation_config.json", {"eos_token_id": STOPS})
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def gemma_tensor(name, shape, generator):
    """Embeddings are scaled up and scores are not scaled down, so other weights make up for it."""
    noise = torch.randn(shape, generator=generator)
    if name.endswith("model.norm.weight"):
        return LOGIT_SPREAD * seeded_tensor("model.norm.weight", shape, generator)
    if name.endswith("embed_tokens.weight"):
        return noise / math.sqrt(shape[-1])
    if name.endswith("embed_tokens_per_layer.weight"):
        return noise / 5
    if name.endswith("q_norm.weight"):
        return (1 + 0.3 * noise) * 1.5 / math.sqrt(shape[-1])
    if name.endswith("layer_scalar"):
        return 0.7 + 0.1 * noise
    if len(shape) == 1 and not name.endswith("bias"):
        return 1 + 0.3 * noise
    return seeded_tensor(name, shape, generator)


def separate_routes(weights, experts, generator):
    """As reference.separate_routes does. Here it is the norms that keep blocks from writing."""
    for name, tensor in weights.items():
        if name.endswith("embed_tokens.weight"):
            orders = torch.rand(len(tensor), experts, generator=generator).argsort()
            tensor[:, :experts] = torch.linspace(-0.25, 0.25, experts)[orders]
        elif name.endswith(("attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            tensor[:experts] = 0
        elif name.endswith("router.scale"):
            tensor[:experts] = 3
        elif name.endswith("router.proj.weight"):
            tensor *= 0.1
            tensor[range(experts), torch.randperm(experts, generator=generator)] = 3


def make(name, seed):
    folder = MINIATURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    write_json(folder / "config.json", config_of(name))
    write_text_files(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: gemma_tensor(name, tensor.shape, generator).bfloat16()
        for name, tensor in model.state_dict().items()
        if name != "lm_head.weight"
    }
    if "num_experts" in TEXT_CONFIGS[name]:
        separate_routes(weights, TEXT_CONFIGS[name]["num_experts"], generator)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    cases = choose_cases(folder, COMMON["vocab_size"], random.Random(seed))
    write_reference(folder / "reference.jsonl", cases)


if __name__ == "__main__":
    for seed, name in enumerate(TEXT_CONFIGS):
        make(name, seed)
