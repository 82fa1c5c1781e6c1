"""Three LoRA adapters for some miniatures, as PEFT saves them. They are made from seeds, not kept.

make_adapters.py writes what PEFT says of them.
"""

import json
import re

import numpy as np
import safetensors.numpy

from tests.checkpoints import read_tensors
from tests.harness import MINIATURES, read_lines
from tests.miniatures.layouts import BF16
from tests.miniatures.quantised import publish

# A miniature, or a quantisation scheme of the dense one.
MODELS = ["llama", "qwen3_moe", "gemma4", "awq", "compressed-fp8-tensor", "fp8-block"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
ROUTED_DIMENSIONS = 8  # which no layer writes to; see reference.separate_routes

SETTINGS = {
    "small": {"r": 5, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj", "up_proj"]},
    "large": {"r": 128, "lora_alpha": 8, "use_rslora": True, "target_modules": ATTENTION + MLP},
    "mixed": {
        "r": 16,
        "lora_alpha": 16,
        "target_modules": ["k_proj", "o_proj", "gate_proj", "down_proj"],
        "rank_pattern": {"o_proj": 40},
        "alpha_pattern": {r"layers\.1\..*_proj": 5},
        "layers_to_transform": [0, 1],
    },
}
DTYPES = {"small": np.float32, "large": BF16, "mixed": np.float16}


def is_miniature(model):
    return (MINIATURES / model).is_dir()


def projections(model):
    """Their shapes, by module. PEFT takes a mixture's MLP names to mean its experts."""
    weights = (
        read_tensors(MINIATURES / model) if is_miniature(model) else publish("dense", model).weights
    )
    blocks = "self_attn" if model == "qwen3_moe" else "self_attn|mlp"
    pattern = re.compile(rf"model\.(language_model\.)?layers\.\d+\.({blocks})\.[a-z]+_proj\.weight")
    return {
        name.removesuffix(".weight"): weights[name].shape
        for name in sorted(weights)
        if pattern.fullmatch(name)
    }


def make_adapter(model, name):
    """Its settings, and its tensors."""
    shapes = projections(model)
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM"} | SETTINGS[name]
    settings["exclude_modules"] = ".*(vision|audio).*"
    kinds = {module.split(".")[-1] for module in shapes}
    settings["target_modules"] = [kind for kind in settings["target_modules"] if kind in kinds]
    random, tensors = np.random.RandomState(list(SETTINGS).index(name)), {}
    for module, (rows, columns) in shapes.items():
        *_, layer, _, kind = module.split(".")
        if kind not in settings["target_modules"] or int(layer) not in settings.get(
            "layers_to_transform", [int(layer)]
        ):
            continue
        rank = settings.get("rank_pattern", {}).get(kind, settings["r"])
        a = random.standard_normal((rank, columns)) / np.sqrt(columns)
        b = 0.25 * random.standard_normal((rows, rank)) / np.sqrt(rank)
        b[: ROUTED_DIMENSIONS * (kind == "o_proj")] = 0
        for letter, values in (("A", a), ("B", b)):
            tensors[f"base_model.model.{module}.lora_{letter}.weight"] = values.astype(BF16).astype(
                DTYPES[name]
            )
    return settings, tensors


def write_adapter(folder, settings, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def reference_path(model):
    return MINIATURES / "adapted" / f"{model}.jsonl"


def reference_cases(model):
    """As in a miniature's reference.jsonl, each with its "adapter", or None for the base model."""
    return read_lines(reference_path(model))
