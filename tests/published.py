"""The published demo model."""

from pathlib import Path

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "generation_config.json", "model.safetensors"]
FILES += ["special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"]


def demo_folder():
    """Downloads what is missing. Files go by name, since not every mirror lists a repository."""
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(DEMO_MODEL, name) for name in FILES]
    return Path(paths[0]).parent
