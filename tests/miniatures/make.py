"""Writes the miniature checkpoints and their references:

python -m tests.miniatures.make [FAMILY...]
"""

import json
import random
import shutil
import sys

from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

from tests.harness import MINIATURES
from tests.miniatures.reference import (
    make_reference,
    seeded_weights,
    separate_routes,
    write_reference,
)

PROMPT_LENGTHS = [2, 9, 16, 33, 70, 150, 600]
NEW_TOKENS = 18  # enough to cross into a new page of the cache
CANDIDATES = 24
TOKENIZER_SIZE = 512  # each model has a few more rows than this, as published ones do
BEGIN, END, TURN, END_OF_TURN = SPECIALS = ["<|begin|>", "<|end|>", "<|turn|>", "<|end_turn|>"]
WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

CHAT_TEMPLATE = """\
{{- bos_token or '' }}
{%- for message in messages %}
    {%- if message.role not in ['system', 'user', 'assistant', 'tool'] %}
        {{- raise_exception('unknown role: ' + message.role) }}
    {%- endif %}
    {{- '<|turn|>' + message.role + '\\n' + message.content + '<|end_turn|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|turn|>assistant\\n' }}
{%- endif %}
"""

COMMON = {"hidden_act": "silu", "num_hidden_layers": 3, "eos_token_id": SPECIALS.index(END)}

CONFIGS = {
    # Old spellings, every bias, an untied head, and two shards.
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 515,
        "hidden_size": 72,
        "intermediate_size": 331,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 32,
        "attention_bias": True,
        "mlp_bias": True,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        "bos_token_id": SPECIALS.index(BEGIN),
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    },
    # Old spellings, an implied head_dim of 24, a tied head, and a window in the last layer.
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "vocab_size": 521,
        "hidden_size": 144,
        "intermediate_size": 173,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 2,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    },
    # New spellings, one KV head, and YaRN.
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": 517,
        "hidden_size": 88,
        "intermediate_size": 277,
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "layer_types": ["full_attention"] * 3,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 100000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 1024,
        },
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    },
    # A dense layer between two with experts, which are fewer than 8 and just over 2 blocks wide.
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "vocab_size": 519,
        "hidden_size": 72,
        "intermediate_size": 203,
        "moe_intermediate_size": 136,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [1],
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    },
}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def train_tokenizer(adds_begin):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitters.Sequence(
        [
            splitters.Split(Regex(WORDS), "isolated"),
            splitters.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    if adds_begin:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{BEGIN} $A", special_tokens=[(BEGIN, SPECIALS.index(BEGIN))]
        )
    else:
        tokenizer.normalizer = normalizers.NFC()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=SPECIALS,
        initial_alphabet=splitters.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(MINIATURES / "corpus.txt")], trainer)
    return tokenizer


def write_text_files(folder, family):
    adds_begin = family == "llama"
    train_tokenizer(adds_begin).save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BEGIN if adds_begin else None,
        "eos_token": END_OF_TURN,
    }
    if family == "qwen3":
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    else:
        settings["chat_template"] = CHAT_TEMPLATE
    write_json(folder / "tokenizer_config.json", settings)
    stops = [SPECIALS.index(END), SPECIALS.index(END_OF_TURN)]
    write_json(folder / "generation_config.json", {"eos_token_id": stops})


def write_shards(folder, weights, count):
    places = {}
    for shard in range(count):
        file = f"model-{shard + 1:05}-of-{count:05}.safetensors"
        part = dict(list(weights.items())[shard::count])
        save_file(part, folder / file, metadata={"format": "pt"})
        places |= dict.fromkeys(part, file)
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())},
        "weight_map": dict(sorted(places.items())),
    }
    write_json(folder / "model.safetensors.index.json", index)


def choose_cases(folder, vocabulary, draw):
    """Prompts whose continuations have no near tie, so that any correct engine follows them."""
    cases = []
    for length in PROMPT_LENGTHS:
        prompts = [draw.choices(range(vocabulary), k=length) for _ in range(CANDIDATES)]
        candidates = make_reference(folder, prompts, NEW_TOKENS)
        cases.append(max(candidates, key=lambda case: min(case["margins"])))
    return cases


def make(family, seed):
    folder = MINIATURES / family
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    write_json(folder / "config.json", {"model_type": family, **CONFIGS[family], **COMMON})
    write_text_files(folder, family)
    weights = seeded_weights(folder, seed)
    if "num_experts" in CONFIGS[family]:
        separate_routes(weights, CONFIGS[family]["num_experts"], seed)
    if family == "llama":
        write_shards(folder, weights, 2)
    else:
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    cases = choose_cases(folder, CONFIGS[family]["vocab_size"], random.Random(seed))
    write_reference(folder / "reference.jsonl", cases)


if __name__ == "__main__":
    for seed, family in enumerate(CONFIGS):
        if family in (sys.argv[1:] or CONFIGS):
            make(family, seed)
