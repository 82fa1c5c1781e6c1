"""Writes what PEFT says of adapters.py's adapters. Needs torch and peft (0.22 made these).

python -m tests.miniatures.make_adapters [MODEL...]
"""

import random
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.harness import MINIATURES
from tests.miniatures import adapters
from tests.miniatures.make_quantised import add_scores, choose_case, load_dequantised, make_rounding
from tests.miniatures.quantised import publish
from tests.miniatures.reference import write_reference

PROMPT_LENGTHS = [5, 21, 70]
CANDIDATES = 16


def load(model):
    """By the key of their scores."""
    if adapters.is_miniature(model):
        dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
        return {
            key: AutoModelForCausalLM.from_pretrained(MINIATURES / model, dtype=dtype).eval()
            for key, dtype in dtypes.items()
        }
    checkpoint = publish("dense", model)
    runs = dict(zip(("fp32", "bf16"), load_dequantised(checkpoint), strict=True))
    if set(checkpoint.activations.values()) - {"none"}:
        runs["rounded"] = load_dequantised(checkpoint)[1]
        make_rounding(runs["rounded"], checkpoint, None)
    return runs


def make_cases(model, name, folder):
    runs = load(model)
    if name:
        adapters.write_adapter(folder / name, *adapters.make_adapter(model, name))
        runs = {
            key: PeftModel.from_pretrained(run, folder / name).eval() for key, run in runs.items()
        }
    draw = random.Random(1)
    with torch.inference_mode():
        prompts = [
            [draw.choices(range(3, 500), k=length) for _ in range(CANDIDATES)]
            for length in PROMPT_LENGTHS
        ]
        cases = [choose_case(runs["fp32"], some) | {"adapter": name} for some in prompts]
        for key, run in runs.items():
            add_scores(cases, key, run)
    return cases


if __name__ == "__main__":
    for model in sys.argv[1:] or adapters.MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            names = [None, *adapters.SETTINGS]
            cases = [case for name in names for case in make_cases(model, name, Path(scratch))]
        adapters.reference_path(model).parent.mkdir(exist_ok=True)
        write_reference(adapters.reference_path(model), cases)
